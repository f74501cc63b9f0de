"""`audit_fp16` and `keep_in_fp32` on small models of several architectures."""

import copy
import math

import keel_torch
import pytest
import torch
from support import assert_equal
from torch import nn
from torch.utils.checkpoint import checkpoint


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.activation = nn.Parameter(torch.randn(2, 16, 16) * 200), nn.ReLU()

    def forward(self, x):
        return self.activation(x @ self.weight[0]) @ self.weight[1]


class Block(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 16)
        if fault == "values":
            self.value = nn.Linear(16, 16)
            self.value.weight.data *= 2e5
        if fault == "experts":
            self.down = Experts()

    def forward(self, x):
        hidden = self.up(self.norm(x))
        if self.fault == "scores":
            hidden = ((hidden * 400) @ (hidden * 400).T).mul(1e-5).softmax(-1) @ hidden
        if self.fault == "values":
            keys = self.norm(x)[None]
            hidden = nn.functional.scaled_dot_product_attention(
                keys, keys, self.value(hidden)[None]
            )[0]
        if self.fault == "gate":
            hidden = ((hidden * 400) * (hidden * 400)).to(self.down.weight.dtype)
        out = self.down(hidden)
        out += x  # In the type of `out`.
        return out


class Model(nn.Module):
    def __init__(self, fault, checkpointed=False):
        torch.manual_seed(1)
        super().__init__()
        self.checkpointed = checkpointed
        self.embed = nn.Embedding(16, 16)
        self.blocks = nn.ModuleList([Block(), Block(fault), Block()])
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 16, bias=False)
        self.head.weight = self.embed.weight
        if fault == "layer":
            self.blocks[1].up.weight.data *= 1000
            self.blocks[1].down.weight.data *= 1000

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return nn.functional.cross_entropy(self.head(self.norm(x)).float(), tokens.roll(1))


TOKENS = torch.arange(16)


def audit(model):
    return keel_torch.audit_fp16(model, lambda: model(TOKENS))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("mode", ["autocast", "half before", "half after"])
@pytest.mark.parametrize(
    ("fault", "first"),
    [
        ("layer", "blocks.1.down"),
        ("scores", "blocks.1"),
        ("gate", "blocks.1"),
        ("values", "blocks.1.value"),
        ("experts", "blocks.1.down"),
    ],
)
def test_the_cure_gives_fp32s_loss_and_gradients(fault, first, mode, checkpointed):
    reference, model = Model(fault), Model(fault, checkpointed)
    (expected := reference(TOKENS)).backward()
    if mode == "half before":
        model.half()
    with torch.autocast("cpu", torch.float16, enabled=mode == "autocast"):
        assert not (copy.deepcopy(model).half() if "after" in mode else model)(TOKENS).isfinite()
        misfits = audit(model)
        assert misfits[0].name == first and misfits[0].peak > 65504
        keel_torch.keep_in_fp32(model, misfits)
        model = copy.deepcopy(model).half() if "after" in mode else model
        types = []
        model.blocks[2].up.register_forward_hook(lambda _, __, out: types.append(out.dtype))
        model.blocks[0].register_forward_hook(lambda _, __, out: types.append(out.dtype))
        loss = model(TOKENS)
    assert loss.item() == pytest.approx(expected.item(), rel=2e-3)
    assert types[0] == torch.float16
    loss.backward()
    ours, theirs = (m.embed.weight.grad.float() for m in (model, reference))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    stored = torch.float32 if mode == "autocast" else torch.float16
    assert [(k, v.dtype) for k, v in model.state_dict().items()] == [
        (key, stored) for key in reference.state_dict()
    ]


def test_autocast_inside_forward_does_not_reach_the_audit():
    model = Model("layer")
    expected = audit(model)
    model.forward = torch.autocast("cpu", torch.float16)(model.forward)  # As Accelerate has it.
    assert audit(model) == expected


def test_the_cure_holds_where_pytorch_has_a_fused_path():
    torch.manual_seed(1)
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        for layer in (model.linear1, model.linear2):
            layer.weight *= 1000
        expected = model(x)
        misfits = keel_torch.audit_fp16(model.half(), lambda: model(x.half()))
        cured = keel_torch.keep_in_fp32(model, misfits)(x.half())
    torch.testing.assert_close(cured.float(), expected, rtol=0, atol=0.01)


def test_modules_may_be_given_by_name():
    model = Model("scores").half()
    keel_torch.keep_in_fp32(model, "bl*.1")
    assert model(TOKENS).item() == pytest.approx(Model("scores")(TOKENS).item(), rel=2e-3)
    with pytest.raises(ValueError, match="no module named 'model.blocks.1'; is it 'blocks.1'"):
        keel_torch.keep_in_fp32(model, ["model.blocks.1"])


def test_a_sound_model_and_its_masks_give_no_misfit():
    model, seen = Model(None), TOKENS <= TOKENS.roll(1)[:, None]
    for value in (-math.inf, -1e9, torch.finfo(torch.float32).min):
        with model.head.register_forward_hook(lambda _, __, x, v=value: x.where(seen, v)):
            assert audit(model) == []


def test_the_audit_leaves_no_trace_and_a_kept_norm_still_learns():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3)).half()
    x = torch.ones(8, 3).half()
    before = copy.deepcopy([model.state_dict(), torch.get_rng_state()])
    assert keel_torch.audit_fp16(model, lambda: model(x)) == []
    with pytest.raises(RuntimeError):
        keel_torch.audit_fp16(model, lambda: model(x[:, :2]))
    assert_equal([model.state_dict(), torch.get_rng_state()], before)
    keel_torch.keep_in_fp32(model, ["1"])[1](x.float() * 1e6)
    assert model[1].running_mean.tolist() == pytest.approx([1e5] * 3)
    model[1].running_var.fill_(math.nan)
    with pytest.warns(UserWarning, match="spoiled '1.running_var'"):
        keel_torch.audit_fp16(model, lambda: model(x))


def test_an_audit_that_can_show_nothing_says_so():
    model = Model(None)
    with pytest.raises(ValueError, match="called no module"):
        keel_torch.audit_fp16(model, lambda: None)
    with pytest.raises(ValueError, match="margin.*0.5"):
        keel_torch.audit_fp16(model, lambda: model(TOKENS), margin=0.5)
    model.blocks[1].up.bias.data[0] = math.nan
    with pytest.warns(UserWarning, match="'blocks.1.up' gives NaN in fp32 too"):
        audit(model)

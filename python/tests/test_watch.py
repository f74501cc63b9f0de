"""`watch` names the first module at fault."""

import copy
import dataclasses
import math

import keel_torch
import pytest
import torch
from support import loss_of, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def chain(**modules):
    """The modules, between two sound layers."""
    first, _, last = mlp(device="cpu")
    model = nn.Sequential()
    for name, module in {"first": first, **modules, "last": last}.items():
        model.add_module(name, module if isinstance(module, nn.Module) else Calls(module))
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    optimizer.backward(loss_of(model, 0))
    optimizer.step()
    return optimizer.report()


def watched(model, **settings):
    optimizer = keel_torch.AdamW(model.named_parameters(), loss_scale="dynamic")
    keel_torch.watch(model, optimizer, **settings)
    return optimizer


def blamed(model, **settings):
    report = step(model, watched(model, **settings))
    return report.cause, report.probe, report.probe_pass, report.next_loss_scale


def forward(name, cause="non_finite_loss"):
    return cause, name, "forward", 65536


@dataclasses.dataclass(frozen=True)
class Output:
    label: str
    hidden: dict


def test_outputs_may_be_tuples_dicts_and_dataclasses():
    model = chain(
        bad=lambda x: (None, Output("", {"x": [x / 0]})), use=lambda o: o[1].hidden["x"][0]
    )
    assert blamed(model) == forward("bad")


def test_a_long_name_is_whole():
    name = "lora_A" * 100
    model = chain(**{name: torch.log})
    report = step(model, watched(model))
    assert report.probe == name and f"first bad output from '{name}';" in str(report)


def test_a_mask_is_not_blamed_but_a_layer_that_overflows_downwards_is():
    masked = dict(mask=lambda x: x.masked_fill(x < 0, -math.inf), weigh=lambda x: x.softmax(-1))
    assert blamed(chain(**masked)) == (None, None, None, 65536)
    assert blamed(chain(**masked, bad=lambda x: x / 0)) == forward("bad")
    layer = nn.Linear(67, 67)
    nn.init.constant_(layer.weight, -1e38)
    assert blamed(chain(size=torch.abs, layer=layer)) == forward("layer")


def test_a_forward_failure_that_leaves_the_loss_finite_does_not_lower_the_scale():
    model = chain(bad=lambda x: (x * 1e3).exp(), clamp=lambda x: x.clamp(max=1))
    assert blamed(model) == forward("bad", "non_finite_probe")
    assert blamed(model, ignore="b*")[0] == "scale_too_high"
    with pytest.raises(ValueError, match="'nothing', which matches no module"):
        watched(model, ignore=["nothing"])


def test_an_infinity_that_the_model_deals_with_skips_nothing():
    model = chain(odd=lambda x: x + math.inf, clamp=lambda x: x.clamp(max=1))
    assert blamed(model) == (None, None, None, 65536)


def test_the_first_bad_gradient_is_found():
    model = chain(zero=lambda x: x * 0, root=torch.sqrt)
    report = step(model, watched(model))
    assert (report.cause, report.probe, report.probe_pass) == ("scale_too_high", "zero", "backward")
    assert "first bad gradient at the output of 'zero'" in str(report)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_are_seen_in_their_forward_order(reentrant):
    def block(function):
        outer = Calls(lambda x: checkpoint(outer.inner, x, use_reentrant=reentrant))
        outer.inner = Calls(function)
        return outer

    assert blamed(chain(a=block(torch.log), b=block(torch.tanh))) == forward("a.inner")
    root = chain(zero=block(lambda x: x * 0), root=block(torch.sqrt))
    assert blamed(root)[1] in ("zero", "zero.inner")


def test_evaluation_copies_and_earlier_steps_are_not_blamed():
    model = chain(a=torch.log, b=torch.tanh)
    optimizer = watched(model)
    assert step(model, optimizer).probe == "a"
    with torch.no_grad():
        loss_of(model, 0)
    loss_of(copy.deepcopy(model), 0)
    model.a.function, model.b.function = torch.tanh, torch.log
    assert step(model, optimizer).probe == "b"


def test_a_dropped_batch_is_not_blamed_but_clearing_before_backward_loses_nothing():
    model = chain(a=torch.log)
    optimizer = watched(model)
    loss = loss_of(model, 0)
    optimizer.zero_grad()
    optimizer.backward(loss)
    optimizer.step()
    assert optimizer.report().probe == "a"
    loss_of(model, 0)
    model.a.function = lambda x: (x * 0).sqrt()
    assert step(model, optimizer).cause == "scale_too_high"


def test_it_can_wait_for_a_failure():
    model = chain(a=torch.tanh)
    optimizer = watched(model, after_failure=True)
    assert step(model, optimizer).applied and not model.a._forward_hooks
    model.a.function = torch.log
    assert [step(model, optimizer).probe for _ in range(2)] == [None, "a"]
    model.a.function = torch.tanh
    assert all(step(model, optimizer).applied for _ in range(100)) and not model.a._forward_hooks


def test_many_passes_in_a_step_keep_the_first_fault():
    model = chain(a=torch.log, b=torch.tanh)
    optimizer = watched(model)
    optimizer.backward(loss_of(model, 0))
    model.a.function, model.b.function = torch.tanh, torch.log
    for _ in range(600):
        optimizer.backward(loss_of(model, 0))
    optimizer.step()
    assert optimizer.report().probe == "a"


def test_it_works_with_a_scaler_under_compile_and_can_be_removed():
    model, scaler = chain(bad=torch.log), keel_torch.GradScaler()
    optimizer = torch.optim.Adagrad(model.parameters())
    with keel_torch.watch(model, scaler):
        scaler.scale(loss_of(torch.compile(model, backend="eager"), 0)).backward()
        scaler.step(optimizer)
    assert scaler.report().probe == "bad" and not model.bad._forward_hooks
    with pytest.raises(TypeError, match="Adagrad"):
        keel_torch.watch(model, optimizer)

"""`keel_torch.Muon` on one rank."""

import copy
import math
import signal

import keel_torch
import pytest
import torch
from support import (
    DEVICE,
    STORAGES,
    assert_equal,
    loss_of,
    mlp,
    reference,
    through_a_file,
    train,
    weights,
)
from torch import nn

CASES = {case["name"]: case for case in reference("muon")["cases"]}
needs_peer = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch is too old")


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def stepped(first, grads, kind=keel_torch.Muon, **settings):
    weight = nn.Parameter(first.clone())
    exact = dict(precision="fp32") if kind is keel_torch.Muon else {}
    optimizer = kind([weight], **dict(lr=0.1) | exact | settings)
    for grad in grads:
        weight.grad = grad
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_it_follows_pytorch(name, precision, tolerance, monkeypatch):
    if (name, precision) == ("rank_one", "bf16"):
        pytest.skip("bf16's rounding is as large as that update")
    monkeypatch.setattr(keel_torch._library, "has_bf16", lambda _: True)
    case = CASES[name]

    def matrix(values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=DEVICE).view(case["shape"])

    weight, errors = nn.Parameter(matrix(case["init"])), []
    optimizer = keel_torch.Muon([weight], precision=precision, **case["config"])
    for grad, values in zip(case["grads"], case["float64"]["params"], strict=True):
        weight.grad, wanted = matrix(grad), matrix(values, torch.float64)
        optimizer.step()
        errors.append((weight - wanted).norm() / (wanted - matrix(case["init"])).norm())
    assert max(errors) <= tolerance
    assert precision == "fp32" or max(errors) > 1e-3


@pytest.mark.parametrize(("dtype", "state"), STORAGES)
def test_it_trains_and_resumes_to_the_same_bits(dtype, state):
    def start():
        model = mlp(dtype)
        return model, keel_torch.Muon(model.named_parameters(), 0.02, max_grad_norm=1, state=state)

    (model, optimizer), (resumed, other) = start(), start()
    first = loss_of(model, 0).item()
    train(model, optimizer, range(5))
    resumed.load_state_dict(model.state_dict())
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    for run in ((model, optimizer), (resumed, other)):
        train(*run, range(5, 30))
    assert_equal(weights(resumed), weights(model))
    assert loss_of(model, 0).item() < 0.1 * first
    slots = [{*s} - {"step", "master", "remainder"} for s in optimizer.state.values()]
    assert slots == [{"momentum_buffer"}, {"exp_avg", "exp_avg_sq"}] * 2


@pytest.mark.parametrize(("dtype", "state"), STORAGES)
def test_each_storage_steps_along_the_same_direction(dtype, state):
    first, grads = randn(0, 40, 70).to(dtype) / 64, [randn(i, 40, 70).to(dtype) for i in (1, 2)]
    exact = stepped(first.float(), [grad.float() for grad in grads])
    error = (stepped(first, grads, state=state) - exact).norm() / (exact - first).norm()
    assert error < 0.05


def test_the_rest_takes_adamw_under_the_same_norm():
    shapes = [(7, 9), (9,), (5, 4)]
    matrix, bias, table = parameters = [nn.Parameter(randn(0, *shape)) for shape in shapes]
    rest = dict(lr=0.03, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    groups = [{"params": [matrix, bias]}, {"params": [table], "use_muon": False, **rest}]
    optimizer = keel_torch.Muon(groups, 0.1, max_grad_norm=2, precision="fp32")
    clipped = []
    for step in range(3):
        for i, parameter in enumerate(parameters):
            parameter.grad = randn(10 * step + i, *parameter.shape) * 3**step
        optimizer.step()
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        assert optimizer.report().grad_norm == pytest.approx(norm.item())
        clipped.append([p.grad * 2 / norm for p in parameters])
    grads, own = [*zip(*clipped, strict=True)], dict(betas=(0.9, 0.95), eps=1e-7, weight_decay=0.1)
    wanted = [
        stepped(randn(0, 7, 9), grads[0]),
        stepped(randn(0, 9), grads[1], torch.optim.AdamW, **own),
        stepped(randn(0, 5, 4), grads[2], torch.optim.AdamW, **rest),
    ]
    torch.testing.assert_close([p.detach() for p in parameters], wanted)


def test_convolutions_and_fused_transposed_or_stacked_matrices():
    first, grads = randn(0, 60, 18), [randn(i, 60, 18) for i in (1, 2)]
    plain = stepped(first, grads)

    def through(change, **settings):
        return stepped(change(first), [change(grad) for grad in grads], **settings)

    assert_equal(through(lambda x: x.view(60, 2, 3, 3)).view(60, 18), plain)
    last = through(lambda x: x.view(60, 2, 3, 3).contiguous(memory_format=torch.channels_last))
    assert not last.is_contiguous()
    torch.testing.assert_close(last.reshape(60, 18), plain)
    torch.testing.assert_close(through(lambda x: x.t().contiguous(), transposed=True).t(), plain)

    apart = torch.cat([through(lambda x, i=i: x.split([40, 10, 10])[i]) for i in range(3)])
    torch.testing.assert_close(stepped(first, grads, split=(4, 1, 1)), apart)
    both = through(lambda x: x.t().contiguous(), transposed=True, split=[4, 1, 1])
    torch.testing.assert_close(both.t(), apart)
    experts = through(lambda x: x.view(3, 20, 18), stacked=True)
    assert_equal(experts.view(60, 18), stepped(first, grads, split=(1, 1, 1)))


def test_neither_autocast_nor_the_size_of_a_gradient_matters():
    first, grad = randn(0, 30, 20), randn(1, 30, 20)
    plain = stepped(first, [grad])
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_equal(stepped(first, [grad]), plain)
    assert_equal(stepped(first, [grad * 2.0**60], momentum=0), stepped(first, [grad], momentum=0))


def test_settings_and_addresses_may_change_between_steps():
    model, twin = mlp(), mlp()
    rate = torch.tensor(0.125, device=DEVICE)
    ours, theirs = keel_torch.Muon(model.parameters(), rate), keel_torch.Muon(twin.parameters())
    for step in range(4):
        theirs.param_groups[0]["lr"] = rate.mul_(0.5).item()
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        for run in ((model, ours), (twin, theirs)):
            train(*run, [step])
    assert_equal(weights(model), weights(twin))

    before = weights(model)
    ours.backward(loss_of(model, 4))
    model[0].weight.grad = None
    ours.step()
    assert [*map(torch.equal, weights(model), before)] == [True, False, False, False]
    ours.param_groups[0]["use_muon"] = False
    train(model, ours, [5])
    assert {*ours.state[model[0].weight]} == {"step", "exp_avg", "exp_avg_sq"}


def test_a_skipped_step_changes_nothing():
    model = mlp()
    optimizer = keel_torch.Muon(model.named_parameters())
    train(model, optimizer, [0])
    before = copy.deepcopy((weights(model), optimizer.state_dict()["state"]))
    optimizer.backward(loss_of(model, 1))
    model[2].bias.grad[1] = math.nan
    optimizer.step()
    assert (optimizer.report().applied, optimizer.report().tensor) == (False, "2.bias")
    assert_equal((weights(model), optimizer.state_dict()["state"]), before)


def test_a_matrix_with_a_non_finite_result_keeps_its_weights_and_momentum():
    fused, sound = nn.Parameter(randn(0, 16, 8)), nn.Parameter(randn(1, 8, 8))
    groups = [{"params": [("fused", fused)], "split": (1, 1)}, {"params": [("sound", sound)]}]
    optimizer = keel_torch.Muon(groups, momentum=0)
    fused.grad, sound.grad = randn(2, 16, 8), randn(3, 8, 8)
    optimizer.step()
    before = copy.deepcopy((fused, optimizer.state[fused]["momentum_buffer"], sound))
    fused.grad[:8] = 0  # That half's result is 0, and only the other's overflows.
    optimizer.param_groups[0]["ns_coefficients"] = (1e20, 0, 0)
    with pytest.raises(keel_torch.TrainingError) as raised:
        optimizer.step()
        optimizer.report()
    assert raised.value.report.tensor == "fused"
    assert_equal((fused, optimizer.state[fused]["momentum_buffer"]), before[:2])
    assert not torch.equal(sound, before[2])


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    def interrupted(*given, addmm=torch.addmm, **keywords):
        signal.raise_signal(signal.SIGINT)
        return addmm(*given, **keywords)

    model, twin = mlp(), mlp()
    train(twin, keel_torch.Muon(twin.parameters()), [0])
    monkeypatch.setattr(torch, "addmm", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(model, keel_torch.Muon(model.parameters()), [0])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert_equal(weights(model), weights(twin))


@needs_peer
def test_it_has_pytorchs_defaults_and_goes_on_from_its_state():
    theirs, ours = nn.Parameter(randn(0, 12, 20)), nn.Parameter(randn(0, 12, 20))
    peer, optimizer = torch.optim.Muon([theirs]), keel_torch.Muon([ours])
    assert peer.defaults.items() <= optimizer.defaults.items()
    peer.param_groups[0]["lr"] = 0.1
    theirs.grad = 10 * randn(1, 12, 20)
    peer.step()
    first = ours.data.copy_(theirs.data).clone()
    optimizer.load_state_dict(through_a_file(peer.state_dict()))
    theirs.grad = ours.grad = randn(2, 12, 20)
    peer.step()
    optimizer.step()
    assert (ours - theirs).norm() < 0.1 * (theirs - first).norm()
    torch.testing.assert_close(
        *(o.state_dict()["state"][0]["momentum_buffer"] for o in (peer, optimizer))
    )

    fused = keel_torch.Muon([{"params": [ours], "split": (1, 1)}])
    fused.load_state_dict(peer.state_dict())
    assert fused.param_groups[0]["split"] == (1, 1)
    with pytest.raises(ValueError, match="not from Muon"):
        fused.load_state_dict(torch.optim.SGD([ours], momentum=0.9).state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(adjust_lr_fn="other"), "adjust_lr_fn must be .* but is 'other'"),
        (dict(precision="fp16"), "precision must be"),
        (dict(split=3), "split must be .* but is 3"),
        (dict(split=(1, 1, 1)), "does not divide the 8 outputs"),
        (dict(ns_steps=101), "ns_steps must be"),
        (dict(ns_coefficients=(1, 2)), "ns_coefficients must be"),
        (dict(momentum=1), "Muon.momentum"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        stepped(randn(0, 8, 6), [randn(1, 8, 6)], **settings)


def test_a_matrix_whose_memory_is_by_columns_is_refused():
    with pytest.raises(ValueError, match=r"strides \(1, 6\), as a matrix; make it contiguous"):
        stepped(randn(0, 8, 6).t(), [randn(1, 6, 8)])

"""`GradScaler` in loops that were written for PyTorch's."""

import copy
import math

import keel_torch
import pytest
import torch
from support import DEVICE, assert_equal, loss_of, mlp, parameter, through_a_file, weights
from torch import nn


def run(scaler, steps, model=None, kind=torch.optim.RMSprop):
    model, scales = model or mlp(), []
    optimizer = kind(model.parameters())
    for step in steps:
        for half in (slice(3), slice(3, 6)):
            scaler.scale(loss_of(model, step, half) / 2).backward()
        if step % 5 == 3:
            model[2].bias.grad[1] = math.inf
        if step % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update(1024.0 if step == 10 else None)
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return weights(model), scales


def both(**settings):
    return [library.GradScaler(DEVICE, **settings) for library in (keel_torch, torch.amp)]


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, keel_torch.AdamW])
def test_it_gives_the_bits_of_pytorchs(kind):
    ours, theirs = both(init_scale=64, growth_interval=3, backoff_factor=0.25)
    assert_equal(run(ours, range(16), kind=kind), run(theirs, range(16), kind=kind))
    assert isinstance(ours, torch.amp.GradScaler)
    assert (ours.report().updates, ours.report().skips) == (13, 3)


def test_a_disabled_one_does_nothing():
    ours, theirs = both(enabled=False)
    assert_equal(run(ours, range(3)), run(theirs, range(3)))
    assert (ours.state_dict(), ours.is_enabled()) == ({}, False)


@pytest.mark.parametrize(("saver", "loader"), [(0, 0), (0, 1), (1, 0)])
def test_state_passes_to_and_from_pytorchs(saver, loader):
    first, second = both(init_scale=64, growth_interval=4)[saver], both()[loader]
    run(first, range(6))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert run(copy.deepcopy(second), range(4, 10))[1] == run(first, range(4, 10))[1]


def test_the_report_tells_a_failed_forward_pass_from_an_overflow():
    model, scaler = mlp(), keel_torch.GradScaler(skip_budget=3)
    optimizer = torch.optim.SGD(model.named_parameters())

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.report().cause, scaler.report().tensor, scaler.get_scale()

    assert step(1e36) == ("scale_too_high", "0.weight", 32768)
    assert step(math.nan) == ("non_finite_loss", None, 32768)
    with pytest.raises(keel_torch.TrainingError):
        step(math.nan)
    assert_equal(weights(model), weights(mlp()))
    scaler.clear_error()
    assert step(1) == (None, None, 32768)


def test_optimizers_share_a_scale_and_skip_alone():
    a, b, scaler = parameter(0), parameter(0), keel_torch.GradScaler(init_scale=64)
    optimizers = [torch.optim.SGD([w], lr=1) for w in (a, b)]
    for spoiled in (b, a, None):
        a.grad = b.grad = None
        scaler.scale((a + b).sum()).backward()
        if spoiled is not None:
            spoiled.grad = torch.full_like(spoiled, math.inf)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        assert scaler.report().applied == (spoiled is None)
    assert (a.item(), b.item(), scaler.get_scale()) == (-2, -2, 16)
    assert scaler.report(optimizers[0]).skips == 1


def test_a_bad_loss_does_not_stop_an_optimizer_whose_gradients_are_sound():
    a, b, scaler = parameter(0), parameter(0), keel_torch.GradScaler()
    for w, factor in ((a, math.nan), (b, 1)):
        scaler.scale(w.sum() * factor).backward()
        scaler.step(torch.optim.SGD([w], lr=1))
    scaler.update()
    assert (a.item(), b.item(), scaler.get_scale()) == (0, -1, 65536)


def test_sparse_gradients_are_unscaled():
    table, scaler = nn.Embedding(4, 2, sparse=True, _weight=torch.zeros(4, 2)), both()[0]
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    for rows in ([1, 1, 2], [0]):
        optimizer.zero_grad()
        scaler.scale(table(torch.tensor(rows)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert table.weight[:, 1].tolist() == [-1, -2, -1, 0]


def test_misuse_is_refused():
    w, scaler = parameter(1), keel_torch.GradScaler()
    optimizer = torch.optim.SGD([w])
    with pytest.raises(RuntimeError, match="no loss was scaled"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="needs an unscale_"):
        scaler.update()
    scaler.scale(w.sum()).backward()
    with pytest.raises(ValueError, match="its own loss_scale"):
        scaler.step(keel_torch.SGD([w], loss_scale=8))
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already been called"):
            again(optimizer)
    half = parameter(1, dtype=torch.float16)
    half.grad = torch.ones_like(half)
    with pytest.raises(ValueError, match="'half' is fp16.*keel's optimizers"):
        scaler.step(torch.optim.SGD([("half", half)]))

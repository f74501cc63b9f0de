"""Saving, loading and copying an optimizer."""

import copy
import math
from pathlib import Path

import keel_torch
import pytest
import torch
import torch.distributed.checkpoint.state_dict as checkpoint
from support import assert_equal, loss_of, mlp, through_a_file, train, weights


def start(name="AdamW", dtype=torch.bfloat16, **settings):
    model = mlp(dtype)
    scale = keel_torch.DynamicScale(initial=64, window=4)
    settings = dict(lr=0.01, loss_scale=scale, max_grad_norm=1, guards=True) | settings
    return model, getattr(keel_torch, name)(model.named_parameters(), **settings)


def assert_same_state(ours, theirs):
    assert_equal(ours["state"], theirs["state"])
    assert ours["param_groups"] == theirs["param_groups"]


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(state="remainder"),
        dict(state="stochastic", seed=7),
        dict(state="int8", seed=7),
        dict(state="stochastic_int8", name="Adam"),
        dict(state="int8", name="Lion", dtype=torch.float16),
        dict(state="int8", name="SGD", dtype=torch.float32, momentum=0.9),
        dict(name="Lion", dtype=torch.float16, loss_scale="headroom"),
        dict(name="SGD", dtype=torch.float32, momentum=0.9, dampening=0.5),
    ],
)
def test_a_resumed_run_has_the_bits_of_the_unbroken_one(settings, weights_first):
    model, optimizer = start(**settings)
    train(model, optimizer, range(3))
    optimizer.backward(loss_of(model, 0) * math.inf)
    optimizer.step()
    optimizer.zero_grad()
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, range(3, 9))

    again, resumed = start(**settings)
    for i in (0, 1) if weights_first else (1, 0):
        (again, resumed)[i].load_state_dict(saved[i])
    assert_same_state(through_a_file(resumed.state_dict()), saved[1])
    assert str(resumed.report()) == "no step since the state after step 4 was loaded"
    train(again, resumed, range(3, 6))
    resumed.load_state_dict(resumed.state_dict())  # As Accelerate does.
    train(again, resumed, range(6, 9))
    assert_equal(weights(again), weights(model))
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


def test_state_from_version_1_still_loads():
    saved = torch.load(Path(__file__).parent / "data" / "state-v1.pt", weights_only=True)
    model, optimizer = start()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_equal(through_a_file(optimizer.state_dict())["state"], saved["optimizer"]["state"])
    train(model, optimizer, range(5, 8))
    assert (optimizer.report().updates, optimizer.get_scale()) == (8, 256)
    scaler = keel_torch.GradScaler()
    scaler.load_state_dict(saved["scaler"])
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (32, 9)


@pytest.mark.parametrize("order", [(torch.optim, keel_torch), (keel_torch, torch.optim)])
@pytest.mark.parametrize(
    ("name", "settings"), [("AdamW", {}), ("SGD", dict(momentum=0.9, dampening=0.5))]
)
def test_a_run_can_switch_midway(name, settings, order):
    def run(libraries):
        model, saved = mlp(), None
        for half, library in enumerate(libraries):
            optimizer = getattr(library, name)(model.parameters(), lr=0.01 + half, **settings)
            if saved:
                optimizer.load_state_dict(saved)
            for step in range(4):
                loss_of(model, 4 * half + step).backward()
                optimizer.step()
                optimizer.zero_grad()
            saved = through_a_file(optimizer.state_dict())
        return weights(model)

    torch.testing.assert_close(run(order), run((torch.optim, torch.optim)))


@pytest.mark.parametrize("order", [("fp32", "remainder"), ("remainder", "fp32")])
def test_masters_survive_a_change_of_storage(order):
    model, optimizer = start(state=order[0])
    train(model, optimizer, range(3))
    again, resumed = start(state=order[1])
    resumed.load_state_dict(optimizer.state_dict())
    again.load_state_dict(model.state_dict())
    for pair in ((model, optimizer), (again, resumed)):
        train(*pair, range(3, 4))
    assert_equal(weights(again), weights(model))
    assert {*resumed.state[again[0].bias]} - {*optimizer.state[model[0].bias]} != set()


def test_a_load_shares_no_memory_and_overwrites_none():
    (model, optimizer), (other_model, other) = start(), start()
    train(model, optimizer, range(2))
    train(other_model, other, range(1))
    held = [optimizer.state_dict(), other.state_dict()]
    before = copy.deepcopy(held)
    other.load_state_dict(held[0])
    train(other_model, other, range(1))
    for now, then in zip(held, before, strict=True):
        assert_same_state(now, then)


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_a_flattened_state_keeps_the_scale(state):
    (model, optimizer), (again, resumed) = start(state=state), start(state=state)
    train(model, optimizer, range(4))
    options = checkpoint.StateDictOptions(flatten_optimizer_state_dict=True)
    saved = checkpoint.get_optimizer_state_dict(model, optimizer, options=options)
    checkpoint.set_optimizer_state_dict(again, resumed, saved, options=options)
    assert resumed.get_scale() == 128
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_a_deep_copy_goes_on_alike(state):
    pair = start(rollback=True, state=state)
    train(*pair, range(3))
    twin = copy.deepcopy(pair)
    for each in (pair, twin):
        train(*each, range(3, 6))
    assert_equal(weights(twin[0]), weights(pair[0]))
    assert twin[1].report() == pair[1].report()


def test_hooks_see_the_whole_state():
    model, optimizer = start()
    train(model, optimizer, range(1))
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert seen == [4, 4]


def test_another_scale_policy_is_noted():
    with pytest.warns(UserWarning, match="was DynamicScale and is now HeadroomScale"):
        start(loss_scale="headroom")[1].load_state_dict(start()[1].state_dict())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda s: s.pop("state"), "no 'state'"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"have \[3\] parameters.*\[4\]"),
        (lambda s: s["param_groups"][0].pop("betas"), "no 'betas'.*AdamW"),
        (lambda s: s["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda s: s["param_groups"][0].update(keel_progress="{"), "damaged"),
        (lambda s: s["param_groups"][0].update(keel_progress='{"version": 2}'), "version 2"),
        (lambda s: s["state"][3].update(exp_avg=torch.ones(3)), r"'2.bias' is \[2\].*\[3\]"),
        (lambda s: s["state"][3].update(exp_avg=torch.ones(2).byte()), "'2.bias' is uint8"),
        (lambda s: s["state"][3].pop("exp_avg_sq"), "'2.bias' has.*exp_avg_sq"),
        (lambda s: s["state"][3].update(step=-1), "step of '2.bias' is -1"),
    ],
)
def test_a_refused_state_changes_nothing(damage, words):
    model, optimizer = start()
    train(model, optimizer, range(1))
    saved = through_a_file(optimizer.state_dict())
    damage(saved)
    train(model, optimizer, range(1))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(saved)
    assert_same_state(optimizer.state_dict(), before)

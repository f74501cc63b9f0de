"""The `average` keyword, on one rank."""

import copy
import math

import keel_torch
import pytest
import snippets
import torch
from support import (
    DEVICE,
    STORAGES,
    assert_equal,
    loss_of,
    mlp,
    parameter,
    reference,
    through_a_file,
    train,
    weights,
)
from torch import nn

CASES = {case["name"]: case for case in reference("wsd_ema")["ema"]}
RULES = ["AdamW", "Adam", "SGD", "Lion", "Lamb", "Muon"]


def start(name="AdamW", dtype=torch.float32, **settings):
    model = mlp(dtype)
    settings = dict(lr=0.01, average=0.75) | settings
    return model, getattr(keel_torch, name)(model.named_parameters(), **settings)


def precise(model, optimizer):
    """The weights, with what their masters or remainders add."""
    for weight in model.parameters():
        state = optimizer.state.get(weight, {})
        if "remainder" in state:
            yield keel_torch._state._other_form(weight.detach(), state["remainder"]).double()
        else:
            yield state.get("master", weight.detach()).double()


@pytest.mark.parametrize("name", CASES)
def test_it_follows_pytorchs_averaged_model(name):
    case = CASES[name]
    weight = parameter(*case["params"][0])
    weight.grad = torch.zeros_like(weight)
    optimizer = keel_torch.SGD([weight], lr=0, average=case["decay"])
    for values, wanted in zip(case["params"], case["float64"]["average"], strict=True):
        weight.data.copy_(torch.tensor(values))
        optimizer.step()
        assert optimizer.state[weight]["average"].tolist() == pytest.approx(wanted, rel=0, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "dtype", "state"),
    [(name, torch.bfloat16, "fp32") for name in RULES] + [("Muon", *each) for each in STORAGES],
)
def test_it_follows_applied_steps_and_changes_no_weight(name, dtype, state):
    runs = start(name, dtype, state=state), start(name, dtype, state=state, average=None)
    (model, optimizer), (plain, _) = runs
    wanted = [*precise(model, optimizer)]
    for step in range(6):
        for net, each in runs:
            each.backward(loss_of(net, step) * (math.nan if step in (0, 3) else 1))
            if step == 4:
                net[0].weight.grad = net[0].bias.grad = None
            each.step()
            each.zero_grad()
        if step not in (0, 3):
            wanted = [*map(torch.lerp, wanted, precise(model, optimizer), [0.25] * 4)]
        averages = [*optimizer.average_state_dict(model).values()]
        torch.testing.assert_close(averages, [w.float() for w in wanted], rtol=0, atol=1e-7)
    assert_equal(weights(model), weights(plain))


def test_the_average_of_a_noisy_run_is_the_better_model():
    model, optimizer = start("Lion", average=keel_torch.WeightAverage(0.9))
    train(model, optimizer, range(120))
    own, averaged, exported = snippets.averaged(model, optimizer, lambda: loss_of(model, 0).item())
    assert averaged < 0.5 * own
    model.load_state_dict(exported)
    assert loss_of(model, 0).item() == averaged


@pytest.mark.parametrize("state", ["fp32", "remainder"])
def test_training_goes_on_with_the_same_bits_after_a_loan_or_a_resume(state):
    runs = [start("AdamW", torch.bfloat16, state=state) for _ in range(3)]
    (model, optimizer), (unbroken, other), (resumed, loaded) = runs
    for run in runs[:2]:
        train(*run, range(3))
    saved = through_a_file(optimizer.state_dict())
    averages = [w.bfloat16() for w in optimizer.average_state_dict(model).values()]
    calls = [optimizer.step, optimizer.state_dict, lambda: optimizer.load_state_dict(saved)]
    with pytest.raises(KeyError), torch.inference_mode(), optimizer.averaged():
        assert_equal(weights(model), averages)
        for call in (*calls, optimizer.averaged().__enter__):
            with pytest.raises(RuntimeError, match="was called inside averaged"):
                call()
        raise KeyError
    resumed.load_state_dict(model.state_dict())
    loaded.load_state_dict(saved)
    for net, each in runs:
        train(net, each, range(3, 6))
    for net, each in runs[::2]:
        assert_equal(weights(net), weights(unbroken))
        assert_equal(each.state_dict()["state"], other.state_dict()["state"])


def test_autocast_keeps_no_cast_of_the_other_weights():
    model, optimizer = start(lr=0.1)
    train(model, optimizer, range(3))
    with torch.autocast(DEVICE, torch.bfloat16):
        own = loss_of(model, 0)
        with optimizer.averaged():
            assert loss_of(model, 0) != own
        assert loss_of(model, 0) == own


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_rollback_restores_it(name):
    model, optimizer = start(name, rollback=keel_torch.Rollback(every=2, skips=1))
    seen = []
    for step in range(7):
        train(model, optimizer, [step])
        seen.append(copy.deepcopy((weights(model), optimizer.average_state_dict(model))))
    optimizer.backward(loss_of(model, 7) * math.nan)
    optimizer.step()
    assert optimizer.report().rolled_back
    [earlier] = [pair for pair in seen[:-1] if torch.equal(pair[0][0], model[0].weight)]
    assert_equal((weights(model), optimizer.average_state_dict(model)), earlier)


def test_it_may_be_added_to_a_run_or_dropped():
    model, plain = start(average=False)
    train(model, plain, range(3))
    optimizer = keel_torch.AdamW(model.parameters(), average=1)
    optimizer.load_state_dict(plain.state_dict())
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, [3])
    assert_equal(optimizer.average_state_dict(model), before)
    plain.load_state_dict(optimizer.state_dict())
    with pytest.warns(UserWarning, match="the saved average is dropped"):
        train(model, plain, [4])
    assert "average" not in plain.state[model[0].weight]


def test_an_export_keeps_buffers_frozen_weights_and_ties():
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5)).to(DEVICE)
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    optimizer = keel_torch.AdamW(model.parameters(), average=True)
    train(model, optimizer, range(2))
    exported, own = optimizer.average_state_dict(model), model.state_dict()
    assert [*exported] == [*own] and exported["0.weight"] is exported["2.weight"]
    assert_equal(exported["2.weight"], optimizer.state[model[0].weight]["average"])
    for key in ("1.running_mean", "2.bias"):
        assert_equal(exported[key], own[key])
    with pytest.raises(ValueError, match="no parameter of this optimizer's"):
        optimizer.average_state_dict(mlp())


def test_refusals():
    for bad in (1.5, "0.9", math.nan):
        with pytest.raises(ValueError, match="average must be a bool, a decay from 0 to 1"):
            start(average=bad)
    with pytest.raises(ValueError, match="average=DECAY"), start(average=None)[1].averaged():
        pass

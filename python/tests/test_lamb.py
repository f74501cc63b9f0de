"""`keel_torch.Lamb` on one rank."""

import keel_torch
import pytest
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

CASES = {case["name"]: case for case in reference("lamb")["cases"]}


def start(case, values):
    parameters = [parameter(*each) for each in values]
    groups = [
        {"params": [parameters[i] for i in group["tensors"]], "weight_decay": group["weight_decay"]}
        for group in case["groups"]
    ]
    return parameters, keel_torch.Lamb(groups, **case["config"])


def follow(case, parameters, optimizer, steps):
    for step in steps:
        for weight, grad in zip(parameters, case["grads"][step], strict=True):
            weight.grad = torch.tensor(grad, device=DEVICE)
        optimizer.step()
        assert_near(parameters, case["float64"]["params"][step])


def assert_near(tensors, wanted):
    for tensor, values in zip(tensors, wanted, strict=True):
        assert tensor.tolist() == pytest.approx(values, rel=0, abs=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_it_follows_timm(name):
    case = CASES[name]
    parameters, optimizer = start(case, case["init"])
    follow(case, parameters, optimizer, range(len(case["grads"])))
    for key in ("exp_avg", "exp_avg_sq"):
        assert_near([optimizer.state[p][key] for p in parameters], case["float64"][key])


def test_it_takes_a_state_dict_in_timms_form():
    case = CASES["clipped"]
    parameters, optimizer = start(case, case["init"])
    follow(case, parameters, optimizer, range(3))
    saved = through_a_file(optimizer.state_dict())
    for state in saved["state"].values():
        del state["step"]
    for group in saved["param_groups"]:
        group.pop("keel_progress", None)
        group.update(step=3, max_grad_norm=0.5)
    parameters, optimizer = start(case, [p.tolist() for p in parameters])
    optimizer.load_state_dict(saved)
    follow(case, parameters, optimizer, range(3, 6))


@pytest.mark.parametrize(("dtype", "state"), STORAGES)
def test_it_trains_and_resumes_to_the_same_bits(dtype, state):
    model, resumed = mlp(dtype), mlp(dtype)
    optimizer, other = (keel_torch.Lamb(m.parameters(), 0.1, state=state) for m in (model, resumed))
    first, before = loss_of(model, 0).item(), model[0].weight.float().clone()
    train(model, optimizer, [0])
    length = (model[0].weight - before).norm() / before.norm()
    assert length.item() == pytest.approx(0.1, rel=0.02)
    resumed.load_state_dict(model.state_dict())
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    for run in ((model, optimizer), (resumed, other)):
        train(*run, range(1, 40))
    assert_equal(weights(resumed), weights(model))
    assert loss_of(model, 0).item() < 0.1 * first


def test_the_default_clip_and_the_other_arguments():
    weight = parameter(1.0, 2.0)
    weight.grad = torch.tensor([3.0, 4.0], device=DEVICE)
    optimizer = keel_torch.Lamb([weight], grad_averaging=False)
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].tolist() == pytest.approx([0.6, 0.8])
    with pytest.raises(ValueError, match="caution=True is not supported"):
        keel_torch.Lamb([weight], caution=True)
    with pytest.raises(ValueError, match=r"Lamb\.beta1"):
        keel_torch.Lamb([weight], betas=(1, 0.9))

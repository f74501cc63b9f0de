"""With no scale or clip, the optimizers are PyTorch's."""

import inspect

import keel_torch
import pytest
import torch
from support import DEVICE, assert_equal, loss_of, mlp, parameter, train, weights
from torch import nn
from torch.optim import lr_scheduler


def follow(name, settings, groups=lambda m: m.parameters(), schedule=None, build=mlp, loss=loss_of):
    """Trains with keel's optimizer and with PyTorch's, which must end alike."""
    ends = []
    for library in (keel_torch, torch.optim):
        model = build()
        optimizer = getattr(library, name)(groups(model), **settings())
        scheduler = schedule and schedule(optimizer)
        for step in range(12):
            loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 3 > 0)
            if scheduler:
                scheduler.step()
        ends.append(weights(model))
    assert not any(map(torch.equal, ends[0][:1], weights(build())))
    torch.testing.assert_close(*ends, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {}),
        ("AdamW", dict(lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.3, maximize=True)),
        ("Adam", {}),
        ("Adam", dict(lr=0.01, weight_decay=0.3, maximize=True)),
        ("Adam", dict(lr=0.01, weight_decay=0.3, decoupled_weight_decay=True)),
        ("SGD", dict(dampening=0.5)),
        ("SGD", dict(lr=0.05, momentum=0.9, weight_decay=0.1, nesterov=True)),
        ("SGD", dict(lr=0.01, momentum=0.9, dampening=0.4, weight_decay=0.1, maximize=True)),
    ],
)
def test_rules_follow_pytorch(name, settings):
    follow(name, lambda: settings)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
def test_arguments_and_defaults_are_pytorchs(name):
    def described(library):
        listed = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in listed if p.name != "options"]

    assert described(keel_torch) == described(torch.optim)


def test_lion_steps_by_the_sign_of_its_average():
    w = parameter(1, 1)
    optimizer = keel_torch.Lion([w], lr=0.1, weight_decay=0.5)
    for grad in ([100.0, -1.0], [-1.0, 1.0]):
        w.grad = torch.tensor(grad, device=DEVICE)
        optimizer.step()
    assert w.tolist() == pytest.approx([0.85 * 0.95 - 0.1, 1.05 * 0.95 - 0.1])
    assert optimizer.state[w]["exp_avg"].tolist() == pytest.approx([0.98, 0.0001], rel=1e-4)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.LambdaLR(o, [lambda i: i / 5, lambda i: 1, lambda i: 0.9**i]),
        lambda o: lr_scheduler.OneCycleLR(o, [0.01, 0.02, 0.03], total_steps=13),
    ],
)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_groups_follow_any_scheduler(name, schedule):
    def groups(model):
        last = {"params": model[2].parameters(), "lr": 0.02, "weight_decay": 0}
        return [{"params": []}, {"params": model[0].parameters()}, last]

    follow(name, lambda: dict(weight_decay=0.1), groups, schedule)


def test_a_rate_may_be_a_tensor():
    def settings():
        return dict(lr=torch.tensor(0.02, device=DEVICE), foreach=False)

    follow("AdamW", settings, schedule=lambda o: lr_scheduler.StepLR(o, 3))


def test_a_parameter_with_no_gradient_is_left_alone():
    def loss(model, step):
        return loss_of(model[:1] if step in (0, 1, 5, 8) else model, step)

    follow("AdamW", lambda: dict(lr=0.01, weight_decay=0.5), loss=loss)
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = keel_torch.AdamW(model.parameters())
    train(model, optimizer, range(2))
    assert set(optimizer.state) == set(model[2].parameters())


def test_channels_last_and_gradients_in_another_order():
    def build():
        torch.manual_seed(1)
        return nn.Conv2d(3, 4, 3).to(DEVICE, memory_format=torch.channels_last)

    def loss(model, step):
        image = torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(step))
        if step % 2:
            model.weight.grad = torch.ones(4, 3, 3, 3, device=DEVICE).cumsum(1)
        return model(image.to(DEVICE)).square().mean()

    follow("AdamW", lambda: dict(lr=0.01), build=build, loss=loss)


def test_a_tied_weight_is_counted_and_updated_once():
    w = parameter(1, 1)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = keel_torch.SGD([("embed", w), ("head", w)], lr=1)
    w.grad = torch.tensor([3.0, 4.0], device=DEVICE)
    optimizer.step()
    assert (w.tolist(), optimizer.report().grad_norm) == ([-2, -3], 5)


def test_a_group_that_is_added_starts_fresh_and_the_rest_goes_on():
    ends = []
    for library in (keel_torch, torch.optim):
        model = mlp()
        optimizer = library.AdamW(model[0].parameters(), lr=0.01)
        for step in range(6):
            if step == 3:
                optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.03})
            model.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
        ends.append([weights(model), [int(s["step"]) for s in optimizer.state.values()]])
    torch.testing.assert_close(*ends)


def test_closures_and_hooks():
    model, calls = mlp(), []
    optimizer = keel_torch.AdamW(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        (loss := loss_of(model, 0)).backward()
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert calls == ["pre", "closure", "post"]
    assert (optimizer.report().loss, optimizer.report().applied) == (loss.item(), True)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_types_side_by_side_have_one_norm_and_fp32_masters(name):
    torch.manual_seed(1)
    types = [torch.float16, torch.float32, torch.bfloat16, torch.float16]
    ours = [nn.Parameter(torch.randn(9001, device=DEVICE).to(dtype)) for dtype in types]
    theirs = [nn.Parameter(w.detach().float().clone()) for w in ours]
    optimizer = getattr(keel_torch, name)(ours, lr=0.01, max_grad_norm=1)
    reference = getattr(torch.optim, name)(theirs, lr=0.01)
    for _ in range(5):
        for w, master in zip(ours, theirs, strict=True):
            w.grad = torch.randn_like(w)
            master.grad = w.grad.float().clone()
        optimizer.step()
        norm = nn.utils.clip_grad_norm_(theirs, 1)
        reference.step()
        assert optimizer.report().grad_norm == pytest.approx(norm.item(), rel=1e-5)
    for w, master in zip(ours, theirs, strict=True):
        held = optimizer.state[w].get("master", w)
        torch.testing.assert_close(held, master, rtol=1e-6, atol=1e-6)
        assert_equal(w, held.to(w.dtype))


@pytest.mark.parametrize("state", ["fp32", "remainder", "stochastic", "int8", "stochastic_int8"])
def test_updates_too_small_for_bf16_add_up(state):
    w = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16, device=DEVICE))
    optimizer = keel_torch.SGD([w], state=state)
    w.grad = torch.ones_like(w)
    for _ in range(200):
        optimizer.step()
    assert w.float().mean().item() == pytest.approx(0.8, abs=0.002)


def test_a_compiled_model_trains_as_the_plain_one():
    plain, model = mlp(), mlp()
    train(plain, keel_torch.AdamW(plain.parameters(), loss_scale="dynamic"), range(3))
    optimizer = keel_torch.AdamW(model.parameters(), loss_scale="dynamic")
    compiled = torch.compile(model, backend="aot_eager")
    train(compiled, optimizer, range(1))
    torch.compile(lambda: train(model, optimizer, range(1, 3)), backend="eager")()
    torch.testing.assert_close(weights(model), weights(plain))

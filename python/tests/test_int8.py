"""8-bit state. What it shares with the other states is tested beside them."""

import keel_torch
import pytest
import torch
from support import DEVICE, assert_equal, loss_of, mlp, parameter, through_a_file, train, weights
from torch import nn

HALVES = (torch.bfloat16, torch.float16)


def steps(optimizer, w, numbers, spread=1.0):
    for number in numbers:
        noise = torch.randn(w.shape, generator=torch.Generator().manual_seed(number))
        w.grad = ((1 + noise) * spread).to(w)
        optimizer.step()


def zeros(*shape, dtype=torch.float32):
    return nn.Parameter(torch.zeros(shape, dtype=dtype, device=DEVICE))


def saved_slots(optimizer):
    return through_a_file(optimizer.state_dict())["state"][0]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("AdamW", {}), ("Adam", dict(maximize=True)), ("SGD", dict(momentum=0.9)), ("Lion", {})],
)
def test_it_follows_fp32_state(name, settings, dtype):
    ends = []
    for state in ("int8", "fp32"):
        w = zeros(4099, dtype=dtype)
        steps(getattr(keel_torch, name)([w], lr=1e-3, state=state, **settings), w, range(60))
        ends.append(w.detach().float())
    # A level is at most an eighth from the next, and roundings cancel.
    assert 0 < (ends[0] - ends[1]).norm() < ends[1].norm() / 8
    assert ends[0].mean().item() == pytest.approx(ends[1].mean().item(), rel=0.02)


@pytest.mark.parametrize(
    ("state", "dtype", "each"),
    [
        ("int8", torch.bfloat16, 4.125),
        ("int8", torch.float16, 6.125),
        ("int8", torch.float32, 2.125),
        ("stochastic_int8", torch.bfloat16, 2.125),
    ],
)
def test_bytes_a_parameter(state, dtype, each):
    w = zeros(1024, dtype=dtype)
    optimizer = keel_torch.AdamW([w], state=state)
    steps(optimizer, w, range(1))
    assert sum(v.nbytes for key, v in optimizer.state[w].items() if key != "step") == each * 1024


def test_gradients_may_span_a_million_in_a_block():
    w = zeros(64, 32)
    optimizer = keel_torch.AdamW([w], lr=1e-3, eps=1e-20, state="int8")
    steps(optimizer, w, range(50), torch.logspace(0, -6, 32))
    assert saved_slots(optimizer)["exp_avg_sq"].min() > 0
    assert w.abs().max() < 2 * 50e-3


def test_a_load_gives_the_same_codes():
    w = zeros(9001)
    optimizer = keel_torch.AdamW([w], state="int8")
    steps(optimizer, w, range(3), torch.logspace(-20, 10, 9001)[torch.randperm(9001)])
    before = {key: optimizer.state[w][key].clone() for key in ("exp_avg", "exp_avg_sq")}
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_equal({key: optimizer.state[w][key] for key in before}, before)


@pytest.mark.parametrize("other", ["fp32", "remainder", "stochastic", "stochastic_int8", "torch"])
def test_state_passes_to_and_from_the_others(other):
    def make(state):
        w = zeros(7, 45, dtype=torch.bfloat16)
        if state == "torch":
            return torch.optim.AdamW([w]), w
        return keel_torch.AdamW([w], state=state), w

    for source, target, error in (("int8", other, 0), (other, "int8", 1 / 16)):
        first, second = make(source), make(target)
        steps(*first, range(5))
        second[0].load_state_dict(through_a_file(first[0].state_dict()))
        for key in ("exp_avg", "exp_avg_sq"):
            ours, theirs = (saved_slots(pair[0])[key].float() for pair in (second, first))
            torch.testing.assert_close(ours, theirs, rtol=error, atol=error * 2**-11)
        steps(*second, range(5, 6))
        assert saved_slots(second[0])["step"] == 6


@pytest.mark.parametrize("order", [("fp32", "int8"), ("int8", "fp32")])
@pytest.mark.parametrize("dtype", HALVES)
def test_masters_survive_a_change_of_storage(order, dtype):
    w = zeros(999, dtype=dtype)
    first, second = (keel_torch.SGD([w], state=state) for state in order)
    steps(first, w, range(3))
    second.load_state_dict(through_a_file(first.state_dict()))
    twin = nn.Parameter(w.detach().clone())
    steps(second, w, range(3, 6))
    steps(keel_torch.SGD([twin], state=order[0]), twin, range(3, 6))
    unbroken = zeros(999, dtype=dtype)
    steps(keel_torch.SGD([unbroken], state=order[0]), unbroken, range(6))
    assert_equal(w, unbroken)
    assert not torch.equal(twin, unbroken)


def test_a_new_group_leaves_the_others_state():
    def run(grows):
        model = mlp(torch.bfloat16)
        optimizer = keel_torch.AdamW(model[0].parameters(), state="int8")
        train(model, optimizer, range(3))
        if grows:
            optimizer.add_param_group(dict(params=model[2].parameters(), lr=0))
        train(model, optimizer, range(3, 6))
        return weights(model), len(optimizer.state)

    (grown, count), (plain, _) = run(True), run(False)
    assert_equal(grown, plain)
    assert count == 4


def test_slots_follow_a_change_of_layout():
    w = zeros(3, 5, 4, 2)
    optimizer = keel_torch.SGD([w], momentum=0.5, state="int8")
    w.grad = (1 << torch.randint(8, w.shape)).to(w)
    first = w.grad.cpu()
    optimizer.step()
    w.data = w.data.to(memory_format=torch.channels_last)
    assert_equal(saved_slots(optimizer)["momentum_buffer"].float(), first)
    w.grad = torch.zeros_like(w)
    optimizer.step()
    assert_equal(saved_slots(optimizer)["momentum_buffer"].float(), first / 2)


def test_a_slot_may_be_cleared_or_replaced_by_values():
    w = parameter(0, 0)
    optimizer = keel_torch.SGD([w], lr=1, momentum=0.5, state="int8")
    w.grad = torch.ones_like(w)
    optimizer.step()
    optimizer.state[w]["momentum_buffer"].zero_()
    optimizer.step()
    assert w.tolist() == [-2, -2]
    optimizer.state[w]["momentum_buffer"] = torch.tensor([2.0, -2.0])
    optimizer.step()
    assert w.tolist() == [-4, -2]
    optimizer.state[w]["momentum_buffer"] = optimizer.state[w]["momentum_buffer"][:2].clone()
    for call in (optimizer.step, optimizer.state_dict):
        with pytest.raises(ValueError, match=r"18 bytes of 8-bit momentum_buffer.*\[2\]"):
            call()


def test_the_seed_decides_the_rounding():
    def run(seed):
        model = mlp()
        train(model, keel_torch.AdamW(model.parameters(), state="int8", seed=seed), range(3))
        return loss_of(model, 0).item()

    assert run(1) == run(1) != run(2)


def test_both_16_bit_types_are_taken_together_but_not_under_rollback():
    def step(**settings):
        pair = [parameter(1, dtype=dtype) for dtype in HALVES]
        for w in pair:
            w.grad = torch.ones_like(w)
        keel_torch.SGD(zip("ab", pair, strict=True), 0.5, 0.9, state="int8", **settings).step()
        return [w.item() for w in pair]

    assert step() == [0.5, 0.5]
    with pytest.raises(ValueError, match="'b' is fp16 and 'a' is bf16, but rollback"):
        step(rollback=True)

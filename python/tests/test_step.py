"""What keel adds to a step, and how it lives with PyTorch's tensors."""

import copy
import math
import re
import threading
from pathlib import Path

import keel_torch
import pytest
import torch
from support import DEVICE, assert_equal, loss_of, mlp, parameter, train, weights
from torch import nn


def step_on(optimizer, w, grad, loss=1.0):
    """Takes a step whose unscaled gradient and loss are these."""
    term = (w.float() * torch.tensor(grad, device=DEVICE).nan_to_num(0, 1e38, -1e38)).sum()
    optimizer.backward(term - term.detach() + loss)
    w.grad[torch.tensor(grad, device=DEVICE).isinf()] = math.inf
    optimizer.step()
    optimizer.zero_grad()
    return optimizer.report()


@pytest.mark.parametrize("scale", [None, 128, "dynamic", "headroom"])
def test_gradients_are_unscaled_and_clipped(scale):
    w = parameter(0, 0)
    report = step_on(keel_torch.SGD([w], lr=1, loss_scale=scale, max_grad_norm=1), w, [3.0, 4.0])
    assert w.tolist() == pytest.approx([-0.6, -0.8])
    assert (report.applied, report.cause, report.grad_norm) == (True, None, 5)
    assert report.loss_scale == {None: 1, 128: 128}.get(scale, 65536)
    assert str(report).startswith("step 1 applied") and "\n" not in str(report)


def test_an_overflow_changes_nothing_but_the_scale():
    model = mlp(torch.float16)
    scale = keel_torch.DynamicScale(initial=256, window=3)
    optimizer = keel_torch.AdamW(model.named_parameters(), loss_scale=scale)
    train(model, optimizer, range(3))
    before = copy.deepcopy([weights(model), optimizer.state_dict()["state"]])
    optimizer.backward(loss_of(model, 3))
    model[2].weight.grad[1, 3] = math.inf
    optimizer.step()
    assert_equal([weights(model), optimizer.state_dict()["state"]], before)
    report = optimizer.report()
    assert (report.cause, report.tensor, report.index) == ("scale_too_high", "2.weight", 70)
    assert (report.loss_scale, optimizer.get_scale(), report.updates) == (512, 256, 3)


def test_a_failed_forward_pass_keeps_the_scale_and_ends_the_run_in_time():
    w = parameter(1)
    optimizer = keel_torch.AdamW([w], loss_scale="dynamic", skip_budget=3)
    for _ in range(2):
        assert step_on(optimizer, w, [math.inf], math.nan).cause == "non_finite_loss"
    with pytest.raises(keel_torch.TrainingError, match="forward pass failed(?s:.*)audit_fp16") as e:
        step_on(optimizer, w, [math.inf], math.nan)
    assert (e.value.report.next_loss_scale, copy.copy(e.value).report.skips) == (65536, 3)
    optimizer.clear_error()
    optimizer.zero_grad()
    assert step_on(optimizer, w, [1.0]).applied


def test_a_run_that_never_asks_for_a_report_still_ends():
    w = parameter(1)
    optimizer = keel_torch.SGD([w], skip_budget=3)
    w.grad = torch.full_like(w, math.nan)
    with pytest.raises(keel_torch.TrainingError, match="group 0, parameter 0"):
        for _ in range(1000):
            optimizer.step()


def test_losses_of_one_step_add_up_and_discarded_ones_do_not():
    w = parameter(2)
    optimizer = keel_torch.SGD([w], loss_scale=8)
    optimizer.backward(w.sum() * math.nan)
    optimizer.zero_grad()
    for share in (0.25, 0.5):
        optimizer.backward(w.sum() * share)
    optimizer.step()
    assert (optimizer.report().loss, optimizer.report().grad_norm) == (1.5, 0.75)


def test_gradients_may_be_cleared_by_the_model_or_after_the_loss_is_scaled():
    model = mlp()
    optimizer = keel_torch.SGD(model.parameters(), loss_scale=8)
    optimizer.backward(loss_of(model, 0) * math.nan)
    for clear in (model.zero_grad, optimizer.zero_grad):
        scaled = optimizer.scale(loss := loss_of(model, 0))
        clear()
        scaled.backward()
        optimizer.step()
        assert (optimizer.report().applied, optimizer.report().loss) == (True, loss.item())


def test_clipping_scaled_gradients_is_warned_of():
    model = mlp()
    optimizer = keel_torch.SGD(model.parameters(), loss_scale="dynamic")
    optimizer.backward(loss_of(model, 0))
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.warns(UserWarning, match="clip_grad_norm_.*max_grad_norm"):
        optimizer.step()


def test_gradients_that_were_never_scaled_are_refused():
    w = parameter(1)
    optimizer = keel_torch.SGD([w], loss_scale="dynamic")
    w.sum().backward()
    with pytest.raises(RuntimeError, match=r"optimizer.backward\(loss\)"):
        optimizer.step()


def test_a_guard_skips_a_spike():
    w = parameter(1)
    optimizer = keel_torch.SGD([w], guards=True)
    assert all(step_on(optimizer, w, [1.0], 2 + i % 2 / 100).applied for i in range(30))
    assert step_on(optimizer, w, [1.0], 50.0).cause == "loss_spike"


@pytest.mark.parametrize(
    ("dtype", "state"),
    [(torch.bfloat16, "fp32"), (torch.bfloat16, "int8"), (torch.float16, "int8")],
)
def test_rollback_restores_weights_and_state_and_cuts_the_rate(dtype, state):
    w, grads = parameter(*[1] * 70, dtype=dtype), [1.1**i for i in range(70)]  # Three blocks.
    optimizer = keel_torch.AdamW([w], lr=0.01, rollback=keel_torch.Rollback(every=10), state=state)
    states = []
    for i in range(200):
        report = step_on(optimizer, w, grads, 2 + i % 2 / 100 + max(i - 60, 0) / 10)
        states.append(copy.deepcopy([w.detach(), optimizer.state[w]]))
        if report.rolled_back:
            break
    assert report.cause == "divergence" and 0 < report.updates <= 60
    assert_equal(states[-1], states[report.updates - 1])
    assert step_on(optimizer, w, grads, 2.0).lr == 0.005


@pytest.mark.parametrize(
    ("dtype", "state"),
    [
        (torch.float16, "fp32"),
        (torch.float16, "int8"),
        (torch.float16, "stochastic_int8"),
        (torch.bfloat16, "fp32"),
        (torch.bfloat16, "remainder"),
        (torch.bfloat16, "int8"),
    ],
)
def test_what_the_user_writes_is_kept_and_so_are_the_other_masters(dtype, state):
    w = nn.Parameter(torch.ones(99, dtype=dtype, device=DEVICE))
    optimizer = keel_torch.SGD([w], lr=1e-4, state=state)
    w.grad = torch.ones_like(w)
    for _ in range(200):
        w.data[::2] = 0
        optimizer.step()
    assert w[::2].tolist() == pytest.approx([-1e-4] * 50, rel=0.01)
    assert w[1::2].tolist() == pytest.approx([0.98] * 49, abs=0.002)


def test_moved_gradients_and_weights_need_no_new_state():
    w, held = parameter(0, 0, dtype=torch.bfloat16), []
    optimizer = keel_torch.SGD([w], lr=1)
    for i in range(1, 5):
        held += [w.data, w.grad]  # So that no address is used again.
        w.data, w.grad = w.data.clone(), torch.full_like(w, i)
        optimizer.step()
        held.append(optimizer._binding)
    assert w.tolist() == [-10, -10]
    assert len({id(binding) for binding in held[2::3]}) == 1


def test_a_model_may_be_converted_and_its_state_replaced_between_steps():
    w = parameter(1, 1)
    optimizer = keel_torch.SGD([w], lr=0.25, momentum=0.5)

    def step():
        w.grad = torch.ones_like(w)
        optimizer.step()
        return w.tolist()

    assert step() == [0.75, 0.75]
    w.data = w.data.half()
    assert step() == [0.375, 0.375]
    optimizer.state[w]["momentum_buffer"] = torch.tensor([2.0, -2.0])
    assert step() == [-0.125, 0.375]
    optimizer.state.clear()
    assert (step(), optimizer.report().updates) == ([-0.375, 0.125], 4)


def test_state_may_be_moved_through_data():
    w = parameter(0)
    optimizer = keel_torch.SGD([w], lr=1, momentum=0.5)
    w.grad = torch.ones_like(w)
    for _ in range(3):
        optimizer.step()
        for value in optimizer.state[w].values():
            value.data = value.data.cpu().clone()
    assert [value.item() for value in optimizer.state_dict()["state"][0].values()] == [1.75, 3]


@pytest.mark.parametrize("freed", [lambda w: w, lambda w: w.grad])
def test_a_tensor_whose_memory_was_freed_is_refused(freed):
    w = parameter(1, 2)
    optimizer = keel_torch.SGD([("w", w)])
    w.grad = torch.ones_like(w)
    optimizer.step()
    freed(w).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'w' or its gradient has no memory"):
        optimizer.step()


def test_a_late_first_gradient_does_not_cost_the_snapshots():
    w, late = parameter(1), parameter(1)
    optimizer = keel_torch.SGD([w, late], rollback=True)
    assert step_on(optimizer, w, [1.0]).applied
    w.data.fill_(math.nan)
    late.grad = torch.ones_like(late)
    assert step_on(optimizer, w, [1.0]).rolled_back and w.item() == 1


def test_autograd_sees_that_the_weights_changed():
    w = parameter(1)
    optimizer = keel_torch.SGD([w])
    loss = w.square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_threads_run_during_a_step():
    w = nn.Parameter(torch.zeros(1 << 24))
    w.grad = torch.ones_like(w)
    optimizer = keel_torch.SGD([w], lr=1)
    first, last = w.detach().numpy()[:1], w.detach().numpy()[-1:]
    seen, stop = threading.Event(), threading.Event()

    def look():
        while not stop.is_set():
            if last[0] != first[0] != last[0]:  # Only half-way through an update.
                seen.set()

    thread = threading.Thread(target=look)
    thread.start()
    try:
        assert any(optimizer.step() or seen.is_set() for _ in range(500))
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(amsgrad=True), "amsgrad=True"),
        (dict(differentiable=True), "differentiable=True"),
        (dict(lr=-1), "lr.*-1"),
        (dict(betas=(0.9, 1)), "beta2.*1"),
        (dict(max_grad_norm=0), "max_grad_norm.*None for no clipping.*0"),
        (dict(loss_scale="auto"), "loss_scale.*'auto'"),
        (dict(loss_scale=math.inf), "loss_scale.*inf"),
        (dict(loss_scale=True), "loss_scale.*True"),
        (dict(state="int4"), "state.*'int4'"),
        (dict(guards="spike"), "guards.*'spike'"),
        (dict(rollback=3), "rollback.*3"),
        (dict(zclip=2.5), "zclip.*2.5"),
        (dict(skip_budget=0), "skip_budget.*0"),
        (dict(process_group="world"), "process_group.*'world'"),
        (dict(clip=1), "no argument 'clip'"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, words):
    with pytest.raises((ValueError, TypeError), match=words):
        keel_torch.AdamW([parameter(1)], **settings)
    if "clip" not in settings:
        with pytest.raises(ValueError, match=words.split(".")[0]):
            keel_torch.AdamW([{"params": [parameter(1)], **settings}])


@pytest.mark.parametrize(
    ("make", "state", "words"),
    [
        (lambda _: torch.ones(2, dtype=torch.float64), "fp32", "'bad' is torch.float64"),
        (lambda _: torch.ones(2, device="meta"), "fp32", "'bad' is on meta"),
        (lambda _: torch.ones(2).half(), "remainder", "'bad' is fp16.*'remainder'"),
        (lambda _: torch.ones(4)[::2], "fp32", "'bad' has gaps"),
        (lambda good: good.data[1:], "fp32", "'bad'.*overlaps.*'good'"),
    ],
)
def test_tensors_that_cannot_be_stepped_are_named(make, state, words):
    good = nn.Parameter(torch.ones(3))
    bad = nn.Parameter(make(good))
    good.grad, bad.grad = torch.ones_like(good), torch.ones_like(bad)
    with pytest.raises(ValueError, match=words):
        keel_torch.AdamW([("good", good), ("bad", bad)], state=state).step()
    assert good.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dense_steps", [0, 1])
def test_a_sparse_gradient_is_refused_by_name(dense_steps):
    table = nn.Embedding(3, 2)
    optimizer = keel_torch.AdamW(table.named_parameters())
    for _ in range(dense_steps):
        table.weight.grad = torch.ones(3, 2)
        optimizer.step()
    table.weight.grad = torch.ones(3, 2).to_sparse()
    with pytest.raises(ValueError, match="'weight' has a sparse gradient"):
        optimizer.step()


def test_remedies_name_nothing_of_the_cpp_interface():
    source = Path(__file__).parents[2].joinpath("include/keel/core/explain.hpp").read_text()
    sentences = re.sub(r'"\s+"', "", source)
    translated = keel_torch.report._PYTHON_WORDS
    assert all(words in sentences for words in translated)
    assert set(re.findall(r"keel::\w+", sentences)) <= translated.keys()

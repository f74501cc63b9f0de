"""The clip that follows the norm's own history."""

import copy
import math
import statistics
from pathlib import Path

import keel_torch
import pytest
import torch
from support import assert_equal, loss_of, mlp, on_ranks, through_a_file, train, weights


def start(name="AdamW", dtype=torch.float32, device=None, **settings):
    model = mlp(dtype, device) if device else mlp(dtype)
    settings = dict(lr=0.01, zclip=keel_torch.ZClip(warmup=3)) | settings
    return model, getattr(keel_torch, name)(model.named_parameters(), **settings)


def step(model, optimizer, number, factor=1.0):
    optimizer.backward(loss_of(model, number) * factor)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer.report()


def limits_of(norms):
    """What the formula clips each norm to."""
    mean, variance = statistics.fmean(norms[:25]), statistics.pvariance(norms[:25])
    yield from norms[:25]
    for norm in norms[25:]:
        z = (norm - mean) / (math.sqrt(variance) + 1e-6)
        limit = mean + 2.5 * 2.5 * math.sqrt(variance) / z if z > 2.5 else norm
        mean = 0.97 * mean + 0.03 * limit
        variance = 0.97 * variance + 0.03 * (limit - mean) ** 2
        yield limit


@pytest.mark.parametrize("max_grad_norm", [None, 0.75])
def test_it_trains_through_spikes_by_the_formula(max_grad_norm):
    def run(**settings):
        model, optimizer = start("SGD", lr=0.03, **settings)
        factors = {10: math.nan, 40: 1e3, 50: math.inf, 70: 1e3}
        reports = [step(model, optimizer, i, factors.get(i, 1.0)) for i in range(80)]
        return [report for report in reports if report.applied], loss_of(model, 0).item()

    reports, loss = run(zclip=True, max_grad_norm=max_grad_norm)
    assert len(reports) == 78
    for report, limit in zip(reports, limits_of([r.grad_norm for r in reports]), strict=True):
        expected = min(limit, max_grad_norm or math.inf)
        assert report.clip_factor * report.grad_norm == pytest.approx(expected, rel=1e-5)
    assert loss < loss_of(mlp(), 0).item() / 20
    assert not run(zclip=False)[1] < 1


def test_its_history_is_in_the_state_dict_and_in_a_copy():
    model, optimizer = start()
    train(model, optimizer, range(5))
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    copied = copy.deepcopy((model, optimizer))
    again, resumed = start()
    again.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    spike = step(model, optimizer, 5, 100)
    assert spike.clip_factor < 0.1
    for run in (copied, (again, resumed)):
        assert step(*run, 5, 100).clip_factor == spike.clip_factor
        assert_equal(weights(run[0]), weights(model))
    with pytest.warns(UserWarning, match="clip policy was ZClip and is now NoClip"):
        start(zclip=False)[1].load_state_dict(saved[1])


def test_a_state_dict_with_no_history_starts_one():
    saved = torch.load(Path(__file__).parent / "data" / "state-v1.pt", weights_only=True)
    model, optimizer = start(dtype=torch.bfloat16, loss_scale="dynamic", guards=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    factors = [step(model, optimizer, i, 100 if i == 8 else 1).clip_factor for i in range(5, 9)]
    assert factors[:3] == [1, 1, 1] and factors[3] < 0.1
    assert optimizer.report().updates == 9


def spike_after(saved):
    model, optimizer = start(device="cpu")
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    return [step(model, optimizer, i, 100).clip_factor for i in (5, 6)]


def test_its_history_resumes_on_another_world_size(tmp_path):
    model, optimizer = start(device="cpu")
    train(model, optimizer, range(5))
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    expected = [step(model, optimizer, i, 100).clip_factor for i in (5, 6)]
    assert max(expected) < 0.1
    assert on_ranks(2, spike_after, tmp_path, saved) == [expected, expected]

"""DDP and FSDP2 on gloo ranks."""

import math
from unittest import mock

import keel_torch
import pytest
import snippets
import torch
import torch.distributed as dist
from support import assert_equal, loss_of, mlp, on_ranks, weights
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

MODES = ("ddp", "fsdp", "offload", "hybrid")
EXACT = {"Muon": dict(precision="fp32")}  # In bf16 it would magnify how ranks round their sums.
STATES = [
    ("ddp", torch.float32, "fp32"),
    ("offload", torch.float32, "fp32"),
    ("fsdp", torch.bfloat16, "fp32"),
    ("ddp", torch.bfloat16, "int8"),
    ("offload", torch.float32, "int8"),  # Shards start at elements 115, 170 and 230.
    ("fsdp", torch.bfloat16, "int8"),
]
RESUMED = [(mode, dtype, dict(state=state)) for mode, dtype, state in STATES] + [
    (mode, torch.float32, dict(rule=rule, average=0.9))
    for mode in ("ddp", "fsdp")
    for rule in ("Muon", "Lamb")
]


def start(mode, dtype=torch.float32, rule="AdamW", **settings):
    """On three ranks, one has no part of the last layer."""
    model = mlp(dtype, "cpu")
    if mode == "ddp":
        model = DistributedDataParallel(model)
    elif mode is not None:
        world = dist.get_world_size()
        shape, names = ((world, 1), ("copies", "shards")) if mode == "hybrid" else ((world,), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        offload = CPUOffloadPolicy(pin_memory=False) if mode == "offload" else OffloadPolicy()
        for module in (model[0], model):
            fully_shard(module, mesh=mesh, offload_policy=offload)
    scale = keel_torch.DynamicScale(initial=64, window=3)
    settings = dict(lr=0.01, max_grad_norm=0.5, loss_scale=scale) | settings
    settings |= EXACT.get(rule, {})
    named = getattr(model, "module", model).named_parameters()
    return model, getattr(keel_torch, rule)(named, **settings)


def own_loss(model, step):
    alone = not dist.is_initialized()
    rank, world = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
    return loss_of(model, step, slice(rank, None, world))


def step(model, optimizer, number, factor=1.0, spoil=False):
    optimizer.backward(own_loss(model, number) * factor)
    if spoil:
        grad = next(model.parameters()).grad
        (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 2] = math.inf
    optimizer.step()
    optimizer.zero_grad()
    return optimizer.report()


def whole(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def faulty_run(mode):
    model, optimizer = start(mode)
    last = mode is None or dist.get_rank() == dist.get_world_size() - 1
    reports = [step(model, optimizer, i) for i in range(2)]
    reports.append(step(model, optimizer, 9, spoil=last))
    reports.append(step(model, optimizer, 9, factor=math.nan if last else 1.0))
    reports += [step(model, optimizer, i) for i in range(2, 4)]
    return reports, whole(weights(model))


def spread_fault(watched):
    """DDP gives every rank the NaN that the last one's backward pass makes."""
    model, optimizer = start("ddp")
    if dist.get_rank() == dist.get_world_size() - 1:
        model.module[1].register_full_backward_hook(lambda _, g, __: (g[0] * math.nan,))
    if watched:
        keel_torch.watch(model.module, optimizer)
    report = step(model, optimizer, 0)
    return report.cause, report.rank, report.probe


def scaled_step():
    model, _ = start("fsdp")
    optimizer, scaler = torch.optim.SGD(model.parameters()), keel_torch.GradScaler()
    scaler.scale(own_loss(model, 0)).backward()
    scaler.step(optimizer)
    return scaler.report().grad_norm


def disagreement():
    with pytest.raises(ValueError, match="rank 1 has other parameter shapes or keel settings"):
        step(*start(None, max_grad_norm=1 + dist.get_rank()), 0)
    return step(*start(None, process_group=False), 0, spoil=dist.get_rank() == 1).applied


def odd_setups():
    model, optimizer = start("ddp", torch.float16)
    keel_torch.audit_fp16(model.module, lambda: loss_of(model.module, 0))
    step(model, optimizer, 0)

    w = torch.nn.Parameter(torch.tensor([float(dist.get_rank())]))
    w.grad = all_reduce(torch.ones(1), "sum", dist.group.WORLD)  # It is still under way.
    with pytest.warns(UserWarning, match="rank 1 has other weights than rank 0"):
        keel_torch.SGD([w], lr=1).step()
    assert w.item() == dist.get_rank() - dist.get_world_size()

    flat = FullyShardedDataParallel(mlp(device="cpu"), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="FSDP1"):
        step(flat, keel_torch.SGD(flat.parameters()), 0)
    return weights(model)


def all_checks():
    runs = {mode: faulty_run(mode) for mode in MODES}
    return (
        runs,
        [spread_fault(False), spread_fault(True)],
        scaled_step(),
        disagreement(),
        odd_setups(),
    )


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_share_one_norm_and_one_verdict(world, tmp_path):
    expected, final = faulty_run(None)
    results = on_ranks(world, all_checks, tmp_path)
    for rank, (runs, spread, scaled_norm, applied_alone, audited) in enumerate(results):
        for mode, (reports, ends) in runs.items():
            assert list(map(repr, reports)) == list(map(repr, results[0][0][mode][0]))
            torch.testing.assert_close(ends, final)
            for ours, alone in zip(reports, expected, strict=True):
                assert (ours.cause, ours.next_loss_scale) == (alone.cause, alone.next_loss_scale)
                assert ours.rank == (None if ours.applied else world - 1)
                assert not ours.applied or ours.grad_norm == pytest.approx(alone.grad_norm)
            row = 0 if mode in ("ddp", "hybrid") else -(-67 // world) * (world - 1)
            assert (reports[2].tensor, reports[2].index) == ("0.weight", 5 * row + 2)
        assert spread == [("scale_too_high", None, None), ("scale_too_high", world - 1, "0")]
        assert scaled_norm == pytest.approx(expected[0].grad_norm)
        assert_equal(audited, results[0][-1])
        assert applied_alone == (rank != 1)


def whole_tensor_run(mode, rule):
    """Also counts the matrices that this rank orthogonalises."""
    model, optimizer = start(mode, rule=rule, average=0.5)
    last = mode is None or dist.get_rank() == dist.get_world_size() - 1
    with mock.patch("torch.linalg.vector_norm", wraps=torch.linalg.vector_norm) as norm:
        for number in range(4):
            step(model, optimizer, number, spoil=last and number == 1)
            with torch.no_grad():
                loss_of(model, 0)  # FSDP's root stays gathered after each of these.
                with optimizer.averaged(model):
                    loss = loss_of(model, 0)
    averages = optimizer.average_state_dict(model).values()
    return (whole(weights(model)), whole(averages), loss), norm.call_count


def placed_run(rule, placements, **settings):
    """One step of two matrices, on a mesh of two replicas by two shards. None is a plain tensor."""
    torch.manual_seed(1)
    values = torch.randn(2, 2, 7, 6)
    mesh = init_device_mesh("cpu", (2, 2)) if any(placements) else None
    parameters = []
    for pair, placed in zip(values, placements, strict=True):
        first, grad = (distribute_tensor(x, mesh, placed) if placed else x for x in pair)
        parameters.append(torch.nn.Parameter(first))
        parameters[-1].grad = grad
    getattr(keel_torch, rule)(parameters, lr=0.1, **settings, **EXACT.get(rule, {})).step()
    return whole(p.detach() for p in parameters)


def placed_runs():
    rows, columns = [Replicate(), Shard(0)], [Replicate(), Shard(1)]
    runs = {rule: placed_run(rule, (rows, None)) for rule in ("Muon", "Lamb")}
    torch.testing.assert_close(placed_run("Lamb", (columns, [Shard(0)] * 2)), runs["Lamb"])
    for other in (columns, [Shard(0)] * 2):
        with pytest.raises(ValueError, match="sharded once, by rows"):
            placed_run("Muon", (rows, other))
    with pytest.raises(ValueError, match="sharded over the same ranks"):
        placed_run("Muon", (rows, rows[::-1]))
    for rule in runs:
        with pytest.raises(ValueError, match="give a process_group that holds them"):
            placed_run(rule, (rows, rows), process_group=False)
    return runs


def whole_tensor_runs():
    return {
        (mode, rule): whole_tensor_run(mode, rule) for mode in MODES for rule in ("Muon", "Lamb")
    }


def test_muon_and_lamb_see_whole_tensors(tmp_path):
    results = on_ranks(3, whole_tensor_runs, tmp_path)
    for mode, rule in results[0]:
        expected, transforms = whole_tensor_run(None, rule)
        values, counts = zip(*(result[mode, rule] for result in results), strict=True)
        torch.testing.assert_close(values[0], expected)
        assert_equal(values[1:], values[:-1])
        assert sum(counts) == transforms and sorted(counts) == (
            [0, 3, 3] if rule == "Muon" else [0] * 3
        )


def test_muon_and_lamb_take_replicas_beside_shards(tmp_path):
    expected = {rule: placed_run(rule, (None, None)) for rule in ("Muon", "Lamb")}
    torch.testing.assert_close(on_ranks(4, placed_runs, tmp_path), [expected] * 4)


def snapshot(optimizer):
    saved = optimizer.state_dict()["state"].values()
    # gloo cannot gather a remainder's int16.
    states = [dict(zip(s, whole(v.double() for v in s.values()), strict=True)) for s in saved]
    return [{key: value.clone() for key, value in state.items()} for state in states]


def resumable_runs(folder, resume):
    results = []
    for i, (mode, dtype, settings) in enumerate(RESUMED):
        model, optimizer = start(mode, dtype, **settings)
        if resume:
            snippets.resume(model, optimizer, folder / str(i))
        else:
            for number in range(4):
                step(model, optimizer, number)
            snippets.save(model, optimizer, folder / str(i))
        at_save = snapshot(optimizer)
        reports = [step(model, optimizer, number) for number in range(4, 7)]
        counters = [(report.updates, report.next_loss_scale) for report in reports]
        results.append((at_save, counters, whole(weights(model))))
    return results


@pytest.mark.parametrize("worlds", [(2, 3), (3, 2)])
def test_a_checkpoint_resumes_on_another_world_size(worlds, tmp_path):
    unbroken = on_ranks(worlds[0], resumable_runs, tmp_path, tmp_path, False)[0]
    resumed = on_ranks(worlds[1], resumable_runs, tmp_path, tmp_path, True)[-1]
    for ours, theirs, (_, dtype, settings) in zip(resumed, unbroken, RESUMED, strict=True):
        assert_equal(ours[0], theirs[0])
        assert ours[1] == theirs[1] == [(5, 128), (6, 256), (7, 256)]
        if dtype == torch.float32:
            torch.testing.assert_close(
                ours[2], theirs[2], msg=lambda text, s=settings: f"{s}: {text}"
            )
    assert "master" in resumed[2][0][0] and "average" in resumed[-1][0][0]

"""What several test files use."""

import datetime
import io
import json
import multiprocessing
import os
from pathlib import Path

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EVERY_ROW = slice(None)
STORAGES = [
    *((dtype, state) for dtype in (torch.float32, torch.float16) for state in ("fp32", "int8")),
    *((torch.bfloat16, state) for state in ("fp32", "remainder", "int8", "stochastic_int8")),
    *((dtype, "stochastic") for dtype in (torch.float32, torch.bfloat16)),
]
"""One for each body of a kernel."""


def mlp(dtype=torch.float32, device=DEVICE):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 67), nn.Tanh(), nn.Linear(67, 2)).to(device, dtype)


def loss_of(model, step, rows=EVERY_ROW):
    batch = torch.randn(6, 5, generator=torch.Generator().manual_seed(step))[rows]
    weight = next(model.parameters())
    return (model(batch.to(weight.device, weight.dtype)).float() - 1).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.backward(loss_of(model, step))
        optimizer.step()
        optimizer.zero_grad()


def parameter(*values, dtype=torch.float32):
    return nn.Parameter(torch.tensor(values, dtype=dtype, device=DEVICE))


def weights(model):
    return [p.detach().clone() for p in model.parameters()]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def reference(name):
    """A peer's outputs."""
    return json.loads((Path(__file__).parents[2] / "tests" / "data" / f"{name}.json").read_text())


def on_ranks(world, work, folder, *arguments):
    """Calls `work(*arguments)` on each of `world` gloo ranks, and gives what they return."""
    # Ranks are forked from a server that has done the slow imports once.
    multiprocessing.set_forkserver_preload(["transformers.trainer", "keel_torch.hf"])
    results = Path(folder, f"run-{len(list(Path(folder).glob('run-*')))}")
    results.mkdir()
    torch.multiprocessing.start_processes(
        _rank, (world, results, work, arguments), world, start_method="forkserver"
    )
    return [torch.load(results / f"{rank}.pt", weights_only=False) for rank in range(world)]


def _rank(rank, world, results, work, arguments):
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1")
        torch.distributed.init_process_group(
            "gloo", f"file://{results}/store", datetime.timedelta(minutes=3), world, rank
        )
    torch.save(work(*arguments), results / f"{rank}.pt")
    if world > 1:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

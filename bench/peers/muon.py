"""A step of Muon and AdamW on GPT-2's shapes, with fp32 weights, beside PyTorch's."""

import argparse
import ctypes
import os
import statistics
from typing import Any
from unittest.mock import patch

import torch
from harness import Library, Work, keep_freed_memory, race, require_close, speedup

WIDTH = 768
MATRICES = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
VECTORS = [(1, WIDTH)] * 6 + [(1, 3 * WIDTH), (1, 4 * WIDTH)]


class InFp32:
    """Stands for `torch` in Muon's module, whose iteration has no setting for its type."""

    bfloat16 = torch.float32

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def copy_of(tensors: list[Any]) -> list[Any]:
    copies = [tensor.clone() for tensor in tensors]
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.grad = tensor.grad
    return copies


def pytorch_step(weights: list[Any], matrices: int, fp32: bool) -> Work:
    muon = torch.optim.Muon(weights[:matrices])
    adamw = torch.optim.AdamW(weights[matrices:], fused=True)

    def step() -> None:
        # PyTorch 2.16 names the type, and 2.13 calls the tensor's method.
        narrow = torch.Tensor.clone if fp32 else torch.Tensor.bfloat16
        with (
            patch("torch.optim._muon.torch", InFp32() if fp32 else torch),
            patch("torch.Tensor.bfloat16", narrow),
        ):
            muon.step()
        adamw.step()

    return step


def compare(path: str, threads: int, layers: int, rounds: int, bf16: bool) -> None:
    torch.set_num_threads(threads)
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    library = Library(path)
    torch.manual_seed(1)
    # Fewer layers take their share of the embeddings.
    embeddings = [((50257 + 1024) * layers // 12, WIDTH)]
    first = [0.02 * torch.randn(s) for s in MATRICES * layers + VECTORS * layers + embeddings]
    for tensor in first:
        tensor.grad = torch.randn_like(tensor)
    matrices = len(MATRICES) * layers

    ours, in_fp32 = copy_of(first), copy_of(first)
    rows = [[t.data_ptr(), t.grad.data_ptr(), *t.shape, i < matrices] for i, t in enumerate(ours)]
    table = torch.tensor(rows)
    handle = library.call("open_muon", threads, table, len(rows), returns=ctypes.c_void_p)
    rivals = {
        "keel": library.bind("step_muon", handle),
        "PyTorch in fp32": pytorch_step(in_fp32, matrices, fp32=True),
    }
    if bf16:
        rivals["PyTorch in bf16"] = pytorch_step(copy_of(first), matrices, fp32=False)
    times = race(rivals, rounds)
    library.call("close_muon", handle)
    for start, own, theirs in zip(first, ours, in_fp32, strict=True):
        require_close("the change of the weights", own - start, theirs - start, 1e-3)
    for name, seconds in times.items():
        ratio = speedup(times["keel"], seconds)
        print(f"{name:16} {statistics.median(seconds):7.3f} s   keel is {ratio:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", metavar="library")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--no-bf16", dest="bf16", action="store_false", help="where it is emulated, and very slow"
    )
    arguments = parser.parse_args()
    keep_freed_memory()
    compare(**vars(arguments))

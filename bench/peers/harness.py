"""Calls into keel's libraries, and times rivals in turn."""

import ctypes
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Work = Callable[[], object]
DEVICES = ("cpu", "cuda", "managed")


class Library:
    """A shared library of C functions that take 64-bit words, doubles and strings.

    With the device "managed", keel runs on CUDA and PyTorch on the CPU. That tries a script where
    PyTorch has no device, as on a simulator.
    """

    def __init__(self, path: str, device: str = "cpu") -> None:
        self.handle = ctypes.CDLL(path)
        self.managed = device == "managed"
        self.device = "cpu" if self.managed else device

    def call(self, name: str, *arguments: Any, returns: Any = None) -> Any:
        return self.bind(name, *arguments, returns=returns)()

    def bind(self, name: str, *arguments: Any, returns: Any = None) -> Callable[[], Any]:
        """A call whose arguments are converted once, outside the timed part."""
        function = getattr(self.handle, f"keel_{name}")
        function.restype = returns
        work = partial(function, *map(as_c, arguments))
        return (lambda: (work(), self.handle.keel_wait())[0]) if self.managed else work

    def share(self, tensor: Any) -> Any:
        """The tensor, or a copy of it, in memory that both keel and PyTorch can use."""
        if not self.managed or tensor is None:
            return tensor
        address = self.call("allocate_managed", tensor.nbytes, returns=ctypes.c_void_p)
        memory = (ctypes.c_byte * tensor.nbytes).from_address(address)
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def as_c(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_int64(value.data_ptr() if torch.is_tensor(value) else value or 0)


def keep_freed_memory() -> None:
    """Spares PyTorch a page fault for each page of each result that it allocates."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def race(rivals: dict[str, Work], rounds: int, device: str = "cpu") -> dict[str, list[float]]:
    """Each rival's seconds in each round, after one round to warm up."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, work in rivals.items():
            wait()
            start = time.perf_counter()
            work()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[1:] for name, seconds in times.items()}


def speedup(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(other / own for own, other in zip(ours, theirs, strict=True))


def require_close(what: str, actual: Any, expected: Any, tolerance: float) -> None:
    """Holds the difference's norm against the expected value's."""
    actual, expected = actual.detach().float(), expected.detach().float()
    error = ((actual - expected).square().sum() / expected.square().sum()).sqrt().item()
    if not error <= tolerance:
        raise SystemExit(f"{what} differs by {error:.2g}, where {tolerance} is allowed")

"""The matrix products and the collectives that a native step asks for, on views of its memory."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from . import _core
from ._ranks import Group
from ._tensors import DTYPES

Matrix = tuple[int, _core.DType, Sequence[int], Sequence[int]]
"""An address, a type, a shape and strides."""

_TYPES = {native: dtype for dtype, native in DTYPES.items()}


class Memory:
    """What a native step allocates."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._blocks: list[Tensor] = []

    def allocate(self, size: int) -> int:
        with torch.inference_mode(False):
            self._blocks.append(torch.empty(size, dtype=torch.uint8, device=self.device))
        return self._blocks[-1].data_ptr()

    def view(self, address: int, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        for block in self._blocks:
            if 0 <= (start := address - block.data_ptr()) < len(block):
                return block[start : start + count * dtype.itemsize].view(dtype)
        return torch.empty(0, dtype=dtype, device=self.device)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, which in one of these calls would leave a step half taken."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *given: caught.append(given))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def has_bf16(device: torch.device) -> bool:
    """Whether it multiplies in bf16 itself. Emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return bool(has_instructions() and torch.backends.mkldnn.is_available())


def library_on(memory: Memory, group: Group) -> _core.Library:
    """No call waits for the device. Autocast leaves alone those that are given `out`."""

    @cache
    def view(address: int, dtype: _core.DType, rows: int, cols: int, *strides: int) -> Tensor:
        count = 1 + (rows - 1) * strides[0] + (cols - 1) * strides[1]
        return memory.view(address, count, _TYPES[dtype]).as_strided((rows, cols), strides)

    def matrix(given: Matrix) -> Tensor:
        return view(given[0], given[1], *given[2], *given[3])

    def product(to: Matrix, c: Matrix, a: Matrix, b: Matrix, beta: float, alpha: float) -> None:
        torch.addmm(matrix(c), matrix(a), matrix(b), beta=beta, alpha=alpha, out=matrix(to))

    def normalise(to: Matrix, source: Matrix, eps: float) -> None:
        # The squares of gradients that a step accepts can add up to more than fp32 holds.
        norm = torch.linalg.vector_norm(matrix(source), dtype=torch.float64)
        torch.div(matrix(source), norm.clamp_min_(eps), out=matrix(to))

    def scale(to: Matrix, source: Matrix, factor: float) -> None:
        matrix(to).copy_(matrix(source)).mul_(factor)

    def add(to: Matrix, amount: float) -> None:
        matrix(to).add_(amount)

    def all_reduce(address: int, count: int) -> None:
        group.all_reduce(memory.view(address, count))

    def all_to_all(source: int, to: int, count_each: int) -> None:
        count = count_each * group.world
        group.all_to_all(memory.view(to, count), memory.view(source, count))

    def broadcast(address: int, count: int, root: int) -> None:
        group.broadcast(memory.view(address, count), root)

    bf16 = has_bf16(memory.device)
    return _core.Library(bf16, product, normalise, scale, add, all_reduce, all_to_all, broadcast)

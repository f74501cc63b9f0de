"""The types and the shapes of a quantized matrix's codes and scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import _core
from ._settings import require

Scaling = Literal["tensor", "row", "block", "mxfp8", "nvfp4"]
Layout = Literal["cublaslt", "row_major"]

FP8 = {torch.float8_e4m3fn: _core.CodeKind.e4m3, torch.float8_e5m2: _core.CodeKind.e5m2}
# Before PyTorch had these two, their bits went as bytes.
FP4: torch.dtype = getattr(torch, "float4_e2m1fn_x2", torch.uint8)
E8M0: torch.dtype = getattr(torch, "float8_e8m0fnu", torch.uint8)
_SCALES = {
    "tensor": torch.float32,
    "row": torch.float32,
    "block": torch.float32,
    "mxfp8": E8M0,
    "nvfp4": torch.float8_e4m3fn,
}


def require_one_of(name: str, value: object, known: Sequence[object]) -> None:
    require(name, value, value in known, " or ".join(map(repr, known)))


@dataclass(frozen=True)
class Format:
    """Of values of that shape, whose last dimension is a row."""

    dtype: torch.dtype
    scaling: Scaling
    layout: Layout
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        require_one_of("scaling", self.scaling, [*_SCALES])
        require_one_of("layout", self.layout, [*_core.ScaleLayout.__members__])
        types = [FP4] if self.scaling == "nvfp4" else [*FP8]
        require_one_of(f"dtype under scaling={self.scaling!r}", self.dtype, types)

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), math.prod(self.shape[-1:])

    @property
    def code_shape(self) -> tuple[int, ...]:
        if self.scaling != "nvfp4":
            return self.shape
        return (*self.shape[:-1], -(-self.matrix[1] // 2))

    def recipe(self, rounding: str = "up", delayed: bool = False) -> _core.Recipe:
        return _core.Recipe(
            FP8.get(self.dtype, _core.CodeKind.e2m1),
            _core.ScalingKind["delayed" if delayed else self.scaling],
            _core.ScaleLayout[self.layout],
            _core.MxRounding[rounding],
        )

    def new_codes(self, device: torch.device) -> Tensor:
        return torch.empty(self.code_shape, dtype=torch.uint8, device=device).view(self.dtype)

    def new_scales(self, device: torch.device, record: Tensor) -> Tensor:
        """`record` holds the tensor's own scale, which is the only one under "tensor"."""
        if self.scaling == "tensor":
            return inverse_in(record)
        dtype, (rows, cols) = _SCALES[self.scaling], self.matrix
        kind, layout = _core.ScalingKind[self.scaling], _core.ScaleLayout[self.layout]
        padded, blocks = _core.scale_grid(kind, layout, rows, cols)
        make = torch.empty if cols > 0 else torch.zeros  # No cast writes an empty row's scale.
        stored = torch.uint8 if dtype.itemsize == 1 else dtype
        flat = make(padded * blocks, dtype=stored, device=device).view(dtype)
        if self.scaling == "row" or self.layout == "row_major":
            return flat.view(rows, blocks)
        return flat.view(blocks, padded).t()[:rows] if self.scaling == "block" else flat


def new_record(device: torch.device) -> Tensor:
    """Room for a `keel::TensorScale`."""
    return torch.empty(_core.TENSOR_SCALE_BYTES, dtype=torch.uint8, device=device)


def inverse_in(record: Tensor) -> Tensor:
    return record[_core.INVERSE_OFFSET :].view(torch.float32)[0]

"""Scaled casts to fp8 and fp4, and back. On CUDA they run on the current stream and do not wait."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _core
from ._devices import casts_for, place_on, untraced
from ._formats import FP4, Format, Layout, Scaling, inverse_in, new_record, require_one_of
from ._settings import require
from ._tensors import DTYPES, common_device, local
from .counts import CastCounts, read_counts
from .history import AmaxHistory


@dataclass(frozen=True, eq=False)
class Quantized:
    """A value is its code times its `scale`, and under "nvfp4" times `tensor_scale` too."""

    codes: Tensor
    scale: Tensor
    shape: tuple[int, ...]
    """Of the values."""
    scaling: Scaling = "tensor"
    layout: Layout = "cublaslt"
    tensor_scale: Tensor | None = None
    transposed: "Quantized | None" = None
    _counts: Tensor | None = field(default=None, repr=False)

    def counts(self) -> CastCounts:
        """What its cast met, in both copies if each has scales of its own. Waits."""
        if self._counts is None:
            raise ValueError("keel: that cast did not count; give quantize count=True")
        return read_counts(self._counts)


@untraced
def quantize(
    x: Tensor,
    dtype: torch.dtype | None = None,
    scaling: Scaling | AmaxHistory = "tensor",
    *,
    transposed: bool = False,
    layout: Layout = "cublaslt",
    mx_rounding: Literal["up", "floor"] = "up",
    stochastic_seed: int | None = None,
    count: bool = False,
) -> Quantized:
    """The codes and the scales of `x`, whose last dimension is a row. Autograd does not see it.

    - `dtype`: `torch.float8_e4m3fn` or `float8_e5m2`. "nvfp4" and a history have their own.
    - `scaling`: one scale for the "tensor", each "row" or each "block" of 128; "mxfp8"; "nvfp4"; or
      an `AmaxHistory`.
    - `transposed`: also quantizes the transposed matrix, from the same read.
    - `layout`: of blocks' scales. "cublaslt" is what `torch._scaled_mm` takes.
    - `mx_rounding`: of MXFP8's exponent. Under "up" nothing saturates.
    - `stochastic_seed`: rounds at random. Give each tensor and each step its own.
    - `count`: for `Quantized.counts`.

    Scales follow from the finite values alone. An infinity or a NaN stays non-finite.
    """
    values = _source(x)
    device, seed = values.device, stochastic_seed
    history = scaling if isinstance(scaling, AmaxHistory) else None
    name: Scaling = "tensor" if isinstance(scaling, AmaxHistory) else scaling
    usual = history.dtype if history else FP4 if name == "nvfp4" else torch.float8_e4m3fn
    form = Format(usual if dtype is None else dtype, name, layout, tuple(values.shape))
    require_one_of("mx_rounding", mx_rounding, [*_core.MxRounding.__members__])
    known = seed is None or (type(seed) is int and 0 <= seed < 2**64)
    require("stochastic_seed", seed, known, "None or an integer from 0 to 2^64 - 1")
    if history and (history.dtype, history.device) != (form.dtype, device):
        raise ValueError(
            f"keel: the history is for {history.dtype} on {history.device}, but the cast is to "
            f"{form.dtype} on {device}"
        )

    record = history._record() if history else new_record(device)
    counts = torch.zeros(_core.COUNTS_BYTES, dtype=torch.uint8, device=device) if count else None

    def room_for(form: Format) -> Quantized:
        codes, scales = form.new_codes(device), form.new_scales(device, record)
        whole = inverse_in(record) if name == "nvfp4" else None
        return Quantized(codes, scales, form.shape, name, layout, whole, None, counts)

    def coded(q: Quantized) -> _core.Coded:
        noted = history._counts_address() if history else 0
        return _core.Coded(q.codes.data_ptr(), q.scale.data_ptr(), record.data_ptr(), noted)

    first = room_for(form)
    second = room_for(replace(form, shape=form.matrix[::-1])) if transposed else None
    with place_on(device) as place:
        casts_for(device).quantize(
            place,
            form.recipe(mx_rounding, delayed=history is not None),
            coded(first),
            coded(second) if second else None,
            _core.Values(values.data_ptr(), DTYPES[values.dtype], *form.matrix),
            0 if counts is None else counts.data_ptr(),
            seed,
        )
    return replace(first, transposed=second) if second else first


@untraced
def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Each code times its scales, in fp32, and then rounded to `dtype`."""
    require_one_of("dtype", dtype, [*DTYPES])
    form, device = Format(q.codes.dtype, q.scaling, q.layout, tuple(q.shape)), q.codes.device
    require("the codes' device", device, device.type in ("cpu", "cuda"), "the CPU or CUDA")
    _check("codes", q.codes, form.dtype, form.code_shape, device)
    codes = q.codes.view(torch.uint8).contiguous()
    # The scales may have come from anywhere, and are small, so they are laid out afresh.
    record = new_record(device)
    scales = form.new_scales(device, record)
    _fill("scale", scales, q.scale)
    if q.scaling == "nvfp4":
        _fill("tensor_scale", inverse_in(record), q.tensor_scale)
    values = torch.empty(form.shape, dtype=torch.float32, device=device)
    with place_on(device) as place:
        casts_for(device).dequantize(
            place,
            form.recipe(),
            _core.Values(values.data_ptr(), _core.DType.f32, *form.matrix),
            _core.Coded(codes.data_ptr(), scales.data_ptr(), record.data_ptr()),
        )
    return values.to(dtype)


def _source(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or isinstance(x, DTensor):
        raise TypeError(
            f"keel: quantize takes a tensor, or a DTensor's to_local(), not a {type(x).__name__}"
        )
    common_device([("x", x)])
    values = local(x).detach()
    return (values.float() if values.dtype == torch.float16 else values).contiguous()


def _check(
    name: str, given: object, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    found = (given.dtype, given.shape, given.device) if isinstance(given, Tensor) else given
    if found != (dtype, shape, device):
        raise ValueError(f"keel: {name} must be {dtype} {list(shape)} on {device}, but is {found}")


def _fill(name: str, to: Tensor, given: Tensor | None) -> None:
    _check(name, given, to.dtype, to.shape, to.device)
    assert given is not None
    stored = torch.uint8 if to.itemsize == 1 else to.dtype
    to.view(stored).copy_(given.detach().view(stored))

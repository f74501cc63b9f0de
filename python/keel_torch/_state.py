"""Masters and slots. They are PyTorch's tensors, in `optimizer.state`, and a step borrows them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _core, _int8
from ._settings import StateName
from ._tensors import is_dense, local, same_order

MASTERS = {"master": torch.float32, "remainder": torch.int16}
SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "max_exp_avg_sq")
AVERAGE = "average"
_LINE, _STAGGER = 64, 1280


class Array(NamedTuple):
    """`state[key]` is to be laid out as `parameter` is, and to hold `source`, or zeros."""

    parameter: Tensor
    state: dict[str, Any]
    key: str
    dtype: torch.dtype
    source: Tensor | None


def slot_type(kind: StateName) -> torch.dtype:
    if kind in ("int8", "stochastic_int8"):
        return torch.uint8
    return torch.bfloat16 if kind == "stochastic" else torch.float32


def master_key(kind: StateName, weights: torch.dtype) -> str | None:
    """What is kept beside such weights."""
    if weights == torch.float32:
        return None
    if kind == "fp32" or (weights == torch.float16 and slot_type(kind) == torch.uint8):
        return "master"
    return "remainder" if kind in ("remainder", "int8") else None


def arrays_of(
    parameter: Tensor, state: dict[str, Any], kind: StateName, slots: Sequence[str], averages: bool
) -> list[Array]:
    """What a step needs, in its order. A master in another form is converted, or dropped."""
    wanted = master_key(kind, parameter.dtype)
    for key in MASTERS.keys() - {wanted}:
        old = state.pop(key, None)
        if old is not None and wanted and parameter.dtype == torch.bfloat16:
            state[wanted] = torch.empty_like(parameter, dtype=MASTERS[wanted])
            local(state[wanted]).copy_(_other_form(local(parameter), local(old)))
    arrays = [Array(parameter, state, key, slot_type(kind), state.get(key)) for key in slots]
    if wanted:
        source = state.get(wanted, parameter if wanted == "master" else None)
        arrays.insert(0, Array(parameter, state, wanted, MASTERS[wanted], source))
    if averages:
        source = state.get(AVERAGE, parameter)
        arrays.append(Array(parameter, state, AVERAGE, torch.float32, source))
    return arrays


def _other_form(weights: Tensor, held: Tensor) -> Tensor:
    """A remainder is the distance from a bf16 weight to its master, in fp32's last places."""
    upper, held = weights.float().view(torch.int32), held.to(weights.device)
    if held.dtype == torch.int16:
        return torch.where(weights == 0, upper, upper + held).view(torch.float32)
    distance = held.view(torch.int32).long() - upper
    return distance.masked_fill(distance.abs() > 1 << 15, 0).clamp(max=(1 << 15) - 1).short()


def fits(array: Array) -> bool:
    """Whether its source can serve as it is."""
    if array.source is None or array.source is array.parameter:
        return False
    if array.dtype == torch.uint8:
        return _int8.fits(array.parameter, array.source)
    held, weights = local(array.source), local(array.parameter)
    alike = (held.dtype, held.device, held.shape) == (array.dtype, weights.device, weights.shape)
    return alike and held.layout is torch.strided and same_order(held, weights)


def addresses(array: Array) -> Sequence[int]:
    """What the native step takes for it."""
    held = local(array.state[array.key])
    return _int8.addresses(array.parameter, held) if _int8.is_coded(held) else [held.data_ptr()]


def with_values(parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """The state as it is saved, with the values of its 8-bit slots."""
    coded = [key for key in SLOTS if _int8.is_coded(state.get(key))]
    return state | {key: _int8.read(parameter, key, state[key]) for key in coded}


def check_shape(name: str, parameter: Tensor, key: str, value: object) -> None:
    def described(tensor: Tensor) -> str:
        return f"{list(tensor.shape)}{getattr(tensor, 'placements', '')}"

    found = described(value) if isinstance(value, Tensor) else f"{value!r:.40}"
    if key in SLOTS and _int8.is_coded(value):
        if found != f"[{_int8.size(parameter)}]":
            raise ValueError(
                f"keel: '{name}' has {_int8.size(parameter)} bytes of 8-bit {key}, but its {key} "
                f"is uint8 {found}; to set a slot, give its values as floats"
            )
    elif found != described(parameter):
        raise ValueError(f"keel: '{name}' is {described(parameter)}, but its {key} is {found}")


def lay_out(arrays: Sequence[Array]) -> None:
    """Gives the arrays of each key one allocation, which streams faster than many small ones."""
    blocks = defaultdict(list)
    for array in arrays:
        blocks[array.key, array.dtype, array.parameter.device].append(array)
    for number, ((_, dtype, device), members) in enumerate(blocks.items()):
        line = _LINE // dtype.itemsize
        sizes = [-(-_entries(array) // line) * line for array in members]
        # Arrays that are walked together fight over cache sets if they lie a power of two apart.
        start = number * _STAGGER // dtype.itemsize
        block = torch.empty(start + sum(sizes), dtype=dtype, device=device)
        if block.is_cpu:
            _core.prefer_huge_pages(block.data_ptr(), block.nbytes)
        block.zero_()
        for (parameter, state, key, _, source), size in zip(members, sizes, strict=True):
            if source is not None and _int8.is_coded(source):
                source = _int8.read(parameter, key, source)
            if dtype == torch.uint8:
                state[key] = block[start : start + _int8.size(parameter)]
                _int8.write(parameter, key, state[key], source)
            else:
                if isinstance(parameter, DTensor) or not is_dense(parameter):
                    state[key] = torch.zeros_like(parameter, dtype=dtype)
                else:
                    state[key] = block.as_strided(parameter.shape, parameter.stride(), start)
                if source is not None:
                    local(state[key]).copy_(local(source))
            start += size


def _entries(array: Array) -> int:
    """What it takes of the shared allocation."""
    if array.dtype == torch.uint8:
        return _int8.size(array.parameter)
    return 0 if isinstance(array.parameter, DTensor) else array.parameter.numel()

"""8-bit slots. Each is one flat uint8 tensor: the codes of this rank's elements, then their scales.

Only a step reads that. A saved slot is its values, in its parameter's shape and sharding, under the
same key, which is what `torch.distributed.checkpoint` and other optimizers expect.
"""

from typing import Any

import torch
from torch import Tensor

from . import _core
from ._tensors import local

_ALIGNMENT = 16
_STRIDES = "keel_strides"
"""The attribute with the order of a slot's elements, which its parameter may since have left."""


def is_coded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.uint8


def size(parameter: Tensor) -> int:
    return _scales_start(parameter) + 2 * -(-local(parameter).numel() // _core.INT8_BLOCK)


def addresses(parameter: Tensor, coded: Tensor) -> tuple[int, int]:
    """Of the codes and of the scales."""
    return coded.data_ptr(), coded.data_ptr() + _scales_start(parameter)


def fits(parameter: Tensor, coded: Tensor) -> bool:
    """Whether a step can use it as it is. One that was copied is taken to be in today's order."""
    if not is_coded(coded) or coded.device != parameter.device or not coded.is_contiguous():
        return False
    strides = _strides(parameter)
    return coded.data_ptr() % 2 == 0 and vars(coded).setdefault(_STRIDES, strides) == strides


def read(parameter: Tensor, key: str, coded: Tensor) -> Tensor:
    """The values, each of which is exactly a bf16."""
    if coded.shape != (size(parameter),):
        raise ValueError(
            f"keel: a parameter of shape {list(parameter.shape)} has {size(parameter)} bytes of "
            f"8-bit {key}, but this one's is {list(coded.shape)}"
        )
    strides = getattr(coded, _STRIDES, _strides(parameter))
    found = torch.empty_strided(local(parameter).shape, strides, dtype=torch.bfloat16, device="cpu")
    host = coded.to("cpu", copy=True, memory_format=torch.contiguous_format)
    _native(parameter, key, host).read(found.data_ptr())
    values = torch.empty_like(parameter, dtype=torch.bfloat16)
    local(values).copy_(found)
    return values


def write(parameter: Tensor, key: str, coded: Tensor, values: Tensor | None) -> None:
    """`coded` holds zeros, and keeps them if there are no values."""
    setattr(coded, _STRIDES, _strides(parameter))
    if values is not None:
        wide = torch.empty_like(local(parameter), dtype=torch.float32, device="cpu")
        wide.copy_(local(values))
        host = coded.cpu()
        _native(parameter, key, host).write(wide.data_ptr())
        coded.copy_(host)


def _scales_start(parameter: Tensor) -> int:
    return -(-local(parameter).numel() // _ALIGNMENT) * _ALIGNMENT


def _strides(parameter: Tensor) -> tuple[int, ...]:
    return torch.empty_like(local(parameter), device="meta").stride()


def _native(parameter: Tensor, key: str, host: Tensor) -> _core.Int8Slot:
    count, slot = local(parameter).numel(), int(key == "exp_avg_sq")
    return _core.Int8Slot(*addresses(parameter, host), count, slot)

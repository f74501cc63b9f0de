"""The float tensors in what modules take and give: tuples, lists, dicts and dataclasses."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DEEPEST = 8


def _is_plain(value: Tensor) -> bool:
    return value.dtype in _FLOATS and value.layout is torch.strided and not value.is_nested


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    return []


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if _is_plain(value):
            yield value
    elif depth > 0 and value is not None:
        for _, child in _children(value):
            yield from tensors_in(child, depth - 1)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, depth: int = _DEEPEST) -> Any:
    """A container in which nothing changes is given back as it is."""
    if isinstance(value, Tensor):
        return change(value) if _is_plain(value) else value
    children = _children(value) if depth > 0 else []
    mapped = [(key, old, map_tensors(change, old, depth - 1)) for key, old in children]
    changed = [(key, new) for key, old, new in mapped if new is not old]
    if not changed:
        return value
    if isinstance(value, tuple):
        items = [new for _, _, new in mapped]
        return getattr(value, "_make", type(value))(items)
    result = copy(value)
    for key, new in changed:
        if isinstance(value, list | dict):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result

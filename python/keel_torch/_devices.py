"""The native module for a device, and where its calls run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch

from . import _core

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """`torch.compile` cannot follow addresses. This keeps the signature, which it would lose."""
    disabled: _Function = torch.compiler.disable(function)
    return disabled


def module_for(device: torch.device) -> Any:
    if device.type == "cpu":
        return _core
    try:
        return import_module("._cuda", __package__)
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"keel: the tensors are on {device}, but keel-torch was built where there was no "
            "nvcc; put the CUDA Toolkit's on PATH, and install keel-torch again"
        ) from error


@cache
def casts_for(device: torch.device) -> _core.Casts:
    casts: _core.Casts = module_for(device).casts()
    return casts


@contextmanager
def place_on(device: torch.device) -> Iterator[int]:
    """PyTorch's count of threads, or the handle of its current stream, with that device current."""
    if device.type == "cpu":
        yield torch.get_num_threads()
    else:
        with torch.cuda.device(device):
            yield torch.cuda.current_stream().cuda_stream

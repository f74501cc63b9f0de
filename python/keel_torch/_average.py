"""Reads the weight average out of an optimizer's state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ._state import AVERAGE
from ._tensors import local


def averages_in(optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
    """A parameter that has none yet is its own."""
    return {p: state[AVERAGE] for p, state in optimizer.state.items() if AVERAGE in state}


@contextmanager
def lent(averages: dict[Tensor, Tensor], model: nn.Module | None) -> Iterator[None]:
    """Masters are not touched, so giving back the weights' bytes restores everything."""
    if model is None and any(isinstance(parameter, DTensor) for parameter in averages):
        raise ValueError(
            "keel: averaged() needs the model when it is sharded, to drop the weights that FSDP "
            "has gathered"
        )
    with torch.no_grad():
        kept = {parameter: local(parameter).to("cpu", copy=True) for parameter in averages}
    try:
        _assign(averages, model)
        yield
    finally:
        _assign(kept, model)


def exported(averages: dict[Tensor, Tensor], model: nn.Module) -> dict[str, Any]:
    saved = model.state_dict(keep_vars=True)
    tensors = {key: value for key, value in saved.items() if isinstance(value, Tensor)}
    if averages and averages.keys().isdisjoint(tensors.values()):
        raise ValueError(f"keel: that {type(model).__name__} has no parameter of this optimizer's")
    # Tied weights stay tied.
    copies = {t: averages.get(t, t).detach().clone() for t in {*tensors.values()}}
    saved.update({key: copies[tensor] for key, tensor in tensors.items()})
    return saved


def _assign(values: dict[Tensor, Tensor], model: nn.Module | None) -> None:
    with torch.inference_mode(False), torch.no_grad():
        if model is not None:
            _reshard(model)
        for parameter, value in values.items():
            source = local(value)
            if source.dtype != parameter.dtype:  # A master may lie beyond its weight's range.
                limit = torch.finfo(parameter.dtype).max
                source = source.clamp(-limit, limit)
            local(parameter).copy_(source)
    torch.clear_autocast_cache()


def _reshard(model: nn.Module) -> None:
    """FSDP keeps its root gathered after a forward pass."""
    from torch.distributed.fsdp import FSDPModule  # It is slow to import.

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()

"""PyTorch's tensors as the native module takes them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from . import _core

DTYPES = {
    torch.float32: _core.DType.f32,
    torch.float16: _core.DType.f16,
    torch.bfloat16: _core.DType.bf16,
}
_Maybe = TypeVar("_Maybe", Tensor, Tensor | None)
_LAYOUT: list[Callable[[Tensor], Any]] = [
    *map(attrgetter, ("dtype", "nbytes", "is_cuda")),
    Tensor.stride,
]


def local(tensor: _Maybe) -> _Maybe:
    """The part that this rank holds, after any collective that is still making it."""
    if tensor is None or type(tensor) is Tensor:
        return tensor
    held: Any = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return held.wait() if hasattr(held, "wait") else held  # type: ignore[no-any-return]


def layouts(tensors: Sequence[Tensor]) -> list[list[Any]] | None:
    """What must stay as it is for a step to use the tensors' addresses; None if one is sparse.

    Every step reads it, so it is by column, which is quickest.
    """
    try:
        return [[*map(read, tensors)] for read in _LAYOUT]
    except RuntimeError:
        return None


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements in the same order."""
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.numel() == 0 or all(size == 1 or x == y for size, x, y in strides)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def parameters_in(groups: Sequence[dict[str, Any]]) -> Iterator[Tensor]:
    return chain.from_iterable(group["params"] for group in groups)


def parameter_names(groups: Sequence[dict[str, Any]]) -> list[str]:
    """A distinct name for each entry of the groups' lists."""
    names: dict[str, None] = {}
    for g, group in enumerate(groups):
        given = group.get("param_names", ())
        for i in range(len(group["params"])):
            name = given[i] if len(given) == len(group["params"]) else ""
            place = f"group {g}, parameter {i}"
            names[f"{name} ({place})" if name in names else name or place] = None
    return list(names)


def common_device(named: Iterable[tuple[str, Tensor]]) -> torch.device:
    """Refuses tensors that one step cannot take."""
    first: tuple[str, torch.device] | None = None
    for name, tensor in named:
        if tensor.layout is not torch.strided:
            raise ValueError(f"keel: '{name}' is sparse ({tensor.layout}), which is not supported")
        if tensor.dtype not in DTYPES:
            raise ValueError(f"keel: '{name}' is {tensor.dtype}; keel takes fp32, bf16 and fp16")
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"keel: '{name}' is on {tensor.device}; keel runs on the CPU and CUDA")
        first = first or (name, tensor.device)
        if tensor.device != first[1]:
            raise ValueError(
                f"keel: '{name}' is on {tensor.device}, but '{first[0]}' is on {first[1]}; use one "
                "optimizer for each device"
            )
    return first[1] if first else torch.device("cpu")


def shard_offset(tensor: Tensor) -> int:
    """Where this rank's part starts, if the tensor is cut once and by rows; otherwise 0."""
    if not isinstance(tensor, DTensor) or tensor.numel() == 0:
        return 0
    cuts = [(axis, cut) for axis, cut in enumerate(tensor.placements) if not cut.is_replicate()]
    if [cut for _, cut in cuts] != [Shard(0)]:
        return 0
    mesh, axis, rows = tensor.device_mesh, cuts[0][0], tensor.shape[0]
    each = -(-rows // mesh.size(axis))
    return min(mesh.get_local_rank(axis) * each, rows) * (tensor.numel() // rows)


def counts_in_norm(tensor: Tensor, leader: int | None) -> bool:
    """Whether this rank counts its part. `leader` is the group's first rank, if there is one."""
    if leader is None:
        return True
    if not isinstance(tensor, DTensor):
        return torch.distributed.get_rank() == leader
    mesh = tensor.device_mesh
    replicas = [axis for axis, cut in enumerate(tensor.placements) if cut.is_replicate()]
    return leader in mesh.mesh and all(mesh.get_local_rank(axis) == 0 for axis in replicas)


def check_placed_alike(name: str, parameter: Tensor, grad: Tensor) -> None:
    ours, theirs = (getattr(tensor, "placements", None) for tensor in (parameter, grad))
    if ours != theirs:
        raise ValueError(
            f"keel: the gradient of '{name}' is placed as {theirs}, but the parameter as {ours}; "
            "redistribute the gradient before the step"
        )


def refuse_fsdp1(name: str, parameter: Tensor) -> None:
    """Its shards look like replicas."""
    if hasattr(parameter, "_is_flat_param") or getattr(parameter, "_fsdp_flattened", False):
        raise ValueError(
            f"keel: '{name}' is a shard of FSDP1, which is not supported; use fully_shard"
        )

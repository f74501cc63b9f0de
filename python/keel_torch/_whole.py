"""Where the parts of a tensor lie, for the rules that need all of it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from . import _core
from ._ranks import Group
from ._tensors import local


class Whole(NamedTuple):
    """A parameter, and its number in the step."""

    number: int
    name: str
    parameter: Tensor


class Exchange(NamedTuple):
    """The ranks of the tensor pass's collectives."""

    group: Group
    numbers: Sequence[int] = ()
    """Of the matrices, on which all ranks must agree."""
    sharded: bool = False
    pieces: Sequence[_core.Piece] = ()

    def peers(self) -> _core.Peers:
        return _core.Peers(self.group.rank, self.group.world, self.sharded, self.pieces)


def for_norms(tensors: Sequence[Whole], step: Group) -> Exchange:
    """All the step's ranks add up their sums, in which replicas count once."""
    return Exchange(step, sharded=any([_cuts(tensor, step) for tensor in tensors]))


def for_matrices(matrices: Sequence[Whole], step: Group) -> Exchange:
    """The ranks that hold one copy between them share the work, or else the replicas do."""
    groups = [_cut_over(matrix, step) for matrix in matrices]
    cut = [(m.name, group) for m, group in zip(matrices, groups, strict=True) if group is not None]
    numbers = [matrix.number for matrix in matrices]
    if not cut:
        return Exchange(step, numbers)
    first, shared = cut[0]
    for name, other in cut:
        if other.ranks != shared.ranks:
            raise ValueError(
                f"keel: Muon's matrices must be sharded over the same ranks, but '{first}' is over "
                f"{shared.ranks} and '{name}' over {other.ranks}"
            )
    pieces = []
    for (number, name, parameter), group in zip(matrices, groups, strict=True):
        rows, size = len(parameter), parameter.numel()
        each = -(-rows // shared.world) * (size // rows)
        for rank in range(shared.world):
            start, end = (0, size) if group is None else (rank * each, (rank + 1) * each)
            count = max(min(end, size) - start, 0)
            if rank == shared.rank and count != local(parameter).numel():
                raise ValueError(f"keel: Muon needs '{name}' to be sharded as torch.chunk cuts it")
            if count > 0:
                pieces.append(_core.Piece(rank, number, start, count))
    return Exchange(shared, numbers, True, pieces)


def check_order(name: str, parameter: Tensor, transposed: bool, stacked: bool) -> None:
    """The order of a matrix's inputs does not matter, so channels_last serves as it lies."""
    held, outputs = local(parameter), -1 if transposed else 0
    if held.is_contiguous():
        return
    in_place = held.stride(outputs) == (1 if transposed else held.numel() // len(held))
    if stacked or isinstance(parameter, DTensor) or not (in_place or held.shape[outputs] == 1):
        raise ValueError(
            f"keel: Muon cannot read '{name}', of shape {list(held.shape)} and strides "
            f"{held.stride()}, as a matrix; make it contiguous"
        )


def _cuts(tensor: Whole, step: Group) -> list[int]:
    """The axes of its mesh along which ranks hold different parts."""
    if not isinstance(parameter := tensor.parameter, DTensor):
        return []
    mesh, placements = parameter.device_mesh, enumerate(parameter.placements)
    axes = [axis for axis, cut in placements if not cut.is_replicate() and mesh.size(axis) > 1]
    for ranks in (Group(mesh.get_group(axis)).ranks for axis in axes):
        if not {*ranks} <= {*step.ranks}:
            raise ValueError(
                f"keel: this rule needs all of '{tensor.name}', which is sharded over ranks "
                f"{ranks}; give a process_group that holds them"
            )
    return axes


def _cut_over(matrix: Whole, step: Group) -> Group | None:
    parameter, axes = matrix.parameter, _cuts(matrix, step)
    if not axes or not isinstance(parameter, DTensor):
        return None
    cut = parameter.placements[axes[0]]
    if len(axes) > 1 or type(cut) is not Shard or cut.dim != 0:
        raise ValueError(
            f"keel: Muon gathers a matrix that is sharded once, by rows, but '{matrix.name}' is "
            f"placed as {parameter.placements}; put it in a group with use_muon=False"
        )
    return Group(parameter.device_mesh.get_group(axes[0]))

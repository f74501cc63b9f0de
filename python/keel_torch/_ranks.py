"""The user's `torch.distributed` group."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from ._settings import Ranks


class Group:
    """One rank alone, unless `torch.distributed` has others."""

    def __init__(self, given: Ranks) -> None:
        alone = given is False or not dist.is_initialized() or dist.get_world_size(given) == 1
        self._group = None if alone else given or dist.group.WORLD
        self.rank = 0 if alone else dist.get_rank(self._group)
        self.world = 1 if alone else dist.get_world_size(self._group)
        self.leader = None if self._group is None else dist.get_global_rank(self._group, 0)
        self._carries = "" if alone else dist.get_backend_config(self._group)

    @property
    def ranks(self) -> list[int]:
        """Their numbers in the default group. None are listed for one rank alone."""
        return [] if self._group is None else dist.get_process_group_ranks(self._group)

    def all_gather(self, gathered: Tensor, own: Tensor) -> None:
        with self._carried(gathered) as to:
            dist.all_gather(list(to.chunk(self.world)), own.to(to.device), self._group)

    def all_reduce(self, values: Tensor) -> None:
        with self._carried(values) as to:
            dist.all_reduce(to, group=self._group)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        with self._carried(received) as to:
            dist.all_to_all_single(to, sent.to(to.device), group=self._group)

    def broadcast(self, values: Tensor, root: int) -> None:
        with self._carried(values) as to:
            dist.broadcast(to, group=self._group, group_src=root)

    def first_to_differ(self, text: str, device: torch.device) -> int | None:
        """The first rank whose text is not rank 0's."""
        digest = torch.tensor(list(hashlib.sha256(text.encode()).digest()), device=device)
        digests = digest.repeat(self.world)
        self.all_gather(digests, digest)
        rows = digests.view(self.world, -1).tolist()
        return next((rank for rank, row in enumerate(rows) if row != rows[0]), None)

    @contextmanager
    def _carried(self, result: Tensor) -> Iterator[Tensor]:
        """The tensor, or its stand-in on a device that the group serves."""
        if f"{result.device.type}:" in self._carries:
            yield result
            return
        # As under FSDP's offload, where the step is on the CPU and the group has only NCCL.
        bound = getattr(self._group, "bound_device_id", None)
        relay = result.to(bound or self._carries.partition(":")[0])
        yield relay
        result.copy_(relay)

"""The user's `torch.distributed` group."""

import hashlib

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

    def all_gather(self, gathered: Tensor, own: Tensor) -> None:
        if f"{own.device.type}:" in self._carries:
            dist.all_gather(list(gathered.chunk(self.world)), own, self._group)
            return
        # As under FSDP's offload, where the step is on the CPU and the group has only NCCL.
        bound = getattr(self._group, "bound_device_id", None)
        relay = torch.empty_like(gathered, device=bound or self._carries.partition(":")[0])
        self.all_gather(relay, own.to(relay.device))
        gathered.copy_(relay)

    def first_to_differ(self, text: str, device: torch.device) -> int | None:
        """The first rank whose text is not rank 0's."""
        digest = torch.tensor(list(hashlib.sha256(text.encode()).digest()), device=device)
        digests = digest.repeat(self.world)
        self.all_gather(digests, digest)
        rows = digests.view(self.world, -1).tolist()
        return next((rank for rank, row in enumerate(rows) if row != rows[0]), None)

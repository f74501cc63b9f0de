"""Updates of a fixed number of samples, whatever the number of ranks.

An epoch's order is cut into updates, and each update into micro-batches, of which number j runs on
rank j mod world. A rank that has fewer than the others makes up the rounds with a pass that counts
for nothing, because DDP and FSDP need every rank in the same collectives.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader


class Filler(dict[str, Any]):
    """A batch whose pass counts for nothing."""


@dataclass
class BatchPlan:
    """A batch sampler."""

    samples: int
    global_batch: int
    micro_batch: int
    rank: int
    world: int
    seed: int | None
    """None keeps the data set's order."""
    drop_last: bool
    epoch: int = 0
    skipped: int = 0
    """The passes of this epoch that a resumed run has already made."""

    def rounds(self, samples: int) -> int:
        """Each rank's passes in an update of so many samples."""
        return -(-samples // (self.micro_batch * self.world))

    def passes(self) -> Iterator[list[int]]:
        """This rank's samples in each pass. A filler has none."""
        order = torch.arange(self.samples, device="cpu")
        if self.seed is not None:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(self.samples, generator=generator, device="cpu")
        updates = order[: self._used()].split(self.global_batch)
        size = self.micro_batch
        passes = (
            update[(turn * self.world + self.rank) * size :][:size].tolist()
            for update in updates
            for turn in range(self.rounds(len(update)))
        )
        return islice(passes, self.skipped, None)

    def __iter__(self) -> Iterator[list[int]]:
        return (samples or [0] for samples in self.passes())

    def __len__(self) -> int:
        whole, rest = divmod(self._used(), self.global_batch)
        return whole * self.rounds(self.global_batch) + self.rounds(rest) - self.skipped

    def _used(self) -> int:
        return self.samples - (self.samples % self.global_batch if self.drop_last else 0)


class PlannedLoader(DataLoader[Any]):
    batch_sampler: BatchPlan

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.epoch = epoch

    def __iter__(self) -> Any:
        pairs = zip(self.batch_sampler.passes(), super().__iter__(), strict=True)
        return (batch if samples else Filler(batch) for samples, batch in pairs)

"""The part of the trainer that gives each update the same samples on any number of ranks."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainingArguments
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import seed_worker

from .batches import BatchPlan, Filler, PlannedLoader

_PLAN_FILE = "keel_batches.json"


class GlobalBatchTrainer(transformers.Trainer):
    """With no `global_batch` it changes nothing. Its backward pass must use `_weighted`."""

    global_batch: int | None
    _shares: deque[tuple[int, float]]
    """Of each pass left in this update: its tokens, and what its mean loss is multiplied by."""

    def _plan(self, global_batch: int) -> BatchPlan:
        args, data = self.args, self.train_dataset
        if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
            raise ValueError(
                "keel: global_batch needs a train_dataset with a length and indices, but that is "
                f"a {type(data).__name__}"
            )
        if len(data) < (global_batch if args.dataloader_drop_last else 1):
            raise ValueError(
                f"keel: train_dataset has {len(data)} samples, which make no update with "
                f"global_batch={global_batch} and dataloader_drop_last={args.dataloader_drop_last}"
            )
        seed = args.seed if args.data_seed is None else args.data_seed
        return BatchPlan(
            len(data),
            global_batch,
            self._train_batch_size,
            args.process_index,
            args.world_size,
            seed if args.train_sampling_strategy == "random" else None,
            args.dataloader_drop_last,
        )

    def get_train_dataloader(self) -> DataLoader[Any]:
        if self.global_batch is None:
            return super().get_train_dataloader()
        plan = self._plan(self.global_batch)
        # The second name marks it as keel's doing, in arguments that are saved and used again.
        rounds = plan.rounds(self.global_batch)
        self.args.gradient_accumulation_steps = self.args._keel_rounds = rounds
        return self._loader(super().get_train_dataloader(), plan)

    def get_resumed_dataloader(self, dataloader: DataLoader[Any], num_batches: int) -> Any:
        if not isinstance(dataloader, PlannedLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        return self._loader(dataloader, replace(dataloader.batch_sampler, skipped=num_batches))

    def _loader(self, usual: DataLoader[Any], plan: BatchPlan) -> PlannedLoader:
        return PlannedLoader(
            usual.dataset,
            batch_sampler=plan,
            collate_fn=usual.collate_fn,
            num_workers=usual.num_workers,
            pin_memory=usual.pin_memory,
            persistent_workers=usual.persistent_workers,
            prefetch_factor=usual.prefetch_factor,
            multiprocessing_context=usual.multiprocessing_context,
            worker_init_fn=partial(seed_worker, num_workers=usual.num_workers, rank=plan.rank),
        )

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.global_batch or super().get_total_train_batch_size(args)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        if self.global_batch is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = list(islice(epoch_iterator, num_batches))
        tokens = [self._tokens(batch) for batch in batches]
        total = int(self.accelerator.gather(torch.tensor([sum(tokens)], device=device)).sum())
        # DDP and FSDP take the mean over the ranks.
        self._shares = deque((n, n * self.args.world_size / max(total, 1)) for n in tokens)
        return batches, None

    def _tokens(self, batch: Any) -> int:
        """The terms of a batch's mean loss: its labels that count, or else its samples."""
        if isinstance(batch, Filler):
            return 0
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return int(find_batch_size(batch))
        if labels.dim() > 1 and self._loss_shifts_labels and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int(labels.ne(-100).sum())

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        if not self._shares:
            return super().training_step(model, inputs, num_items_in_batch)
        # Told of its own tokens alone, any model gives their mean, and nothing else scales that.
        across, self.args.average_tokens_across_devices = (
            self.args.average_tokens_across_devices,
            False,
        )
        self.current_gradient_accumulation_steps = 1
        tokens = torch.tensor(max(self._shares[0][0], 1), device=self.args.device)
        try:
            return self._weighted(super().training_step(model, inputs, tokens))
        finally:
            self.args.average_tokens_across_devices = across
            self._shares.popleft()

    def _weighted(self, loss: Tensor) -> Tensor:
        if not self._shares:
            return loss
        weight = self._shares[0][1]
        return (loss if weight > 0 else loss.nan_to_num()).float() * weight

    def _track_num_input_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(_counted(inputs))

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(_counted(inputs))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save and self.global_batch is not None:
            Path(output_dir, _PLAN_FILE).write_text(json.dumps(self._data_order()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not self.args.ignore_data_skip:
            path = Path(checkpoint, _PLAN_FILE)
            saved = json.loads(path.read_bytes()) if path.exists() else {"global_batch": None}
            for key, ours in self._data_order().items():
                if saved.get(key) != ours:
                    raise ValueError(
                        f"keel: '{checkpoint}' was saved with {key}={saved.get(key)}, but that is "
                        f"now {ours}, so its place in the data is lost; set ignore_data_skip to "
                        "start the epoch again"
                    )
        super()._load_optimizer_and_scheduler(checkpoint)

    def _data_order(self) -> dict[str, Any]:
        if self.global_batch is None:
            return {"global_batch": None}
        plan = self._plan(self.global_batch)
        return {key: getattr(plan, key) for key in ("global_batch", "samples", "seed", "drop_last")}


def _counted(batch: Any) -> Any:
    if not isinstance(batch, Filler):
        return batch
    return {
        key: value[:0] for key, value in batch.items() if isinstance(value, Tensor) and value.ndim
    }

"""Joins keel's optimizer to the loop of `transformers.Trainer`."""

from collections import deque
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from .._settings import Options, Settings
from ..optimizer import Optimizer
from ..report import Report
from ..scaler import scale_counters
from ..watching import watch as watch_model
from . import arguments
from .global_batch import GlobalBatchTrainer


class Trainer(GlobalBatchTrainer):
    """`transformers.Trainer` with keel's step. It takes these keywords besides:

    - `global_batch`: the samples in each update, on all ranks together.
    - `optimizer_options`: keywords of `keel_torch.Optimizer`, such as `{"rollback": True}`.
    - `watch`: True to watch every step, or False for none. By default it watches after a failure.

    Logs gain "loss_scale", "skipped_steps" and "cause", and with a cause, the "report".
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *others: Any,
        global_batch: int | None = None,
        optimizer_options: Options | None = None,
        watch: bool | Literal["after_failure"] = "after_failure",
        **keywords: Any,
    ) -> None:
        args = args or TrainingArguments(output_dir="tmp_trainer")
        arguments.check_arguments(args, global_batch)
        Settings.of(optimizer_options or {}).native()
        if watch not in (True, False, "after_failure"):
            raise ValueError(f"keel: watch must be a bool or 'after_failure', but is {watch!r}")
        self.global_batch = global_batch
        self._options, self._watches = dict(optimizer_options or {}), watch
        self._hooks = ExitStack()
        self._last: Report | None = None
        self._unlogged: Report | None = None
        self._applied_since_log = False
        self._shares = deque()
        # A copy, because the passes in an update are set for this number of ranks.
        super().__init__(model, args if global_batch is None else copy(args), *others, **keywords)

    def report(self) -> Report:
        """Of the last step."""
        if self.optimizer is None:
            raise RuntimeError("keel: there is no report before training has begun")
        return self._keel_optimizer().report()

    # The optimizer.

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled:
            raise ValueError("keel: Accelerate is set up for deepspeed, which cannot be used")
        self.accelerator.scaler = None
        self.accelerator.backward = self._backward
        if self.args.fp16:
            self.accelerator.native_amp = True  # Accelerate would ignore fp16 on the CPU.

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: TrainingArguments, model: Any = None) -> tuple[Any, Any]:
        return arguments.optimizer_for(args)

    def _prepare_for_training(self, *given: Any, **keywords: Any) -> Any:
        self._shares.clear()
        self._last = self._unlogged = None
        prepared = super()._prepare_for_training(*given, **keywords)
        self._configure()
        return prepared

    def _configure(self) -> None:
        """May be repeated."""
        optimizer = self._keel_optimizer()
        arguments.apply_arguments(optimizer, self.args, self._options)
        optimizer._stepper.evidence.clear()
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        names = {parameter: name for name, parameter in model.named_parameters()}
        for group in optimizer.param_groups:
            group.setdefault("param_names", [names.get(p, "") for p in group["params"]])
        self._hooks.close()
        if self._watches:
            self._hooks.enter_context(
                watch_model(model, optimizer, after_failure=self._watches == "after_failure")
            )
        self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))

    def _keel_optimizer(self) -> Optimizer:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        if not isinstance(optimizer, Optimizer):
            raise ValueError(
                f"keel: the optimizer must be one of keel's, but is "
                f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            )
        return optimizer

    def _backward(self, loss: Tensor, **keywords: Any) -> None:
        self._keel_optimizer().backward(self._weighted(loss), **keywords)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The step clips."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """The step measures the norm, and `log` adds it."""

    def _after_step(self, *_: Any) -> None:
        self._last = self.report()
        self._applied_since_log |= self._last.applied
        if self._last.cause is not None:
            self._unlogged = self._last
        # The loop reads this, and holds the schedule back.
        self.optimizer._is_overflow = not self._last.applied

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs and self._last is not None:
            logs["grad_norm"], logs["loss_scale"] = self._last.grad_norm, self._last.loss_scale
            logs["skipped_steps"], logs["cause"] = self._last.skips, "none"
            if not self._applied_since_log and self._last.loss is not None:
                logs["loss"] = self._last.loss  # The loop's filter would show a NaN as 0.
            self._applied_since_log = False
            if self._unlogged is not None:
                logs["cause"], logs["report"] = self._unlogged.cause, str(self._unlogged)
                self._unlogged = None
        super().log(logs, start_time)

    # Checkpoints.

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._configure()
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """A checkpoint from `transformers.Trainer` has its scale in a file of its own."""
        if checkpoint is not None and (path := Path(checkpoint, "scaler.pt")).exists():
            saved = torch.load(path, weights_only=True)
            counters = scale_counters(saved["scale"], saved["_growth_tracker"])
            self._keel_optimizer()._stepper.load(counters)

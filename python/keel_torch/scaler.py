"""A loss scale for any optimizer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ._core import DynamicScale
from ._evidence import Evidence
from ._settings import Guard, Ranks, Settings
from ._stepper import Stepper, progress_text, read_progress
from ._unscaler import Unscaler
from .optimizer import Optimizer
from .report import Report


def scale_counters(scale: float, clean_steps: int) -> dict[str, str]:
    """What PyTorch's scaler keeps, under keel's names."""
    return {
        "scale.kind": "DynamicScale",
        "scale.scale": repr(float(scale)),
        "scale.clean_steps": str(int(clean_steps)),
    }


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` with keel's verdict, and a report.

    A failed forward pass does not lower the scale, nor does the scale fall below `floor`. The run
    ends with a `TrainingError` after `skip_budget` skips in a row. `guards` and `process_group` are
    as for `keel_torch.Optimizer`. It works wherever the gradients are, so `device` is not used.
    """

    _counters: dict[str, str]
    _leader: Unscaler | None
    """Each optimizer has a scale of its own. All take this one's after an update."""
    _verdicts: dict[Unscaler, tuple[Report, dict[str, str]] | None]
    """Of the optimizers that have been unscaled since, once they have been waited for."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        floor: float | None = None,
        guards: bool | Guard | Sequence[Guard] = False,
        skip_budget: int = 100,
        process_group: Ranks = None,
    ) -> None:
        # PyTorch's class is the base only so that `isinstance` holds. None of its state is used.
        self._device, self._enabled = device, enabled
        self._settings = Settings(
            guards=guards, skip_budget=skip_budget, process_group=process_group
        )
        self._evidence = Evidence()
        floor = min(1.0, init_scale) if floor is None else floor
        policy = DynamicScale(
            init_scale, growth_interval, floor=floor, growth=growth_factor, backoff=backoff_factor
        )
        self._restart(policy, {})

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or each of several, by the scale, and keeps it as the loss."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            with torch.no_grad():
                self._evidence.add_loss(outputs)
            return outputs * self._get_scale_async()
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"keel: scale takes a tensor or several, but got {outputs!r:.40}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides the gradients by the scale, and reaches this optimizer's verdict."""
        if not self._enabled:
            return
        if isinstance(optimizer, Optimizer) and optimizer._stepper.settings.loss_scale is not None:
            raise ValueError("keel: that optimizer has its own loss_scale, so it needs no scaler")
        if self._evidence.loss is None:
            raise RuntimeError("keel: no loss was scaled since the last update(); call scale(loss)")
        unscaler = self._unscalers.get(optimizer)
        if unscaler in self._verdicts:
            raise RuntimeError("keel: unscale_() or step() has already been called since update()")
        if unscaler is None:
            unscaler = self._unscalers[optimizer] = Unscaler(self._settings, self._evidence)
            unscaler.stepper.load(self._counters, quiet=True)
        elif unscaler is not self._leader:
            unscaler.stepper.load_scale(self._counters)
        self._reporter = unscaler.stepper
        with torch.no_grad():
            unscaler.run(optimizer)
        self._verdicts[unscaler] = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales if that is still to do, waits for the verdict, and steps unless it is a skip."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if kwargs.get("closure") is not None or any(map(callable, args)):
            raise RuntimeError("keel: a scaler takes no closure, whose gradients it would not see")
        if self._unscalers.get(optimizer) not in self._verdicts:
            self.unscale_(optimizer)
        unscaler = self._unscalers[optimizer]
        if self._verdicts[unscaler] is not None:
            raise RuntimeError("keel: step() has already been called since the last update()")
        report, _ = self._verdict(unscaler)
        return optimizer.step(*args, **kwargs) if report.applied else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Takes the lowest scale that any optimizer's gradients asked for, or `new_scale`."""
        if not self._enabled:
            return
        if new_scale is None and not self._verdicts:
            raise RuntimeError("keel: update() needs an unscale_() or a step() before it")
        if new_scale is not None:
            self._changed_policy(initial=float(new_scale))

        def caution(unscaler: Unscaler) -> tuple[float, bool]:
            report, _ = self._verdict(unscaler)
            return report.next_loss_scale, report.applied

        clean_steps = int(self._counters["scale.clean_steps"])
        if self._verdicts:
            self._leader = min(self._verdicts, key=caution)
            report, self._counters = self._verdict(self._leader)
            self._next_scale, self._reporter = report.next_loss_scale, self._leader.stepper
        if new_scale is not None:
            self._leader, self._next_scale = None, float(new_scale)
            self._counters = self._counters | scale_counters(self._next_scale, clean_steps)
        self._verdicts = {}
        self._evidence.clear()

    def report(self, optimizer: torch.optim.Optimizer | None = None) -> Report:
        """Of the last optimizer to be unscaled; after `update`, of one that skipped, if any did.

        Raises `TrainingError` if the run has ended.
        """
        if optimizer is None:
            return self._reporter.report()
        if optimizer not in self._unscalers:
            raise ValueError("keel: this scaler has not unscaled that optimizer's gradients")
        return self._unscalers[optimizer].stepper.report()

    def clear_error(self) -> None:
        """Lets the run go on after a `TrainingError`, with a fresh skip budget."""
        self._restart(self._policy, self._reporter.counters())
        self._evidence.clear()

    def get_scale(self) -> float:
        return self._next_scale if self._enabled else 1.0

    def _get_scale_async(self) -> Tensor:
        return torch.tensor(self._next_scale, dtype=torch.float32, device="cpu")

    def get_growth_factor(self) -> float:
        return self._policy.growth

    def set_growth_factor(self, new_factor: float) -> None:
        self._restart(self._changed_policy(growth=new_factor), self._counters)

    def get_backoff_factor(self) -> float:
        return self._policy.backoff

    def set_backoff_factor(self, new_factor: float) -> None:
        self._restart(self._changed_policy(backoff=new_factor), self._counters)

    def get_growth_interval(self) -> int:
        return self._policy.window

    def set_growth_interval(self, new_interval: int) -> None:
        self._restart(self._changed_policy(window=new_interval), self._counters)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's entries, and keel's counters."""
        if not self._enabled:
            return {}
        return {
            "scale": self._next_scale,
            "growth_factor": self._policy.growth,
            "backoff_factor": self._policy.backoff,
            "growth_interval": self._policy.window,
            "_growth_tracker": int(self._counters["scale.clean_steps"]),
            "keel_progress": progress_text(self._counters),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes keel's or PyTorch's. A scale below the floor is raised to it."""
        if not self._enabled:
            return
        for key in self.state_dict().keys() - state_dict.keys() - {"keel_progress"}:
            raise ValueError(f"keel: the saved scaler has no {key!r}; a disabled one saves nothing")
        policy = self._changed_policy(
            window=state_dict["growth_interval"],
            growth=state_dict["growth_factor"],
            backoff=state_dict["backoff_factor"],
        )
        counters = read_progress(state_dict.get("keel_progress", progress_text({})))
        counters |= scale_counters(state_dict["scale"], state_dict["_growth_tracker"])
        self._restart(policy, counters, quiet=False)

    def __getstate__(self) -> dict[str, Any]:
        settings = self._settings.without_group()
        return {"keel": (self._device, self._enabled, settings, self._policy, self._counters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._device, self._enabled, self._settings, policy, counters = state["keel"]
        self._evidence = Evidence()
        self._restart(policy, counters)

    def _changed_policy(self, **changes: Any) -> DynamicScale:
        kept = ("initial", "window", "floor", "growth", "backoff")
        return DynamicScale(**{name: getattr(self._policy, name) for name in kept} | changes)

    def _restart(self, policy: DynamicScale, counters: dict[str, str], quiet: bool = True) -> None:
        settings = replace(self._settings, loss_scale=policy)
        stepper = Stepper(settings, self._evidence)
        stepper.load(counters, quiet)
        self._settings, self._policy, self._reporter = settings, policy, stepper
        self._counters, self._next_scale = stepper.counters(), float(stepper.scale)
        self._unscalers: WeakKeyDictionary[torch.optim.Optimizer, Unscaler] = WeakKeyDictionary()
        self._leader, self._verdicts = None, {}

    def _verdict(self, unscaler: Unscaler) -> tuple[Report, dict[str, str]]:
        """Waits, once for each update."""
        stepper = unscaler.stepper
        verdict = self._verdicts[unscaler] or (stepper.report(), stepper.counters())
        self._verdicts[unscaler] = verdict
        return verdict

"""What keel's optimizers share."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from . import _average, _core, _loading, _state
from ._binding import Binding, ParamGroup, Rule
from ._evidence import Evidence
from ._settings import Options, Settings
from ._stepper import Stepper, progress_text, read_progress
from ._tensors import parameters_in
from .report import Report, TrainingError

_Loss = TypeVar("_Loss")
_PROGRESS = "keel_progress"


class Optimizer(torch.optim.Optimizer):
    """A step that unscales, checks, clips and updates, for all parameters or for none.

    Besides PyTorch's arguments, each optimizer takes:

    - `max_grad_norm`: clips the norm of all gradients together.
    - `zclip`: True or a `ZClip`, to clip a norm that stands out from its own history.
    - `average`: True, a decay or a `WeightAverage`, to keep an exponential average of the weights.
    - `loss_scale`: "dynamic", "headroom", a number, a `DynamicScale` or a `HeadroomScale`.
    - `guards`: True for a `SpikeGuard` and a `DivergenceGuard`, or the ones wanted.
    - `rollback`: True or a `Rollback`. It turns the `DivergenceGuard` on.
    - `state`: "fp32", "int8" or "stochastic_int8", or for bf16 weights "remainder" or "stochastic".
    - `seed`: of the states that round at random.
    - `skip_budget`: the run ends with a `TrainingError` at so many skips in a row.
    - `process_group`: the ranks that share the verdict. None for all, and False for this one alone.
    """

    _slot_names: ClassVar[tuple[str, ...]]
    _saved_keys: ClassVar[tuple[str, ...]]
    """The settings that show a saved group to be this rule's."""

    _binding: Binding | None
    _lends_average = False
    _first_grads: list[tuple[Tensor, int]]
    """Before the first step, each gradient and its version as the backward pass left it."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Options) -> None:
        self._begin(Settings.of(options))
        self._check_group(defaults)
        super().__init__(params, defaults)
        # torch.distributed.checkpoint keeps only keys that the live groups have.
        self.param_groups[0][_PROGRESS] = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale. Its backward pass keeps the loss for the verdict."""
        scaled, value = self._scaled(loss).clone(), loss.detach()
        if scaled.requires_grad:
            scaled.register_hook(lambda _: self._keep(value))
        else:
            self._keep(value)
        return scaled

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self, loss: Tensor, **arguments: Any) -> None:
        """`scale(loss).backward(**arguments)`. It may be called several times a step."""
        self._keep(loss)
        self._scaled(loss).backward(**arguments)
        if self._binding is None and self._stepper.settings.loss_scale is not None:
            self._first_grads = [
                (p.grad, p.grad._version)
                for p in parameters_in(self.param_groups)
                if p.grad is not None
            ]

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Takes a step, or skips it whole. On CUDA it does not wait.

        Raises `TrainingError` once the run has ended, which on CUDA may show some steps later.
        """
        self._require_own_weights("step")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        evidence = self._stepper.evidence
        with torch.inference_mode(False), torch.no_grad():
            if evidence.loss is None and self._stepper.settings.loss_scale is not None:
                # That is how torch.distributed.checkpoint has an optimizer make its state.
                if all(group["lr"] == 0 for group in self.param_groups):
                    self._bind()
                    return loss
                self._refuse_unscaled_gradients()
            if evidence.loss is None and isinstance(loss, Tensor):
                evidence.add_loss(loss)
            self._warn_of_own_clipping()
            try:
                if self._binding is None or not self._binding.step(self):
                    self._bind().step(self)
            except TrainingError:
                evidence.clear()
                raise
            evidence.clear()
        return loss

    def report(self) -> Report:
        """Waits for the last step. Raises `TrainingError` if the run has ended."""
        return self._stepper.report()

    def clear_error(self) -> None:
        """Lets the run go on after a `TrainingError`, with a fresh skip budget."""
        self._stepper.clear_error()

    def get_scale(self) -> float:
        """The scale of the next loss. Waits."""
        return float(self._stepper.scale)

    @contextmanager
    def averaged(self, model: nn.Module | None = None) -> Iterator[None]:
        """Inside it the parameters hold their average, and their own values wait on the host.

        Training then goes on with the same bits. A model under FSDP must be given.
        """
        averages = self._averages("averaged")
        self._require_own_weights("averaged")
        self._lends_average = True
        try:
            with _average.lent(averages, model):
                yield
        finally:
            self._lends_average = False

    def average_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()`, with the fp32 averages in place of their parameters."""
        return _average.exported(self._averages("average_state_dict"), model)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also forgets the losses that made those gradients."""
        super().zero_grad(set_to_none)
        self._first_grads = []
        self._stepper.evidence.gradients_cleared()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's, with masters, and with the scale and the counters in the first group.

        An 8-bit slot is given as a new bf16 tensor, which holds its values exactly.
        """
        self._require_own_weights("state_dict")

        def plain(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            owners = {id(state): p for p, state in self.state.items() if isinstance(p, Tensor)}
            for key, state in saved["state"].items():
                if id(state) in owners:
                    saved["state"][key] = _state.with_values(owners[id(state)], state)
            states = {k: s for k, s in saved["state"].items() if isinstance(s.get("step"), Tensor)}
            steps = [state["step"].to(self._stepper.device).double() for state in states.values()]
            for key, step in zip(states, torch.stack(steps).cpu() if steps else (), strict=True):
                saved["state"][key] = {**states[key], "step": step.clone()}

        self.param_groups[0][_PROGRESS] = progress_text(self._stepper.counters())
        with torch.no_grad(), self.register_state_dict_post_hook(plain, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes keel's or PyTorch's, and changes nothing if it refuses. keel's keywords stay."""
        self._require_own_weights("load_state_dict")
        arrays: list[Any] = []
        states: dict[Tensor, dict[str, Any]] = {}

        # PyTorch would cast the state to its parameters' types, so it is shown none.
        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            _loading.check_keys(saved)
            saved = self._translated(saved)
            groups = _loading.groups_of(self, saved, self._saved_keys)
            for group in groups:
                self._check_group(group)
            kind = self._stepper.settings.state
            _loading.read_state(self, saved, groups, self._rule_for, kind, states, arrays)
            if (progress := groups[0].get(_PROGRESS)) is not None:
                self._stepper.load(read_progress(progress))
            return {"state": {}, "param_groups": groups}

        def give(_: torch.optim.Optimizer) -> None:
            self._binding = None
            self._stepper.evidence.clear()
            _state.lay_out(arrays)
            self.state = defaultdict(dict, states)

        with (
            torch.inference_mode(False),
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(give, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        settings = self._stepper.settings.without_group()
        return {**super().__getstate__(), "keel": (settings, self._stepper.counters())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "keel"})
        if "keel" in state:
            self._begin(state["keel"][0])
            self._stepper.load(state["keel"][1], quiet=True)

    def _begin(self, settings: Settings, evidence: Evidence | None = None) -> None:
        self._stepper = Stepper(settings, evidence or Evidence())
        self._binding = None
        self._first_grads = []

    def _change_settings(self, settings: Settings) -> None:
        counters = self._stepper.counters()
        self._begin(settings, self._stepper.evidence)
        self._stepper.load(counters, quiet=True)

    def _bind(self) -> Binding:
        self._binding = None
        self._binding = Binding(self, self._stepper, self._rule_for)
        return self._binding

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state dict of this rule's namesake, in keel's terms."""
        return saved

    def _averages(self, call: str) -> dict[Tensor, Tensor]:
        if not self._stepper.settings.averages:
            raise ValueError(f"keel: {call}() needs an optimizer that was given average=DECAY")
        return _average.averages_in(self)

    def _require_own_weights(self, call: str) -> None:
        if self._lends_average:
            raise RuntimeError(
                f"keel: {call}() was called inside averaged(), where the weights are not the "
                "run's own"
            )

    def _scaled(self, loss: Tensor) -> Tensor:
        if self._stepper.settings.loss_scale is None:
            return loss
        return loss * self._stepper.scale.to(loss.device, non_blocking=loss.is_cuda)

    def _keep(self, loss: Tensor) -> None:
        evidence = self._stepper.evidence
        # The model's own zero_grad has discarded the earlier ones. FSDP may only be holding back.
        if all(
            p.grad is None and not isinstance(p, DTensor) for p in parameters_in(self.param_groups)
        ):
            evidence.loss = None
        with torch.no_grad():
            evidence.add_loss(loss)

    def _refuse_unscaled_gradients(self) -> None:
        if any(parameter.grad is not None for parameter in parameters_in(self.param_groups)):
            raise RuntimeError(
                f"keel: loss_scale is {self._stepper.settings.loss_scale!r}, but no loss has been "
                "scaled for this step; call optimizer.backward(loss) in place of loss.backward(). "
                "If a library makes that call, use keel_torch.GradScaler or keel_torch.hf.Trainer"
            )

    def _warn_of_own_clipping(self) -> None:
        """A loop is looked at once, as it will do the same in every step."""
        grads, self._first_grads = self._first_grads, []
        if len(grads) > 1 and all(grad._version != version for grad, version in grads):
            warnings.warn(
                "keel: the gradients were changed after backward, while they carry the loss scale. "
                "Averaging them is fine, but clip_grad_norm_ stops learning: give max_grad_norm",
                stacklevel=5,
            )

    @classmethod
    def _check_group(cls, group: ParamGroup) -> None:
        for name in Options.__annotations__.keys() & group.keys():
            raise ValueError(f"keel: {name} is the whole optimizer's, so a group cannot have it")
        if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
            raise ValueError(f"keel: lr must be one number, but has {group['lr'].numel()}")
        _core.Rule(float(group["lr"]), *cls._rule_of(group)).validate()

    @classmethod
    def _rule_for(cls, group: ParamGroup, parameter: Tensor | None) -> Rule:
        return Rule(_core.Rule, cls._rule_of, cls._slot_names)

    @classmethod
    def _rule_of(cls, group: ParamGroup) -> tuple[Any, ...]:
        """The arguments of `_core.Rule`, after the rate."""
        raise NotImplementedError

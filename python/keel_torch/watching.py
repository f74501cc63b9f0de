"""Finds the first module of a failed step whose output, or its gradient, was not finite."""

import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ._evidence import Evidence
from ._tensors import local
from ._trees import tensors_in
from .optimizer import Optimizer
from .scaler import GradScaler

_STEPS_AFTER_FAILURE = 100


def may_mask(module: nn.Module) -> bool:
    """Whether -inf may be meant. PyTorch's own layers with weights give it only by overflowing."""
    own = type(module).forward.__module__.startswith("torch.nn.modules.")
    return not (own and hasattr(module, "weight"))


class _Hook:
    """A copy of a model is not watched, and holds no optimizer."""

    def __init__(self, call: Any = None) -> None:
        self._call = call

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any) -> None:
        if self._call is not None:
            self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Watch:
    """What `watch` returns. It ends with `remove`, or with a `with` block."""

    def __init__(
        self, model: nn.Module, evidence: Evidence, after_failure: bool, ignore: list[str]
    ) -> None:
        names = {module: name for name, module in model.named_modules()}
        for pattern in ignore:
            if not any(fnmatchcase(name, pattern) for name in names.values()):
                raise ValueError(f"keel: ignore has '{pattern}', which matches no module's name")
        self._model, self._evidence = model, evidence
        self._modules: list[tuple[nn.Module, int | None]] = []
        for module, name in names.items():
            # Scripts take no hooks. A dropout's fault shows in its parent.
            if not isinstance(module, torch.jit.ScriptModule | nn.Dropout):
                ignored = any(fnmatchcase(name, pattern) for pattern in ignore)
                self._modules.append((module, None if ignored else len(evidence.modules)))
                evidence.modules.append(name or type(module).__name__)
        self._handles: list[RemovableHandle] = []
        self._training = False
        self._last: tuple[weakref.ref[Tensor], int] | None = None
        self._steps_left = 0
        if after_failure:
            evidence.after_step.append(self._after_step)
        else:
            self._attach()

    def remove(self) -> None:
        self._detach()
        if self._after_step in self._evidence.after_step:
            self._evidence.after_step.remove(self._after_step)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _attach(self) -> None:
        for module, number in self._modules:
            hook = _Hook(partial(self._see_output, number, may_mask(module)))
            self._handles.append(module.register_forward_hook(hook))
        self._handles += [
            self._model.register_forward_pre_hook(_Hook(partial(self._set_training, True))),
            self._model.register_forward_hook(
                _Hook(partial(self._set_training, False)), always_call=True
            ),
        ]

    def _detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _after_step(self, skipped: bool) -> None:
        self._steps_left = _STEPS_AFTER_FAILURE if skipped else self._steps_left - 1
        if self._steps_left <= 0:
            self._detach()
        elif not self._handles:
            self._attach()

    def _set_training(self, starts: bool, *_: Any) -> None:
        # Reentrant checkpointing runs part of a training pass with gradients off.
        self._training = starts and torch.is_grad_enabled()
        if self._training:
            self._evidence.forward_begins()

    def _see_output(self, number: int | None, masks: bool, _: Any, __: Any, output: Any) -> None:
        if not (self._training or torch.is_grad_enabled()):
            return
        for tensor in tensors_in(output):
            # A parent often hands on what its last child gave.
            version = 0 if tensor.is_inference() else tensor._version
            if self._last and self._last[0]() is tensor and self._last[1] == version:
                continue
            self._last = weakref.ref(tensor), version
            if number is not None:
                self._sample(number, False, masks, tensor)
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(self._sample, number, True, False))

    def _sample(self, number: int, backward: bool, masks: bool, tensor: Tensor | None) -> None:
        if tensor is None or tensor.layout is not torch.strided or tensor.numel() == 0:
            return
        values = local(tensor.detach())
        add = self._evidence.add_sample
        if values.dtype != torch.float16 and not masks:
            add(values.sum(), number, backward, False)  # The quickest, where it cannot overflow.
        elif masks and values.numel() > 0:
            add(values.amax(), number, backward, True)
        elif values.numel() > 0:
            for extreme in torch.aminmax(values):
                add(extreme, number, backward, False)


def watch(
    model: nn.Module,
    optimizer: Optimizer | GradScaler,
    *,
    after_failure: bool = False,
    ignore: str | Iterable[str] = (),
) -> Watch:
    """Has the reports of failed steps name the first module whose output was not finite.

    If there was none, they name the first whose output's gradient was not. Overflows that follow a
    failed forward pass no longer lower the scale. Watching never skips a step by itself.

    With `after_failure` it costs nothing until a step is skipped, and watches the next 100.
    `ignore` has names or shell patterns, of modules that give NaN or +inf on purpose.
    """
    inner = getattr(optimizer, "optimizer", optimizer)  # As Accelerate wraps it.
    if not isinstance(inner, Optimizer | GradScaler):
        raise TypeError(
            f"keel: watch needs one of keel's optimizers, or its GradScaler, but got "
            f"{type(inner).__module__}.{type(inner).__name__}"
        )
    evidence = inner._evidence if isinstance(inner, GradScaler) else inner._stepper.evidence
    return Watch(model, evidence, after_failure, [ignore] if isinstance(ignore, str) else [*ignore])

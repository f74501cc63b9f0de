"""Finds the modules of a model that outgrow fp16."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._tensors import local
from ._trees import map_tensors, tensors_in

_FP16_MAX = 65504.0
_MASK_LEVEL = -0.9e9
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_PRODUCTS |= {"linear", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}


@dataclass(frozen=True)
class Misfit:
    """A module that handles values which are too large for fp16."""

    name: str
    peak: float
    """The largest magnitude that it takes, gives or multiplies."""
    carries: bool = False
    """It only combines its children's results, as a residual connection does."""
    output_fits: bool = False

    def __str__(self) -> str:
        verb = "carries" if self.carries else "reaches"
        return f"'{self.name}' {verb} {self.peak:,.0f}, and fp16 ends at 65,504"


@dataclass
class _Findings:
    peak: float = 0
    computes: bool = False


@dataclass
class _Call:
    module: nn.Module
    large_input: bool


class _Audit(TorchFunctionMode):
    """Gives each large tensor to the module whose own code made it."""

    def __init__(self, names: dict[nn.Module, str], limit: float) -> None:
        super().__init__()
        self.names, self.limit = names, limit
        self.found: dict[nn.Module, _Findings] = {}
        self.large_outputs: set[nn.Module] = set()
        self.first_nan: str | None = None
        self.calls = 0
        self._stack: list[_Call] = []
        self._explained: dict[tuple[int, int], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Here, because the model's own forward may turn it on, as Accelerate has it do.
        with without_autocast():
            result = func(*args, **(kwargs or {}))
        # Attention scores never leave their module.
        if self._stack and getattr(func, "__name__", "") in _PRODUCTS:
            for _, peak in self._large((args, result)):
                self._note(self._stack[-1].module, peak, computes=True)
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self.calls += 1
        call = _Call(module, False)
        if not self._stack:
            args, kwargs = map_tensors(_widened, (args, kwargs))
        for tensor, peak in self._large((args, kwargs)):
            call.large_input = True
            if self._is_new(tensor) and self._stack:
                self._note(self._stack[-1].module, peak, computes=False)
            if has_matrix(module) or (is_leaf(module) and any(True for _ in module.parameters())):
                self._note(module, peak, computes=True)
        self._stack.append(call)
        return args, kwargs

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if not self._stack or self._stack[-1].module is not module:
            return
        call = self._stack.pop()
        if self.first_nan is None and any(local(t).isnan().any() for t in tensors_in(output)):
            self.first_nan = self.names[module]
        for tensor, peak in self._large(output):
            self.large_outputs.add(module)
            # An activation or a dropout keeps the type of what it is given.
            if self._is_new(tensor) and not (is_leaf(module) and call.large_input):
                self._note(module, peak, computes=is_leaf(module))
            elif module in self.found:
                self._note(module, peak, computes=False)

    def _large(self, value: Any) -> Iterator[tuple[Tensor, float]]:
        for tensor in tensors_in(value):
            values = local(tensor.detach())
            if values.numel() == 0 or values.abs().max() <= self.limit:
                continue
            masks = ~values.isfinite() | (values <= _MASK_LEVEL) | (values == -_FP16_MAX)
            if (peak := float(values.masked_fill(masks, 0).abs().max())) > self.limit:
                yield tensor, peak

    def _is_new(self, tensor: Tensor) -> bool:
        """False for a view of a large tensor that is already known, and has not been written."""
        held = local(tensor)
        key = held.untyped_storage().data_ptr(), 0 if held.is_inference() else held._version
        new = key not in self._explained
        self._explained[key] = held
        return new

    def _note(self, module: nn.Module, peak: float, computes: bool) -> None:
        findings = self.found.setdefault(module, _Findings())
        findings.peak = max(findings.peak, peak)
        findings.computes |= computes


def is_leaf(module: nn.Module) -> bool:
    """Whether no child has weights, so that all which it does is its own work."""
    return all(next(child.parameters(), None) is None for child in module.children())


def has_matrix(module: nn.Module) -> bool:
    """Whether it multiplies by weights of its own. A parent's larger tensors are mostly added."""
    dims = [parameter.dim() for parameter in module.parameters(recurse=False)]
    return 2 in dims or (is_leaf(module) and max(dims, default=0) > 2)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as exits:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            exits.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    """Puts copies in the tensors' places. Changing a parameter's type would unhook DDP from it."""
    stand_ins: dict[Any, Any] = {p: _widened(p) for p in model.parameters()}
    stand_ins |= {buffer: _widened(buffer.clone()) for buffer in model.buffers()}
    tables: list[dict[str, Any]] = [t for m in model.modules() for t in (m._parameters, m._buffers)]
    held = [dict(table.items()) for table in tables]
    try:
        for table, own in zip(tables, held, strict=True):
            for name, tensor in own.items():
                table[name] = stand_ins.get(tensor)
        yield
    finally:
        for table, own in zip(tables, held, strict=True):
            for name, tensor in own.items():
                table[name] = tensor


def audit_fp16(model: nn.Module, run: Callable[[], object], margin: float = 2) -> list[Misfit]:
    """The modules whose values, times `margin`, are past fp16's range, in the order that they run.

    `run` makes one or more forward passes of `model`, on real batches. They run without gradients
    and without fp16, even under autocast or on a `.half()` model, which is then briefly held in
    fp32 too. The model and the random generators are left as they were.
    """
    if not (margin >= 1 and math.isfinite(margin)):
        raise ValueError(f"keel: the audit's margin must be at least 1, but is {margin}")
    if not callable(run):
        raise TypeError(
            f"keel: audit_fp16 needs a function that runs the model, but got {type(run).__name__}"
        )
    audit = _Audit({module: name for name, module in model.named_modules()}, _FP16_MAX / margin)
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with ExitStack() as stack:
        for module in audit.names:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(audit.enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(audit.leave, always_call=True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        with torch.random.fork_rng(gpus), torch.no_grad(), _in_fp32(model), audit:
            run()
    if audit.calls == 0:
        raise ValueError("keel: the function given to audit_fp16 called no module of that model")
    for name, buffer in model.named_buffers():
        if "running_" in name and not buffer.isfinite().all():
            warnings.warn(
                f"keel: a failed pass has spoiled '{name}', so evaluation will fail even after the "
                "cure; load the model again",
                stacklevel=2,
            )
            break
    if audit.first_nan is not None:
        warnings.warn(
            f"keel: '{audit.first_nan}' gives NaN in fp32 too, which keep_in_fp32 cannot mend",
            stacklevel=2,
        )
    return [
        Misfit(audit.names[m], found.peak, not found.computes, m not in audit.large_outputs)
        for m, found in audit.found.items()
    ]

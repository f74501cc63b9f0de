"""Keeps parts of an fp16 model in fp32.

Weights stay as they are stored, and are widened for each call. So it does not matter who converts
or shards the model, or when, and its `state_dict` keeps its keys.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ._trees import map_tensors, tensors_in
from .audit import Misfit, has_matrix, is_leaf, without_autocast

_LISTS = (nn.ModuleList, nn.ModuleDict)


def _cast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value)


def _widen_first(value: Any) -> Any:
    """The first tensor is the hidden state. Masks and caches beside it must keep their types."""
    first = next(tensors_in(value), None)
    if first is None or first.dtype != torch.float16:
        return value
    return map_tensors(lambda tensor: tensor.float() if tensor is first else tensor, value)


def _children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children(child) if isinstance(child, _LISTS) else [child]


def _widen_weights(modules: Iterable[nn.Module], exits: ExitStack) -> bool:
    """Until `exits` closes. Gradients flow back through the cast. Returns whether any was fp16."""
    widened = False
    for module in modules:
        _widen_statistics(module)
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for name, stored in list(table.items()):
                if stored is not None and stored.dtype == torch.float16:
                    table[name], widened = stored.float(), True
                    exits.callback(table.__setitem__, name, stored)
    return widened


def _widen_statistics(module: nn.Module) -> None:
    """For good, because the variance of large values does not fit fp16 between calls either."""
    if getattr(module, "track_running_stats", False):
        module._buffers.update(_cast(dict(module._buffers), torch.float16, torch.float32))


class _Forward:
    """Stands in for a module's `forward`, inside any hooks that gather its weights."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__: Callable[..., Any] = module.forward
        self.computes = False
        """All that it does is in fp32."""
        self.narrows = False
        """If so, its output goes back to fp16, for the fp16 code around it."""
        self.carries = False
        """Its own code is given fp32, and its children decide for themselves."""
        self.feeds_carrier = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.computes:
            output = self._in_fp32(args, kwargs, self.narrows)
        elif self.carries:
            args, kwargs = _widen_first((args, kwargs))
            kept = [child for child in _children(module) if _forward_of(child).computes]
            with ExitStack() as exits:
                # A parent may cast what it passes to the type of its child's weights.
                _widen_weights(kept, exits)
                output = self.__wrapped__(*args, **kwargs)
        elif not self._has_fp16_weights():
            output = self.__wrapped__(*args, **kwargs)
        elif has_matrix(module):
            args, kwargs = _cast((args, kwargs), torch.float32, torch.float16)
            output = self.__wrapped__(*args, **kwargs)
        elif is_leaf(module) and any(t.dtype == torch.float32 for t in tensors_in(args)):
            output = self._in_fp32(args, kwargs, True)  # A norm that reads the fp32 stream.
        else:
            output = self.__wrapped__(*args, **kwargs)
        return _widen_first(output) if self.feeds_carrier else output

    def _has_fp16_weights(self) -> bool:
        own = self.module._parameters.values()
        return any(p is not None and p.dtype == torch.float16 for p in own)

    def _in_fp32(self, args: Any, kwargs: Any, narrows: bool) -> Any:
        wide = _cast((args, kwargs), torch.float16, torch.float32)
        with without_autocast(), ExitStack() as exits:
            was_fp16 = _widen_weights(self.module.modules(), exits) or wide[0] is not args
            output = self.__wrapped__(*wide[0], **wide[1])
        return _cast(output, torch.float32, torch.float16) if narrows and was_fp16 else output


def _no_fused_path(*_: Any) -> None:
    """Any hook stops PyTorch's transformer layers from bypassing their children at inference."""


def _forward_of(module: nn.Module) -> _Forward:
    if "_keel_forward" not in module.__dict__:
        module.forward = module.__dict__["_keel_forward"] = _Forward(module)
    forward: _Forward = module.__dict__["_keel_forward"]
    return forward


def _named(item: Misfit | str, known: Collection[str]) -> list[Misfit]:
    if not isinstance(item, Misfit | str):
        raise TypeError(f"keel: keep_in_fp32 takes misfits or names, but got {item!r:.60}")
    name = item.name if isinstance(item, Misfit) else item
    if name in known:
        return [item if isinstance(item, Misfit) else Misfit(name, 0)]
    if matches := [Misfit(other, 0) for other in known if fnmatchcase(other, name)]:
        return matches
    near = [other for other in known if other and (other.endswith(name) or name.endswith(other))]
    hint = f"; is it '{max(near, key=len)}'?" if near else ""
    raise ValueError(f"keel: the model has no module named '{name}'{hint}")


def keep_in_fp32(model: nn.Module, modules: Iterable[Misfit | str] | Misfit | str) -> nn.Module:
    """Has these modules compute in fp32, under autocast and with fp16 weights. Returns `model`.

    They are what `audit_fp16` gave, names or shell patterns. What they give may be too large for
    fp16, so it stays in fp32, and so does a residual stream that it joins. The rest is fp16.
    """
    known = dict(model.named_modules(remove_duplicate=False))
    given = [modules] if isinstance(modules, Misfit | str) else modules
    misfits = [misfit for item in given for misfit in _named(item, known)]
    if not misfits:
        return model

    # Any layer with weights may now be handed fp32.
    for module in known.values():
        if module._parameters and not isinstance(module, torch.jit.ScriptModule):
            _forward_of(module)
    for misfit in misfits:
        module = known[misfit.name]
        forward = _forward_of(module)
        module.register_forward_pre_hook(_no_fused_path)
        if misfit.carries:
            forward.carries = True
            for child in _children(module):
                _forward_of(child).feeds_carrier = True
        else:
            forward.narrows = misfit.output_fits and (forward.narrows or not forward.computes)
            forward.computes = True
            module.apply(_widen_statistics)
    # Checkpointing may run a descendant again by itself.
    for misfit in misfits:
        for inner in () if misfit.carries else list(known[misfit.name].modules())[1:]:
            _forward_of(inner).computes, _forward_of(inner).narrows = True, False
    return model

"""An optimizer's parameters and state, as one native step knows them."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, compress
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _core, _state, _tensors, _whole
from ._ranks import Group
from ._stepper import Stepper
from ._tensors import layouts, local

ParamGroup = dict[str, Any]


class Rule(NamedTuple):
    """What some or all of a group's parameters are given."""

    native: type[_core.Rule] | type[_core.MuonRule]
    arguments: Callable[[ParamGroup], tuple[Any, ...]]
    """A group's arguments for that type, after the rate."""
    slot_names: tuple[str, ...]


RuleFor = Callable[[ParamGroup, Tensor | None], Rule]
"""With no parameter, the rule of those that are not Muon's."""


class _Part(NamedTuple):
    """A group as the native step knows it."""

    group: ParamGroup
    rule: Rule


class _Entry(NamedTuple):
    name: str
    parameter: Tensor
    part: int


def _listed(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Every object that a binding depends on being the same one."""
    groups = optimizer.param_groups
    return [*groups, *_tensors.parameters_in(groups)]


def _outlines(optimizer: torch.optim.Optimizer) -> list[tuple[Any, ...]]:
    """What a binding depends on in each group's settings."""
    keys = ("use_muon", "transposed", "stacked")
    return [(len(group["params"]), *map(group.get, keys)) for group in optimizer.param_groups]


def _state_addresses(optimizer: torch.optim.Optimizer, sharded: bool) -> list[int]:
    """Users replace state, and also move it through `.data`."""
    values = [*chain.from_iterable(map(dict.values, optimizer.state.values()))]
    if not sharded:
        with suppress(TypeError):
            return [*map(Tensor.data_ptr, values)]
    return [local(v).data_ptr() if isinstance(v, Tensor) else id(v) for v in values]


class Binding:
    """It lasts until a parameter gains state, or changes in more than its address."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, stepper: Stepper, rule_for: RuleFor
    ) -> None:
        self._stepper = stepper
        self._parts, entries = self._distinct(optimizer.param_groups, rule_for)
        # A new binding starts with no snapshots, so under rollback few are to be needed.
        early = bool(stepper.settings.rollback)
        numbers = [
            i
            for i, (_, parameter, _) in enumerate(entries)
            if parameter.grad is not None
            or optimizer.state.get(parameter)
            or (early and parameter.requires_grad)
        ]
        members = [entries[i] for i in numbers]
        self._names = [member.name for member in members]
        self._parameters = [member.parameter for member in members]
        self._others = [entries[i].parameter for i in sorted({*range(len(entries))} - {*numbers})]
        self._sharded = any(isinstance(p, DTensor) for p in self._parameters)
        weights = self._weights()
        device = _tensors.common_device(zip(self._names, weights, strict=True))
        self._layouts = layouts(weights)
        self._addresses = [tensor.data_ptr() for tensor in weights]
        self._rules = [self._arguments(part, device) for part in self._parts]
        rules = [p.rule.native(*given) for p, given in zip(self._parts, self._rules, strict=True)]
        self._slots = [rule.slots for rule in rules]
        for rule in rules:
            rule.validate()
        for (name, parameter, _), held in zip(members, weights, strict=True):
            self._check(name, parameter, held, optimizer.state.get(parameter, {}))
        self._gradients(weights)
        ranks = Group(stepper.settings.process_group)
        exchange = self._exchange(dict(zip(numbers, members, strict=True)), ranks)

        states = [optimizer.state[parameter] for parameter in self._parameters]
        # SGD's state from PyTorch has no count, and only its first step differs from the rest.
        counts = [
            state.get("step", int(state.get("momentum_buffer") is not None)) for state in states
        ]
        arrays = [self._arrays(*pair) for pair in zip(members, states, strict=True)]
        _state.lay_out([array for own in arrays for array in own if not _state.fits(array)])

        shards = [
            _core.Shard(
                number,
                _tensors.DTYPES[held.dtype],
                _tensors.shard_offset(parameter),
                held.numel(),
                _tensors.counts_in_norm(parameter, ranks.leader),
                held.data_ptr(),
                [address for array in own for address in _state.addresses(array)],
            )
            for number, parameter, held, own in zip(
                numbers, self._parameters, weights, arrays, strict=True
            )
        ]
        tensors = [_core.Tensor(name, p.shape, part) for name, p, part in entries]
        parameters = [entry.parameter for entry in entries]
        stepper.bind(device, ranks, rules, tensors, shards, parameters, exchange)

        steps = stepper.view(stepper.native.steps_address(), len(entries), torch.int64)
        for number, state, count in zip(numbers, states, counts, strict=True):
            state["step"] = steps[number].copy_(torch.as_tensor(count).reshape(()))
        addresses = map(stepper.native.rate_address, range(len(rules)))
        self._rates = [stepper.view(address, 1, torch.float64)[0] for address in addresses]
        self._listed = _listed(optimizer)
        self._state_addresses = _state_addresses(optimizer, self._sharded)
        self._outlines = _outlines(optimizer)

    def step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Takes a step and returns True, unless this binding is out of date."""
        listed, weights = _listed(optimizer), self._weights()
        current = (
            len(listed) == len(self._listed)
            and all(map(is_, listed, self._listed))
            and self._outlines == _outlines(optimizer)
            and _state_addresses(optimizer, self._sharded) == self._state_addresses
            and all([parameter.grad is None for parameter in self._others])
            and layouts(weights) == self._layouts
        )
        if not current:
            return False
        addresses = [*map(Tensor.data_ptr, weights)]
        if addresses != self._addresses:
            devices = {tensor.device for tensor in weights}
            if devices != {self._stepper.device}:
                return False
        grads = self._gradients(weights)
        with self._stepper.running():
            if not self._follow_rules():
                return False
            if addresses != self._addresses:
                self._stepper.native.move_weights(addresses)
                self._addresses = addresses

        written = self._parameters + weights if self._sharded else weights
        if not self._sharded and not self._stepper.settings.rollback:
            written = [w for w, grad in zip(weights, grads, strict=True) if grad is not None]
        torch.autograd.graph.increment_version(written)
        # A tensor that stands for a collective's result has no address of its own.
        self._stepper.step(
            [None if g is None else g.data_ptr() or local(g).data_ptr() for g in grads]
        )
        return True

    @staticmethod
    def _distinct(
        groups: Sequence[ParamGroup], rule_for: RuleFor
    ) -> tuple[list[_Part], list[_Entry]]:
        """A tied weight takes part once, however often it is listed."""
        names = iter(_tensors.parameter_names(groups))
        entries: dict[int, _Entry] = {}
        parts: list[_Part] = []
        for group in (group for group in groups if group["params"]):
            # The first part gives a report its rate. It may be empty, but may not be Muon's.
            numbers = {} if parts else {rule_for(group, None): 0}
            parts += [_Part(group, rule) for rule in numbers]
            for parameter, name in zip(group["params"], names, strict=False):
                if id(parameter) in entries:
                    continue
                if (rule := rule_for(group, parameter)) not in numbers:
                    numbers[rule] = len(parts)
                    parts.append(_Part(group, rule))
                entries[id(parameter)] = _Entry(name, parameter, numbers[rule])
        return parts, list(entries.values())

    def _exchange(self, members: dict[int, _Entry], ranks: Group) -> _whole.Exchange | None:
        """For the rules that need whole tensors. It refuses those that they cannot take."""
        matrices, adapted = [], []
        for number, (name, parameter, part) in members.items():
            group, rule = self._parts[part]
            if rule.native is _core.MuonRule and parameter.numel() > 0:
                _whole.check_order(name, parameter, group["transposed"], group["stacked"])
                matrices.append(_whole.Whole(number, name, parameter))
            elif self._rules[part][1] is _core.RuleKind.lamb:
                adapted.append(_whole.Whole(number, name, parameter))
        if matrices:
            return _whole.for_matrices(matrices, ranks)
        return _whole.for_norms(adapted, ranks) if adapted else None

    def _arrays(self, member: _Entry, state: dict[str, Any]) -> list[_state.Array]:
        """Drops the state that the step would leave to go stale."""
        settings, names = self._stepper.settings, self._parts[member.part].rule.slot_names
        for key in {*_state.SLOTS} - {*names}:
            state.pop(key, None)
        if not settings.averages and state.pop(_state.AVERAGE, None) is not None:
            warnings.warn(
                "keel: there is no `average` keyword, so the saved average is dropped", stacklevel=1
            )
        slots = names[: self._slots[member.part]]
        return _state.arrays_of(member.parameter, state, settings.state, slots, settings.averages)

    def _check(self, name: str, parameter: Tensor, held: Tensor, state: dict[str, Any]) -> None:
        _tensors.refuse_fsdp1(name, parameter)
        kind = self._stepper.settings.state
        if held.dtype == torch.float16 and _state.master_key(kind, held.dtype) != "master":
            raise ValueError(
                f"keel: '{name}' is fp16, which state={kind!r} cannot hold; use 'fp32' or 'int8'"
            )
        if not _tensors.is_dense(held):
            raise ValueError(
                f"keel: '{name}' has gaps or repeats in its memory (strides {held.stride()}); make "
                "it contiguous"
            )
        for key in (*_state.MASTERS, *_state.SLOTS, _state.AVERAGE):
            if state.get(key) is not None:
                _state.check_shape(name, parameter, key, state[key])

    def _weights(self) -> list[Tensor]:
        return [local(p) for p in self._parameters] if self._sharded else self._parameters

    def _gradients(self, weights: list[Tensor]) -> list[Tensor | None]:
        """Each in its parameter's layout."""
        grads = [parameter.grad for parameter in self._parameters]
        if self._sharded:
            for name, parameter, grad in zip(self._names, self._parameters, grads, strict=True):
                if grad is not None:
                    _tensors.check_placed_alike(name, parameter, grad)
            grads = [local(grad) for grad in grads]
        present = [grad for grad in grads if grad is not None]
        expected = self._layouts
        if len(present) < len(grads) and expected is not None:
            taking_part = [grad is not None for grad in grads]
            expected = [[*compress(column, taking_part)] for column in expected]
        if layouts(present) == expected:
            return grads
        return [
            None if grad is None else _conformed(name, held, grad)
            for name, held, grad in zip(self._names, weights, grads, strict=True)
        ]

    def _arguments(self, part: _Part, device: torch.device) -> tuple[Any, ...]:
        """A rate that is a tensor on the step's device is copied there, so that nothing waits."""
        rate = part.group["lr"]
        stays = isinstance(rate, Tensor) and rate.device == device
        return (0.0 if stays else float(rate), *part.rule.arguments(part.group))

    def _follow_rules(self) -> bool:
        """False if a group now needs other slots."""
        device = self._stepper.device
        for i, part in enumerate(self._parts):
            if (arguments := self._arguments(part, device)) != self._rules[i]:
                rule = part.rule.native(*arguments)
                if rule.slots != self._slots[i]:
                    return False
                self._stepper.native.set_rule(i, rule)
                self._rules[i] = arguments
            if isinstance(rate := part.group["lr"], Tensor) and rate.device == device:
                self._rates[i].copy_(rate.reshape(()))
                self._rules[i] = ()
        return True


def _conformed(name: str, weights: Tensor, grad: Tensor) -> Tensor:
    if grad.layout is not torch.strided:
        raise ValueError(
            f"keel: '{name}' has a sparse gradient, which is not supported; build that layer with "
            "sparse=False, or give it to torch.optim.SparseAdam"
        )
    if (grad.dtype, grad.shape, grad.device) != (weights.dtype, weights.shape, weights.device):
        ours, theirs = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (weights, grad))
        raise ValueError(f"keel: '{name}' is {ours}, but its gradient is {theirs}")
    if grad.stride() == weights.stride():
        return grad
    return grad if _tensors.same_order(grad, weights) else torch.empty_like(weights).copy_(grad)

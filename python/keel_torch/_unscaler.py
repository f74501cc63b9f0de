"""Checks and unscales the gradients of an optimizer that is not keel's."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import _core, _tensors
from ._evidence import Evidence
from ._ranks import Group
from ._settings import Settings
from ._stepper import Stepper


class Unscaler:
    def __init__(self, settings: Settings, evidence: Evidence) -> None:
        self.stepper = Stepper(settings, evidence)
        self._bound: object = None

    def run(self, optimizer: torch.optim.Optimizer) -> None:
        groups = optimizer.param_groups
        listed = _tensors.parameters_in(groups)
        names = dict(zip(listed, _tensors.parameter_names(groups), strict=True))
        grads = {p: _values(name, p) for p, name in names.items() if p.grad is not None}
        device = _tensors.common_device((names[p], grad) for p, grad in grads.items())
        rate: Any = groups[0].get("lr")
        on_host = isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.is_cpu)
        rule = _core.Rule(float(rate) if on_host else 0.0, _core.RuleKind.unscale)
        bound = (device, [*map(id, names)], [(id(p), g.dtype, g.numel()) for p, g in grads.items()])
        if bound != self._bound:
            ranks = Group(self.stepper.settings.process_group)
            tensors = [_core.Tensor(name, p.shape, 0) for p, name in names.items()]
            shards = [
                _core.Shard(
                    number,
                    _tensors.DTYPES[grads[p].dtype],
                    _tensors.shard_offset(p),
                    grads[p].numel(),
                    _tensors.counts_in_norm(p, ranks.leader),
                    0,
                    [],
                )
                for number, p in enumerate(names)
                if p in grads
            ]
            self.stepper.bind(device, ranks, [rule], tensors, shards, list(names))
            self._bound = bound
        with self.stepper.running():
            self.stepper.native.set_rule(0, rule)
        torch.autograd.graph.increment_version(list(grads.values()))
        self.stepper.step([grad.data_ptr() for grad in grads.values()])


def _values(name: str, parameter: Tensor) -> Tensor:
    """The gradient's numbers, in one stretch of memory that `parameter.grad` goes on to use."""
    grad = parameter.grad
    assert grad is not None
    _tensors.refuse_fsdp1(name, parameter)
    if grad.dtype == torch.float16:
        raise ValueError(
            f"keel: the gradient of '{name}' is fp16, which would underflow if it were unscaled; "
            "for fp16 weights use one of keel's optimizers, with loss_scale='dynamic'"
        )
    if grad.is_sparse:
        grad = parameter.grad = grad.coalesce()
        return grad.values()
    _tensors.check_placed_alike(name, parameter, grad)
    if grad.layout is torch.strided and not _tensors.is_dense(_tensors.local(grad)):
        grad = parameter.grad = grad.contiguous()
    return _tensors.local(grad)

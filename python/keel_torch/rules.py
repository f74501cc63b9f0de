"""The optimizers. `foreach`, `fused` and `capturable` are taken, and change nothing."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._binding import ParamGroup
from ._core import RuleKind
from ._settings import Options
from .optimizer import Optimizer

if TYPE_CHECKING:
    from typing_extensions import Unpack

Number = float | Tensor


def _refuse(group: ParamGroup, *names: str) -> None:
    for name in names:
        if group.get(name):
            raise ValueError(f"keel: {name}={group[name]!r} is not supported")


def _last(group: ParamGroup, nesterov: bool = False) -> tuple[float, bool, bool]:
    return float(group["weight_decay"]), bool(nesterov), bool(group["maximize"])


class Adam(Optimizer):
    """`torch.optim.Adam`, with the keywords of `keel_torch.Optimizer`."""

    _slot_names = ("exp_avg", "exp_avg_sq")
    _saved_keys = ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: "Unpack[Options]",
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, options)

    @classmethod
    def _rule_of(cls, group: ParamGroup) -> tuple[Any, ...]:
        _refuse(group, "amsgrad", "differentiable")
        decoupled = issubclass(cls, AdamW) or group["decoupled_weight_decay"]
        kind, (first, second) = RuleKind.adamw if decoupled else RuleKind.adam, group["betas"]
        return (kind, float(first), float(second), float(group["eps"]), *_last(group))


class AdamW(Adam):
    """`torch.optim.AdamW`, with the keywords of `keel_torch.Optimizer`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **options,
        )


class SGD(Optimizer):
    """`torch.optim.SGD`, with the keywords of `keel_torch.Optimizer`."""

    _slot_names = ("momentum_buffer",)
    _saved_keys = ("lr", "momentum", "dampening", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(params, defaults, options)

    @classmethod
    def _rule_of(cls, group: ParamGroup) -> tuple[Any, ...]:
        _refuse(group, "differentiable")
        momentum, dampening = float(group["momentum"]), float(group["dampening"])
        return (RuleKind.sgd, momentum, dampening, 0.0, *_last(group, group["nesterov"]))


class Lion(Optimizer):
    """Steps by the sign of a moving average, with decoupled decay and its paper's defaults."""

    _slot_names = ("exp_avg",)
    _saved_keys = ("lr", "betas", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: "Unpack[Options]",
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults | {"differentiable": False}, options)

    @classmethod
    def _rule_of(cls, group: ParamGroup) -> tuple[Any, ...]:
        _refuse(group, "differentiable")
        first, second = group["betas"]
        return (RuleKind.lion, float(first), float(second), 0.0, *_last(group))

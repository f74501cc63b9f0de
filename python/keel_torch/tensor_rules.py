"""The optimizers that look at a whole tensor before they change any of it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import _core
from ._binding import ParamGroup, Rule
from ._core import DType, MuonScale, RuleKind
from ._settings import Options, UnclippedOptions, require
from .optimizer import Optimizer
from .rules import Number, _refuse

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SCALES = {
    None: MuonScale.original,
    "original": MuonScale.original,
    "match_rms_adamw": MuonScale.match_rms_adamw,
    "spectral_unclamped": MuonScale.spectral,
}
_PRECISIONS = {"bf16": DType.bf16, "fp32": DType.f32}
_MOST_SHARES = 4


class Muon(Optimizer):
    """`torch.optim.Muon` and AdamW in one step, with the keywords of `keel_torch.Optimizer`.

    A tensor with two dimensions or more is a matrix, whose outputs are the first. The others, and
    all of a group with `use_muon=False`, take AdamW with that group's `lr`, `betas`, `eps` and
    `weight_decay`. Put embeddings and the output layer in such a group. Any group may have:

    - `split`: the proportions of matrices that are fused along the outputs, such as (1, 1, 1).
    - `transposed`: the outputs are the last dimension, as in GPT-2.
    - `stacked`: a tensor is a stack of matrices in its last two dimensions, as experts are.
    - `precision`: of the products. "bf16" holds where the hardware has it, and "fp32" everywhere.
    """

    _slot_names = ("exp_avg", "exp_avg_sq")
    _saved_keys = ("lr", "momentum", "ns_coefficients", "ns_steps")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool = True,
        betas: tuple[Number, Number] = (0.9, 0.95),
        split: Sequence[int] | None = None,
        transposed: bool = False,
        stacked: bool = False,
        precision: Literal["bf16", "fp32"] = "bf16",
        **options: "Unpack[Options]",
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            use_muon=use_muon,
            betas=betas,
            split=split,
            transposed=transposed,
            stacked=stacked,
            precision=precision,
        )
        super().__init__(params, defaults, options)

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        """PyTorch's groups do not say how a matrix is laid out, so that stays as it is here."""
        own = ("use_muon", "betas", "split", "transposed", "stacked", "precision")
        groups = [*saved["param_groups"]]
        for i, live in enumerate(self.param_groups[: len(groups)]):
            groups[i] = {key: live[key] for key in own} | groups[i]
        return saved | {"param_groups": groups}

    @classmethod
    def _check_group(cls, group: ParamGroup) -> None:
        super()._check_group(group)
        _core.MuonRule(float(group["lr"]), *cls._matrix_rule_of(group)).validate()

    @classmethod
    def _rule_for(cls, group: ParamGroup, parameter: Tensor | None) -> Rule:
        if parameter is None or parameter.dim() < 2 or not group["use_muon"]:
            return super()._rule_for(group, parameter)
        return Rule(_core.MuonRule, cls._matrix_rule_of, ("momentum_buffer",))

    @classmethod
    def _rule_of(cls, group: ParamGroup) -> tuple[Any, ...]:
        _refuse(group, "maximize")
        first, second = group["betas"]
        return RuleKind.adamw, *map(float, (first, second, group["eps"], group["weight_decay"]))

    @classmethod
    def _matrix_rule_of(cls, group: ParamGroup) -> tuple[Any, ...]:
        for name, known in (("adjust_lr_fn", [*_SCALES]), ("precision", [*_PRECISIONS])):
            require(name, group[name], group[name] in known, " or ".join(map(repr, known)))
        split, terms, steps = group["split"] or (), group["ns_coefficients"], group["ns_steps"]
        fits = isinstance(split, Sequence) and len(split) <= _MOST_SHARES
        fits = fits and all(isinstance(share, int) and 0 < share < 2**31 for share in split)
        require("split", split, fits, f"up to {_MOST_SHARES} whole numbers above 0, like (1, 1, 1)")
        three = isinstance(terms, Sequence) and len(terms) == 3
        require("ns_coefficients", terms, three, "three numbers")
        require("ns_steps", steps, isinstance(steps, int) and 0 <= steps <= 100, "from 0 to 100")
        return (
            float(group["momentum"]),
            float(group["weight_decay"]),
            bool(group["nesterov"]),
            _SCALES[group["adjust_lr_fn"]],
            bool(group["transposed"]),
            (*split, *[0] * (_MOST_SHARES - len(split))),
            steps,
            (*map(float, terms),),
            float(group["eps"]),
            _PRECISIONS[group["precision"]],
            bool(group["stacked"]),
        )


class Lamb(Optimizer):
    """`timm.optim.Lamb`, with the keywords of `keel_torch.Optimizer`. It clips at 1 by default."""

    _slot_names = ("exp_avg", "exp_avg_sq")
    _saved_keys = ("lr", "betas", "eps", "weight_decay", "bias_correction")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        **options: "Unpack[UnclippedOptions]",
    ) -> None:
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            trust_clip=trust_clip,
            always_adapt=always_adapt,
            caution=caution,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
        )
        super().__init__(params, defaults, {"max_grad_norm": max_grad_norm, **options})

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        """timm keeps the clip and the count of steps in each group."""
        groups, states = [dict(group) for group in saved["param_groups"]], dict(saved["state"])
        for group in groups:
            group.pop("max_grad_norm", None)
            step = group.pop("step", None)
            for key in states.keys() & group["params"]:
                states[key] = {"step": step} | states[key]
        return saved | {"param_groups": groups, "state": states}

    @classmethod
    def _rule_of(cls, group: ParamGroup) -> tuple[Any, ...]:
        _refuse(group, "caution", "decoupled_decay", "corrected_weight_decay", "maximize")
        first, second = group["betas"]
        numbers = map(float, (first, second, group["eps"], group["weight_decay"]))
        flags = ("bias_correction", "grad_averaging", "always_adapt", "trust_clip")
        return RuleKind.lamb, *numbers, False, False, *(bool(group[flag]) for flag in flags)

"""The keywords that keel adds to PyTorch's."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal, TypedDict

from torch.distributed import ProcessGroup

from . import _core
from ._core import (
    DivergenceGuard,
    DynamicScale,
    HeadroomScale,
    Rollback,
    SpikeGuard,
    WeightAverage,
    ZClip,
)

LossScale = Literal["dynamic", "headroom"] | float | DynamicScale | HeadroomScale | None
Guard = SpikeGuard | DivergenceGuard
StateName = Literal["fp32", "remainder", "stochastic", "int8", "stochastic_int8"]
Ranks = ProcessGroup | Literal[False] | None


class UnclippedOptions(TypedDict, total=False):
    loss_scale: LossScale
    guards: bool | Guard | Sequence[Guard]
    rollback: bool | Rollback | None
    state: StateName
    seed: int
    skip_budget: int
    process_group: Ranks
    zclip: bool | ZClip | None
    average: bool | float | WeightAverage | None


class Options(UnclippedOptions, total=False):
    max_grad_norm: float | None


@dataclass(frozen=True)
class Settings:
    max_grad_norm: float | None = None
    loss_scale: LossScale = None
    guards: bool | Guard | Sequence[Guard] = False
    rollback: bool | Rollback | None = None
    state: StateName = "fp32"
    seed: int = 0
    skip_budget: int = 100
    process_group: Ranks = None
    zclip: bool | ZClip | None = None
    average: bool | float | WeightAverage | None = None

    @classmethod
    def of(cls, options: Options) -> "Settings":
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            raise TypeError(f"keel: there is no argument {name!r}; keel adds {', '.join(known)}")
        return cls(**options)

    def without_group(self) -> "Settings":
        """For a copy, since a process group cannot be pickled."""
        return replace(self, process_group=None) if self.process_group else self

    def native(self) -> _core.Settings:
        """Refuses a setting of the wrong kind. The native step checks the values."""
        states = _core.StateKind.__members__
        require("state", self.state, self.state in states, " or ".join(map(repr, states)))
        clip = self.max_grad_norm
        require(
            "max_grad_norm",
            clip,
            clip is None or (_is_number(clip) and 0 < clip < float("inf")),
            "finite and above 0, or None for no clipping",
        )
        for name in ("seed", "skip_budget"):
            value = getattr(self, name)
            require(name, value, isinstance(value, int) and abs(value) < 2**63, "a 63-bit integer")
        group = self.process_group
        known = group is None or group is False or isinstance(group, ProcessGroup)
        require("process_group", group, known, "a ProcessGroup of this rank's, None or False")
        rollback = Rollback() if self.rollback is True else self.rollback or None
        require("rollback", rollback, isinstance(rollback, Rollback | None), "a bool or a Rollback")
        zclip = ZClip() if self.zclip is True else self.zclip or None
        require("zclip", zclip, isinstance(zclip, ZClip | None), "a bool or a ZClip")
        guards = self._guards()
        if rollback is not None:
            guards.setdefault(DivergenceGuard, DivergenceGuard())
        return _core.Settings(
            self._scale(),
            None if clip is None else float(clip),
            guards.get(SpikeGuard),
            guards.get(DivergenceGuard),
            rollback,
            self.skip_budget,
            states[self.state],
            self.seed,
            zclip,
            self._average(),
        )

    @property
    def averages(self) -> bool:
        return self.average is not None and self.average is not False

    def _average(self) -> WeightAverage | None:
        given = WeightAverage() if self.average is True else self.average
        if given is None or isinstance(given, WeightAverage):
            return given
        if given is False:
            return None
        fits = _is_number(given) and 0 <= given <= 1
        require("average", given, fits, "a bool, a decay from 0 to 1 or a WeightAverage")
        return WeightAverage(float(given))

    def _scale(self) -> float | DynamicScale | HeadroomScale | None:
        scale = self.loss_scale
        if scale is None or isinstance(scale, DynamicScale | HeadroomScale):
            return scale
        if scale in ("dynamic", "headroom"):
            return DynamicScale() if scale == "dynamic" else HeadroomScale()
        require(
            "loss_scale",
            scale,
            _is_number(scale) and 2**-126 <= float(scale) <= 2**126,
            "'dynamic', 'headroom', a number from 2^-126 to 2^126, a scale policy or None",
        )
        return float(scale)

    def _guards(self) -> dict[type, Any]:
        given = [SpikeGuard(), DivergenceGuard()] if self.guards is True else self.guards or []
        listed = given if isinstance(given, list | tuple) else [given]
        guards = {type(guard): guard for guard in listed if isinstance(guard, Guard)}
        wanted = "a bool, or at most one SpikeGuard and one DivergenceGuard"
        require("guards", given, len(guards) == len(listed), wanted)
        return guards


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def require(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise ValueError(f"keel: {name} must be {wanted}, but is {value!r}")

"""What casts have met."""

from dataclasses import dataclass

from torch import Tensor

from . import _core


@dataclass(frozen=True)
class CastCounts:
    elements: int
    saturated: int
    """Finite, but too large, and stored as the largest value."""
    flushed: int
    """Not zero, but stored as zero."""
    non_finite: int
    amax: float
    """The largest finite magnitude, before scaling."""


def read_counts(stored: Tensor) -> CastCounts:
    """From bytes that start with a `keel::CastCounts`. Waits."""
    host = stored.cpu()
    return CastCounts(*_core.read_counts(host.data_ptr()))

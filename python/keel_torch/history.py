"""Delayed scaling."""

from typing import Any

import torch
from torch import Tensor

from . import _core
from ._devices import casts_for, place_on, untraced
from ._formats import FP8, inverse_in, require_one_of
from ._settings import require
from .counts import CastCounts, read_counts


class AmaxHistory:
    """A scale that is chosen from earlier steps' largest values, so that a cast reads only once.

    Give it to `quantize` as `scaling`, and call `advance` once a step. The scale starts at 1. It
    takes the largest of the last `length` steps to the format's largest value over 2^`margin`.
    """

    def __init__(
        self,
        dtype: torch.dtype = torch.float8_e4m3fn,
        length: int = 16,
        margin: int = 0,
        device: torch.device | str | None = None,
    ) -> None:
        require_one_of("dtype", dtype, [*FP8])
        for name, value in (("length", length), ("margin", margin)):
            require(name, value, isinstance(value, int) and abs(value) < 2**31, "a small integer")
        self._dtype, self._margin = dtype, margin
        state = self._state_after(length, None)
        with torch.inference_mode(False):
            self._amaxes = torch.zeros(length, dtype=torch.float32, device=device)
            self._state = state.to(self.device, copy=True)
        require("device", self.device, self.device.type in ("cpu", "cuda"), "the CPU or CUDA")

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._amaxes.device

    @property
    def scale(self) -> Tensor:
        """The `scale` that the next cast will give."""
        return inverse_in(self._record())

    @untraced
    def advance(self) -> None:
        """Enters the largest value that casts have met since the last call. It does not wait.

        If they met a value that is not finite, or there was no cast, nothing is entered.
        """
        addresses = self._state.data_ptr(), self._amaxes.data_ptr()
        with place_on(self.device) as place:
            casts_for(self.device).advance(
                place, FP8[self._dtype], *addresses, len(self._amaxes), self._margin
            )

    def last_counts(self) -> CastCounts:
        """What casts met before the last `advance`. Waits."""
        return read_counts(self._state[_core.HISTORY_LAST_OFFSET :])

    def state_dict(self) -> dict[str, Any]:
        """The history as of the last `advance`, newest first."""
        return {"amaxes": self._amaxes.clone()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Changes nothing if it refuses. No address changes, so a captured graph stays valid."""
        saved = state_dict.get("amaxes")
        if not isinstance(saved, Tensor) or saved.dim() != 1:
            raise ValueError(
                f"keel: a history's saved 'amaxes' must be a vector, not {saved!r:.60}"
            )
        self._state.copy_(self._state_after(len(self._amaxes), saved.tolist()))
        self._amaxes.copy_(saved.detach())

    def _state_after(self, length: int, amaxes: list[float] | None) -> Tensor:
        state = _core.history_state(FP8[self._dtype], length, self._margin, amaxes)
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)

    def _record(self) -> Tensor:
        """A copy of the scale, which stays with the codes that were made under it."""
        return self._state[: _core.TENSOR_SCALE_BYTES].clone()

    def _counts_address(self) -> int:
        return self._state.data_ptr() + _core.HISTORY_COUNTS_OFFSET

"""What the passes have shown since the last step. Nothing here waits for a device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._tensors import local

# A sample's key sorts the forward pass first, and then by time. Its low bits are its place.
_PLACE_BITS, _BACKWARD, _NONE = 24, 1 << 61, 1 << 62
_MOST_SAMPLES = 4096


class Evidence:
    def __init__(self) -> None:
        self.loss: Tensor | None = None
        self.modules: list[str] = []
        """The names of the watched modules, by number."""
        self.after_step: list[Callable[[bool], None]] = []
        """Each is told whether a skip has become known."""
        self._samples: list[Tensor] = []
        self._keys: list[int] = []
        self._folded = 0
        self._first: Tensor | None = None
        self._maybe_dropped = False

    def add_loss(self, loss: Tensor) -> None:
        self._maybe_dropped = False
        term = local(loss.detach()).sum(dtype=torch.float32)
        self.loss = term if self.loss is None else self.loss + term.to(self.loss.device)

    def add_sample(self, value: Tensor, module: int, backward: bool, masks: bool) -> None:
        """Keeps one number that stands for a tensor. With `masks`, -inf is no fault."""
        self._maybe_dropped &= not backward
        place = 2 * module + backward
        key = backward * _BACKWARD | (self._folded + len(self._keys)) << _PLACE_BITS | place
        self._samples.append(value)
        self._keys.append(-1 - key if masks else key)
        if len(self._keys) == _MOST_SAMPLES:
            self._fold()

    def place(self) -> Tensor | None:
        """Twice the number of the first module at fault, plus 1 in the backward pass, or -1."""
        self._fold()
        if self._first is None:
            return None
        return torch.where(self._first == _NONE, -1, self._first % (1 << _PLACE_BITS))

    def gradients_cleared(self) -> None:
        """Loops do that between a forward and its backward pass too, so only what follows tells."""
        if self.loss is not None:
            self.clear()
        self._maybe_dropped = True

    def forward_begins(self) -> None:
        if self._maybe_dropped:
            self.clear()

    def clear(self) -> None:
        self._maybe_dropped = False
        self.loss = self._first = None
        self._samples, self._keys, self._folded = [], [], 0

    def _fold(self) -> None:
        if not self._keys:
            return
        device = self._samples[-1].device if self._first is None else self._first.device
        values = torch.stack([v if v.device == device else v.to(device) for v in self._samples])
        keys = torch.tensor(self._keys, device="cpu", pin_memory=values.is_cuda)
        keys = keys.to(device, non_blocking=True)
        fine = values.isfinite() | (values.isneginf() & (keys < 0))
        first = torch.where(keys < 0, -1 - keys, keys).masked_fill(fine, _NONE).min()
        self._first = first if self._first is None else torch.minimum(self._first, first)
        self._folded += len(self._keys)
        self._samples, self._keys = [], []

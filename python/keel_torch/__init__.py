"""keel's optimizer step for PyTorch: all or nothing, and it says why when it is skipped."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

# First, so that the native module shares PyTorch's OpenMP threads.
import torch as _torch  # noqa: F401

from ._core import (
    DivergenceGuard,
    DynamicScale,
    HeadroomScale,
    Rollback,
    SpikeGuard,
    WeightAverage,
    ZClip,
)
from .audit import Misfit, audit_fp16
from .casts import Quantized, dequantize, quantize
from .counts import CastCounts
from .fp32 import keep_in_fp32
from .history import AmaxHistory
from .optimizer import Optimizer
from .report import Report, TrainingError
from .rules import SGD, Adam, AdamW, Lion
from .scaler import GradScaler
from .tensor_rules import Lamb, Muon
from .watching import Watch, watch

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "AmaxHistory",
    "CastCounts",
    "DivergenceGuard",
    "DynamicScale",
    "GradScaler",
    "HeadroomScale",
    "Lamb",
    "Lion",
    "Misfit",
    "Muon",
    "Optimizer",
    "Quantized",
    "Report",
    "Rollback",
    "SpikeGuard",
    "TrainingError",
    "Watch",
    "WeightAverage",
    "ZClip",
    "audit_fp16",
    "dequantize",
    "keep_in_fp32",
    "quantize",
    "watch",
]

if TYPE_CHECKING:
    from . import hf as hf


def __getattr__(name: str) -> ModuleType:
    # Only those who use the Trainer need transformers, which is slow to import.
    if name == "hf":
        return import_module(".hf", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

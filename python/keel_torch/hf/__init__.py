"""`transformers.Trainer` with keel's step."""

from .trainer import Trainer

__all__ = ["Trainer"]

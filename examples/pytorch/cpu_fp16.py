"""Makes fp16 training bearable on a CPU that has no fp16 arithmetic."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)


class QuickProducts(TorchDispatchMode):
    """Takes fp16 products as a GPU does, summed in fp32 and rounded once, so they overflow alike.

    PyTorch's own loops for them are some twenty times slower.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and args[0].dtype == torch.float16 and args[0].is_cpu:
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).half()
        return func(*args, **(kwargs or {}))

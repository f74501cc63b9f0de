"""The scaled casts beside torchao's under torch.compile."""

import argparse
import ctypes
import statistics
from functools import partial
from typing import Any

import torch
import torchao
from harness import Library, keep_freed_memory, race, speedup
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import LinearMMConfig, hp_tensor_and_scale_to_float8
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

E4M3 = torch.float8_e4m3fn
DELAYED_SCALE = torch.tensor(64.0)


class CastCall(ctypes.Structure):
    """As in cpu_casts.cpp."""

    NUMBERS = "threads element_bytes rows cols values codes scales tensor"
    _fields_ = (("name", ctypes.c_char_p), *((name, ctypes.c_int64) for name in NUMBERS.split()))


# Each gives its codes, and then what else its caller would need.


def delayed(x: Any) -> Any:
    return hp_tensor_and_scale_to_float8(x, DELAYED_SCALE, E4M3)._data, x.abs().amax()


def current(x: Any) -> Any:
    cast = hp_tensor_to_float8_dynamic(x, E4M3, LinearMMConfig())
    return cast._data, cast._scale


def rows(x: Any) -> Any:
    by_row = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    cast = hp_tensor_to_float8_dynamic(x, E4M3, LinearMMConfig(), **by_row)
    return cast._data, cast._scale


def blocks(x: Any) -> Any:
    return rows(x.view(-1, 128))


def mxfp8(x: Any) -> Any:
    return to_mx(x, E4M3, 32, ScaleCalculationMode.RCEIL)[::-1]


def nvfp4(x: Any) -> Any:
    return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().amax()))[::-1]


CASTS = {cast.__name__: cast for cast in (delayed, current, rows, blocks, mxfp8, nvfp4)}


def compare(library: Library, name: str, x: Any, all_threads: list[int], rounds: int) -> None:
    codes, scales = (torch.zeros(x.numel(), dtype=torch.uint8) for _ in range(2))
    tensor = torch.stack([DELAYED_SCALE, 1 / DELAYED_SCALE]).repeat_interleave(4)
    addresses = (array.data_ptr() for array in (x, codes, scales, tensor))
    call = CastCall(name.encode(), 1, x.element_size(), *x.shape, *addresses)
    ours = library.bind("cast", call)
    row = f"{name:10}{x.dtype!s:16}"
    for threads in all_threads:
        torch.set_num_threads(threads)
        call.threads = threads
        torch.compiler.reset()  # The number of threads is compiled in.
        theirs = partial(torch.compile(CASTS[name], fullgraph=True, dynamic=False), x)
        times = race({"keel": ours, "torchao": theirs}, rounds)
        row += f"{statistics.median(times['keel']) * 1e3:9.3f} ms{speedup(*times.values()):6.2f}x"
    # A scale that differs in its last bit turns some ties.
    wanted = theirs()[0].view(torch.uint8).flatten()
    same = (codes[: wanted.numel()] == wanted).double().mean().item()
    print(f"{row}{same:10.3%} of the codes agree", flush=True)
    if same < 0.99:
        raise SystemExit(f"{name} is not the cast that torchao makes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=CASTS)
    options = parser.parse_args()
    keep_freed_memory()
    library = Library(options.library)
    torch.manual_seed(1)
    print(f"keel's time and speed beside torchao {torchao.__version__}, threads {options.threads}")
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.randn(options.rows, 4096).to(dtype)
        for name in [options.only] if options.only else CASTS:
            compare(library, name, x, options.threads, options.rounds)


if __name__ == "__main__":
    main()

"""The layer kernels beside PyTorch's, at GPT-2's shapes."""

import argparse
import ctypes
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as functional
from harness import DEVICES, Library, Work, keep_freed_memory, race, require_close, speedup

HEADS, KEYS, WIDTH, VOCABULARY = 12, 1024, 768, 50257
aten = torch.ops.aten


class LayerCall(ctypes.Structure):
    """As in layer_bridge.hpp."""

    NUMBERS = "threads element_bytes rows cols out first second extra targets room room_size"
    _fields_ = (("name", ctypes.c_char_p), *((name, ctypes.c_int64) for name in NUMBERS.split()))


@dataclass
class Case:
    name: str
    theirs: Work
    first: Any
    second: Any = None
    extra: Any = None
    targets: Any = None
    expected: Any = None


def softmax_cases(dtype: Any, tokens: int) -> Iterator[Case]:
    keys = min(tokens, KEYS)
    x, dy = (torch.randn(tokens // keys * keys * HEADS, keys).to(dtype) for _ in range(2))
    for name in ("softmax", "causal_softmax"):
        if name == "causal_softmax":  # PyTorch is given this for free.
            future = torch.ones(keys, keys, dtype=torch.bool).triu(1)
            x.view(-1, keys, keys).masked_fill_(future, -torch.inf)
        y = x.softmax(-1)
        yield Case(name, lambda: x.softmax(-1), x)
        yield Case(
            f"{name}_backward", partial(aten._softmax_backward_data, dy, y, -1, dtype), dy, y
        )


def norm_cases(dtype: Any, tokens: int) -> Iterator[Case]:
    x, dy = (torch.randn(tokens, WIDTH).to(dtype) for _ in range(2))
    extra = torch.randn(4, WIDTH).to(dtype)
    weight, bias = extra[0], extra[1]
    yield Case(
        "layer_norm", lambda: functional.layer_norm(x, [WIDTH], weight, bias), x, None, extra
    )

    def backward(dy: Any, x: Any, weight: Any, bias: Any) -> Work:
        _, mean, rstd = aten.native_layer_norm(x, [WIDTH], weight, bias, 1e-5)
        saved = (dy, x, [WIDTH], mean, rstd, weight, bias, [True] * 3)
        return partial(aten.native_layer_norm_backward, *saved)

    # PyTorch's weight gradients are 4% off in bf16, so its fp32 kernel gives the expected values.
    exact = backward(dy.float(), x.float(), weight.float(), bias.float())()
    for name in ("layer_norm_backward", "layer_norm_backward_unsaved"):
        yield Case(name, backward(dy, x, weight, bias), dy, x, extra, expected=exact)
    yield Case("rms_norm", lambda: functional.rms_norm(x, [WIDTH], weight, 1e-5), x, None, extra)
    inputs = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    y = functional.rms_norm(inputs[0], [WIDTH], inputs[1], 1e-5)
    yield Case("rms_norm_backward", lambda: torch.autograd.grad(y, inputs, dy, True), dy, x, extra)


def logit_cases(dtype: Any, tokens: int) -> Iterator[Case]:
    x = torch.randn(tokens, VOCABULARY).to(dtype)
    targets = torch.randint(VOCABULARY, [tokens])
    y = x.log_softmax(-1)
    yield Case("log_softmax", lambda: x.log_softmax(-1), x)
    yield Case(
        "log_softmax_backward", lambda: aten._log_softmax_backward_data(x, y, -1, dtype), x, y
    )
    yield Case("cross_entropy", lambda: functional.cross_entropy(x, targets), x, targets=targets)
    leaf = x.detach().requires_grad_()
    yield Case(
        "cross_entropy_and_gradient",
        lambda: torch.autograd.grad(functional.cross_entropy(leaf, targets), leaf)[0],
        x,
        targets=targets,
    )


GROUPS = {"softmax": softmax_cases, "norms": norm_cases, "logits": logit_cases}


def made_on(device: str, cases: Iterator[Case]) -> Iterator[Case]:
    """The default device is not left on while a case is timed, because it slows PyTorch's calls."""
    while True:
        with torch.device(device):
            case = next(cases, None)
        if case is None:
            return
        yield case


def compare(library: Library, case: Case, all_threads: list[int], rounds: int) -> None:
    room_size = library.call("room_size", *case.first.shape, returns=ctypes.c_int64)
    room = torch.empty(room_size, device=library.device)
    inputs = (case.first, case.second, case.extra, case.targets)
    arrays = [*map(library.share, (torch.empty_like(case.first), *inputs, room))]
    out, _, second, extra, _, room = arrays
    addresses = (0 if array is None else array.data_ptr() for array in arrays)
    call = LayerCall(case.name.encode(), 1, out.element_size(), *out.shape, *addresses, room_size)
    if "norm_backward" in case.name:  # Its forward pass saves the moments.
        forward = LayerCall.from_buffer_copy(call)
        forward.name, forward.first = case.name.split("_backward")[0].encode(), second.data_ptr()
        library.call("layer", forward)
    ours = library.bind("layer", call)
    ours()

    tolerance = 1e-5 if out.dtype == torch.float32 else 2e-2
    theirs = case.expected or case.theirs()
    results = [room[0] if case.name == "cross_entropy" else out]
    expected = list(theirs) if isinstance(theirs, tuple) else [theirs]
    results += [extra[1 + i] for i in range(1, len(expected))]  # The weights' gradients.
    for result, wanted in zip(results, expected, strict=True):
        require_close(case.name, result, wanted, tolerance)
    row = f"{case.name:30}{out.dtype!s:16}"
    for threads in all_threads:
        torch.set_num_threads(threads)
        call.threads = threads
        times = race({"keel": ours, "PyTorch": case.theirs}, rounds, library.device)
        row += f"{statistics.median(times['keel']) * 1e3:9.3f} ms{speedup(*times.values()):6.2f}x"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=GROUPS)
    options = parser.parse_args()
    keep_freed_memory()
    library = Library(options.library, options.device)
    torch.manual_seed(1)
    print(
        f"keel's time and its speed beside PyTorch {torch.__version__}, threads {options.threads}"
    )
    for dtype in (torch.bfloat16, torch.float32):
        for group in [options.only] if options.only else GROUPS:
            for case in made_on(library.device, GROUPS[group](dtype, options.tokens)):
                compare(library, case, options.threads, options.rounds)


if __name__ == "__main__":
    main()

"""The layer kernels beside PyTorch's, at GPT-2's shapes for two samples of 1,024 tokens."""

import argparse
import ctypes
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as functional
from harness import Library, Work, keep_freed_memory, race, require_close, speedup

TOKENS, HEADS, KEYS, WIDTH, VOCABULARY = 2048, 12, 1024, 768, 50257
aten = torch.ops.aten


@dataclass
class Case:
    name: str
    theirs: Work
    first: Any
    second: Any = None
    extra: Any = None
    targets: Any = None
    expected: Any = None


def softmax_cases(dtype: Any) -> Iterator[Case]:
    x, dy = (torch.randn(TOKENS * HEADS, KEYS).to(dtype) for _ in range(2))
    for name in ("softmax", "causal_softmax"):
        if name == "causal_softmax":  # PyTorch is given this for free.
            future = torch.ones(KEYS, KEYS, dtype=torch.bool).triu(1)
            x.view(-1, KEYS, KEYS).masked_fill_(future, -torch.inf)
        y = x.softmax(-1)
        yield Case(name, lambda: x.softmax(-1), x)
        yield Case(
            f"{name}_backward", partial(aten._softmax_backward_data, dy, y, -1, dtype), dy, y
        )


def norm_cases(dtype: Any) -> Iterator[Case]:
    x, dy = (torch.randn(TOKENS, WIDTH).to(dtype) for _ in range(2))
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
    yield Case("layer_norm_backward", backward(dy, x, weight, bias), dy, x, extra, expected=exact)
    yield Case("rms_norm", lambda: functional.rms_norm(x, [WIDTH], weight, 1e-5), x, None, extra)
    inputs = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    y = functional.rms_norm(inputs[0], [WIDTH], inputs[1], 1e-5)
    yield Case("rms_norm_backward", lambda: torch.autograd.grad(y, inputs, dy, True), dy, x, extra)


def logit_cases(dtype: Any) -> Iterator[Case]:
    x = torch.randn(TOKENS, VOCABULARY).to(dtype)
    targets = torch.randint(VOCABULARY, [TOKENS])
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


def compare(library: Library, case: Case, all_threads: list[int], rounds: int) -> None:
    out = torch.empty_like(case.first)
    arrays = (out, case.first, case.second, case.extra, case.targets)

    def ours() -> Any:
        sizes = (torch.get_num_threads(), out.element_size())
        return library.call(
            "layer", case.name, *sizes, *arrays, *out.shape, returns=ctypes.c_double
        )

    loss = torch.tensor(ours())
    tolerance = 1e-5 if out.dtype == torch.float32 else 2e-2
    theirs = case.expected or case.theirs()
    results = [loss if case.name == "cross_entropy" else out]
    expected = list(theirs) if isinstance(theirs, tuple) else [theirs]
    results += [case.extra[1 + i] for i in range(1, len(expected))]  # The weights' gradients.
    for result, wanted in zip(results, expected, strict=True):
        require_close(case.name, result, wanted, tolerance)
    row = f"{case.name:28}{out.dtype!s:16}"
    for threads in all_threads:
        torch.set_num_threads(threads)
        times = race({"keel": ours, "PyTorch": case.theirs}, rounds)
        row += f"{statistics.median(times['keel']) * 1e3:9.2f} ms{speedup(*times.values()):6.2f}x"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=GROUPS)
    options = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(1)
    print(
        f"keel's time and its speed beside PyTorch {torch.__version__}, threads {options.threads}"
    )
    for dtype in (torch.bfloat16, torch.float32):
        for group in [options.only] if options.only else GROUPS:
            for case in GROUPS[group](dtype):
                compare(Library(options.library), case, options.threads, options.rounds)


if __name__ == "__main__":
    main()

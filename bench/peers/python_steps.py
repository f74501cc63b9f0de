"""keel_torch's whole step on SmolLM2-135M's tensors, beside PyTorch's, torchao's and keel's own."""

import argparse
import ctypes
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import keel_torch
import torch
from harness import Library, Work, keep_freed_memory, race, require_close, speedup

SCALE = 1024.0
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
SHAPES = [(49152, 576), *[*LAYER, (576,), (576,)] * 30, (576,)]
INT8 = ["keel_torch int8", "keel_torch stochastic_int8"]
RIVALS = {
    "keel_torch": INT8,
    "torchao stochastic": ["keel_torch stochastic"],
    "torchao 8-bit": INT8,
}
"""The steps whose speed is given over that one's, if not keel_torch's with fp32 state."""
Model = list[tuple[Any, Any]]
"""Weights, and gradients that carry the scale."""


def real_model() -> Model:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    tokens = tokenizer(__doc__, return_tensors="pt").input_ids
    (model(tokens, labels=tokens).loss * SCALE).backward()
    return [(p.detach(), p.grad) for p in model.parameters()]


def parameters(model: Model) -> list[Any]:
    copies = [torch.nn.Parameter(weights.clone()) for weights, _ in model]
    for parameter, (_, grad) in zip(copies, model, strict=True):
        parameter.grad = grad.clone()
    return copies


class Keel:
    def __init__(self, model: Model, state: Any = "fp32") -> None:
        self.weights = parameters(model)
        self.loss = torch.ones((), device=self.weights[0].device)
        scale = keel_torch.DynamicScale(initial=SCALE, cap=SCALE)
        self.opt = keel_torch.AdamW(self.weights, max_grad_norm=1, loss_scale=scale, state=state)

    def step(self) -> None:
        self.opt.scale(self.loss)
        self.opt.step()

    def masters(self) -> list[Any]:
        return [self.opt.state[w].get("master", w) for w in self.weights]


class PyTorch:
    """GradScaler, clip_grad_norm_ and fused AdamW, on fp32 masters if the weights are not fp32."""

    def __init__(self, model: Model) -> None:
        self.grads = [grad for _, grad in model]
        self.wide = parameters([(weights.float(), grad.float()) for weights, grad in model])
        self.narrow = [w.clone() for w, _ in model if w.dtype != torch.float32]
        self.opt = torch.optim.AdamW(self.wide, fused=True)
        self.scaler = torch.amp.GradScaler(self.wide[0].device.type, init_scale=SCALE)
        self.loss = torch.ones((), device=self.wide[0].device)

    def restore(self) -> None:
        """Its step overwrites the gradients, which a backward pass would make anew."""
        torch._foreach_copy_([w.grad for w in self.wide], self.grads)

    def step(self) -> None:
        self.scaler.scale(self.loss)
        if self.narrow:
            self.restore()
        self.scaler.unscale_(self.opt)
        torch.nn.utils.clip_grad_norm_(self.wide, 1.0)
        self.scaler.step(self.opt)
        self.scaler.update()
        if self.narrow:
            torch._foreach_copy_(self.narrow, self.wide)


def torchao_steps(model: Model) -> dict[str, Work]:
    """Each after a clip, with no scaler."""
    from torchao.optim import AdamW8bit, _AdamW

    def work(make: Callable[..., Any]) -> Work:
        weights = parameters(model)
        opt = make(weights, bf16_stochastic_round=True)
        return lambda: (torch.nn.utils.clip_grad_norm_(weights, 1.0), opt.step())

    return {"torchao stochastic": work(_AdamW), "torchao 8-bit": work(AdamW8bit)}


def from_cpp(library: Library, model: Model) -> Work:
    held = parameters(model)
    table = torch.tensor([[w.data_ptr(), w.grad.data_ptr(), w.numel()] for w in held])
    bf16 = held[0].dtype == torch.bfloat16
    arguments = (torch.get_num_threads(), table, len(held), bf16, SCALE)
    step = library.bind("step", library.call("open_model", *arguments, returns=ctypes.c_void_p))
    return lambda: (step(), held)


def show(times: dict[str, list[float]]) -> None:
    for name, seconds in times.items():
        rivals = [rival for rival in RIVALS.get(name, ["keel_torch"]) if rival in times]
        ratios = ", ".join(f"{rival} {speedup(times[rival], seconds):.2f}x" for rival in rivals)
        print(f"  {name:28}{statistics.median(seconds) * 1e3:9.3f} ms   {ratios}", flush=True)


def compare(model: Model, library: Library | None, rounds: int, torchao: bool) -> None:
    keel, peer = Keel(model), PyTorch(model)
    for _ in range(3):
        keel.step()
        peer.restore()
        peer.step()
    for ours, theirs, (start, _) in zip(keel.masters(), peer.wide, model, strict=True):
        require_close("PyTorch's update", theirs - start, ours - start, 1e-3)
    works: dict[str, Work] = {"keel_torch": keel.step, "PyTorch": peer.step}
    works["keel_torch int8"] = Keel(model, "int8").step
    if peer.narrow:
        works["keel_torch stochastic_int8"] = Keel(model, "stochastic_int8").step
    if library is not None:
        works["keel from C++"] = from_cpp(library, model)
    if torchao and peer.narrow:
        works |= {"keel_torch stochastic": Keel(model, "stochastic").step, **torchao_steps(model)}
    times = race({"restore": peer.restore, **works}, rounds, model[0][0].device.type)
    del times["restore"]
    show(times)


def python_share(library: Library, rounds: int) -> None:
    """What a step of small tensors takes beyond C++'s, while the gradients move."""
    model = [(torch.randn(8, 8).bfloat16(), torch.randn(8, 8).bfloat16()) for _ in range(500)]
    keel = Keel(model)
    spare = [grad.clone() for _, grad in model]

    def move() -> None:
        for i, weights in enumerate(keel.weights):
            weights.grad, spare[i] = spare[i], weights.grad

    times = race({"move": move, "ours": keel.step, "C++": from_cpp(library, model)}, 10 * rounds)
    ours, native = (statistics.median(times[name]) * 1e6 / len(model) for name in ("ours", "C++"))
    print(f"500 small tensors: {ours:.2f} us each, of which Python's share is {ours - native:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", help="of keel's step from C++")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--random", type=int, metavar="N", help="the last N shapes, with no download"
    )
    parser.add_argument("--torchao", action="store_true")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if options.torchao and importlib.util.find_spec("torchao") is None:
        parser.error("--torchao needs that package")
    keep_freed_memory()
    library = Library(options.library) if options.library else None
    if options.random:
        model = [(torch.randn(s) * 0.02, torch.randn(s)) for s in SHAPES[-options.random :]]
    else:
        model = real_model()
    print(f"PyTorch {torch.__version__}, {options.device}. Each ratio is a speed over its row's.")
    for threads in options.threads:
        torch.set_num_threads(threads)
        for dtype in (torch.bfloat16, torch.float32):
            print(f"{dtype}, {len(model)} tensors, {threads} thread(s)", flush=True)
            typed = [(w.to(options.device, dtype), g.to(options.device, dtype)) for w, g in model]
            with torch.no_grad():
                compare(typed, library, options.rounds, options.torchao)
        if library is not None:
            python_share(library, options.rounds)


if __name__ == "__main__":
    main()

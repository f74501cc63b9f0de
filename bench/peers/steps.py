"""A whole step on bf16 weights and gradients: unscale, check, clip, AdamW and narrow."""

import argparse
import ctypes
import itertools
import statistics
from typing import Any

import torch
from harness import DEVICES, Library, Work, keep_freed_memory, race, require_close, speedup

STORAGES = ("remainder", "stochastic", "quadratic")  # The last is StochasticState's generator.
SCALE = 1024.0
LR, BETA1, BETA2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-8, 0.01


class Keel:
    def __init__(self, library: Library, state: str, weights: Any, grads: Any) -> None:
        self.library, self.weights = library, library.share(weights.clone())
        model = (self.weights, grads, grads.numel(), SCALE)
        self.handle = library.call(
            "open", state, torch.get_num_threads(), *model, returns=ctypes.c_void_p
        )
        self.step = library.bind("step", self.handle)

    def __del__(self) -> None:
        self.library.call("close", self.handle)

    def same_bytes(self) -> None:
        self.library.call("same_bytes", self.handle)

    def state(self) -> list[Any]:
        arrays = [torch.empty(self.weights.numel()) for _ in range(2)]
        for moments, array in enumerate(arrays):
            self.library.call("read", self.handle, moments, array)
        return arrays


class Peer:
    def __init__(self, weights: Any, grads: Any) -> None:
        self.weights, self.grads = weights.clone(), grads
        self.master = torch.nn.Parameter(weights.float())
        self.optimizer: Any = None

    def step(self) -> None:
        raise NotImplementedError

    def state(self) -> list[Any]:
        return [self.master.cpu(), self.optimizer.state[self.master]["exp_avg"].cpu()]


class PyTorch(Peer):
    """GradScaler, clip_grad_norm_ and fused AdamW on fp32 masters."""

    def __init__(self, weights: Any, grads: Any) -> None:
        super().__init__(weights, grads)
        self.master.grad = grads.float()
        self.optimizer = torch.optim.AdamW([self.master], LR, weight_decay=DECAY, fused=True)
        self.scaler = torch.amp.GradScaler(grads.device.type, init_scale=SCALE)
        self.scaler.scale(torch.zeros((), device=grads.device))

    def step(self) -> None:
        self.master.grad.copy_(self.grads)
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_([self.master], 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.weights.copy_(self.master)


class DeepSpeed(Peer):
    """CPUAdam, with the passes that ZeRO-Offload puts around it."""

    def __init__(self, weights: Any, grads: Any) -> None:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        super().__init__(weights, grads)
        self.master.grad = grads.float()
        self.optimizer = DeepSpeedCPUAdam([self.master], LR, weight_decay=DECAY)

    def step(self) -> None:
        wide = self.master.grad.copy_(self.grads)
        norm = wide.dot(wide).sqrt() / SCALE
        if norm.isfinite():
            wide.mul_((1 / (norm + 1e-6)).clamp(max=1) / SCALE)
            self.optimizer.step()
            self.weights.copy_(self.master)


def whole_step(weights: Any, grads: Any, master: Any, first: Any, second: Any, step: Any) -> None:
    norm = grads.float().square().sum().sqrt() / SCALE
    sound = norm.isfinite()
    grad = grads.float() * ((1 / (norm + 1e-6)).clamp(max=1) / SCALE)
    step.add_(sound)
    new_first = BETA1 * first + (1 - BETA1) * grad
    new_second = BETA2 * second + (1 - BETA2) * grad * grad
    # Scalars are tensors of their own, or their powers would be taken again for every element.
    size, correction = torch.stack([LR / (1 - BETA1**step), (1 - BETA2**step).rsqrt()]).float()
    change = size * new_first / (new_second.sqrt() * correction + EPS)
    master.copy_(torch.where(sound, master * (1 - LR * DECAY) - change, master))
    first.copy_(torch.where(sound, new_first, first))
    second.copy_(torch.where(sound, new_second, second))
    weights.copy_(master)


class Compiled(Peer):
    """The same step, written for torch.compile to fuse."""

    def __init__(self, weights: Any, grads: Any) -> None:
        from torch._inductor.utils import run_and_get_code

        super().__init__(weights, grads)
        self.master = self.master.detach()
        self.moments = [torch.zeros_like(self.master) for _ in range(2)]
        self.count = torch.zeros((), dtype=torch.float64)
        torch.compiler.reset()
        self.function = torch.compile(whole_step, fullgraph=True, dynamic=False)
        self.grads = torch.full_like(grads, torch.nan)  # So that compiling takes no step.
        code = "".join(run_and_get_code(self.step)[1])
        self.grads = grads
        vectorised = code.count("Vectorized<at::BFloat16>::loadu") >= 2 and ".sqrt()" in code
        if not vectorised:
            raise SystemExit("torch.compile did not vectorise both passes over the gradients")

    def step(self) -> None:
        self.function(self.weights, self.grads, self.master, *self.moments, self.count)

    def state(self) -> list[Any]:
        return [self.master, self.moments[0]]


def check_same_results(rivals: dict[str, Keel | Peer], start: Any, grads: Any) -> None:
    for _ in range(3):
        grads.normal_()
        for rival in rivals.values():
            rival.step()
    master, moment = rivals["keel"].state()
    start = start.cpu().float()
    for name, rival in rivals.items():
        other_master, other_moment = rival.state()
        # The moments show the clip. Peers sum its norm in fp32, which loses digits at this size.
        require_close(f"{name}'s first moment", other_moment, moment, 0.02)
        tolerance = 0.05 if name.endswith(("stochastic", "quadratic")) else 1e-4
        require_close(f"{name}'s update", other_master - start, master - start, tolerance)
        require_close(f"{name}'s weights", rival.weights.cpu(), other_master.bfloat16(), 1e-4)


def compare(library: Library, count: int, rounds: int) -> None:
    device = library.device
    on_cpu = device == "cpu" and not library.managed
    torch.manual_seed(1)
    weights = (torch.randn(count, device=device) * 0.02).bfloat16()
    grads = library.share(torch.randn(count, device=device).bfloat16())
    keel = Keel(library, "fp32", weights, grads)
    ours = {"keel": keel}
    ours |= {f"keel {s}": Keel(library, s, weights, grads) for s in STORAGES}
    peers: dict[str, Peer] = {"PyTorch": PyTorch(weights, grads)}
    if on_cpu:
        peers |= {"DeepSpeed": DeepSpeed(weights, grads), "torch.compile": Compiled(weights, grads)}
    rivals: dict[str, Keel | Peer] = {**ours, **peers}
    check_same_results(rivals, weights, grads)

    works: dict[str, Work] = {name: rival.step for name, rival in rivals.items()}
    if on_cpu:
        works["same bytes"] = keel.same_bytes
    times = race(works, rounds, device)
    print(f"{'':16}{'ms':>8}", *(f"{name:>16}" for name in ours))
    for name, seconds in times.items():
        ratios = (f"{speedup(times[own], seconds):15.2f}x" for own in ours)
        print(f"{name:16}{statistics.median(seconds) * 1e3:8.3f}", *ratios, flush=True)
    if device == "cuda" and (target := 1.6 if count >= 124e6 else 3 if count == 2e6 else 0):
        verdict = "meets" if speedup(times["keel"], times["PyTorch"]) >= target else "MISSES"
        print(f"keel {verdict} its target of {target}x PyTorch", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--parameters", type=float, nargs="+", default=[64 << 20])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    keep_freed_memory()
    library = Library(options.library, options.device)
    for threads, count in itertools.product(options.threads, map(int, options.parameters)):
        torch.set_num_threads(threads)
        setting = f"{options.device}, {threads} thread(s), {count} parameters"
        print(f"PyTorch {torch.__version__}, {setting}", flush=True)
        with torch.no_grad():
            compare(library, count, options.rounds)


if __name__ == "__main__":
    main()

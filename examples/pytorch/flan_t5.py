"""Fine-tunes flan-t5-small in fp16, in which its forward pass overflows.

Under PyTorch's scaler the run only lowers its scale. keel names the module at fault, and with a few
modules kept in fp32 the loss follows fp32's. The exit status is 1 if it does not.
"""

import argparse
import calendar
import random
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import keel_torch
import torch
from cpu_fp16 import QuickProducts
from matplotlib.figure import Figure
from torch.func import functional_call
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

MODEL = "google/flan-t5-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RATE = 1e-4


@dataclass
class Curve:
    losses: list[float] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)


def load_model() -> Any:
    """Dropout is off, so that runs differ only in their precision."""
    return AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(DEVICE).eval()


def make_batches(count: int, size: int = 8) -> list[Any]:
    """The task is to rewrite dates."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    draw, batches = random.Random(1).randint, []
    for _ in range(count):
        dates = [(draw(1900, 2099), draw(1, 12), draw(1, 28)) for _ in range(size)]
        texts = [f"Rewrite the date: {calendar.month_name[m]} {d}, {y}" for y, m, d in dates]
        targets = [f"year {y}, month {m}, day {d}" for y, m, d in dates]
        batch = tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        batches.append(batch.to(DEVICE))
    return batches


def rounded_weights(model: Any) -> dict[str, Any]:
    return {name: w + (w.half().float() - w).detach() for name, w in model.named_parameters()}


def with_pytorch(batches: list[Any], fp16: bool, rounded: bool = False) -> Curve:
    """With `rounded`, it starts from fp16 weights and its passes read those, as in a half model."""
    model, curve = load_model(), Curve()
    if rounded:
        model.half().float()
    opt = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=fp16)
    for batch in batches:
        with torch.autocast(DEVICE, torch.float16, enabled=fp16):
            loss = functional_call(
                model, rounded_weights(model) if rounded else {}, (), {**batch}
            ).loss
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        curve.losses.append(loss.item())
        curve.scales.append(scaler.get_scale())
    return curve


def diagnose(batch: Any) -> None:
    model = load_model()
    opt = keel_torch.AdamW(model.named_parameters(), lr=RATE, max_grad_norm=1, loss_scale="dynamic")
    keel_torch.watch(model, opt)
    with torch.autocast(DEVICE, torch.float16):
        loss = model(**batch).loss
    opt.backward(loss)
    opt.step()
    print(opt.report())


def with_keel(batches: list[Any], half: bool) -> Curve:
    model, curve, batch = load_model(), Curve(), batches[0]
    if half:
        model.half()
    # [cure]
    misfits = keel_torch.audit_fp16(model, lambda: model(**batch).loss)
    keel_torch.keep_in_fp32(model, misfits)
    # [end]
    print(*misfits, sep="\n")
    opt = keel_torch.AdamW(model.named_parameters(), lr=RATE, max_grad_norm=1, loss_scale="dynamic")
    while len(curve.losses) < len(batches):
        # A batch that overflows runs again, so that all runs learn from the same ones.
        with torch.autocast(DEVICE, torch.float16, enabled=not half):
            loss = model(**batches[len(curve.losses)]).loss
        opt.backward(loss)
        opt.step()
        opt.zero_grad()
        if opt.report().applied:
            curve.losses.append(loss.item())
            curve.scales.append(opt.get_scale())
    return curve


def plot(exact: Curve, collapsed: Curve, cured: Curve, path: str) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    losses, scales = figure.subplots(1, 2)
    steps = range(1, len(exact.losses) + 1)
    losses.plot(steps, exact.losses, color="0.75", linewidth=5, label="fp32")
    for curve, label in ((cured, "fp16, keel"), (collapsed, "fp16, PyTorch's scaler")):
        losses.plot(steps, curve.losses, label=label + (" (NaN)" if curve is collapsed else ""))
        scales.plot(steps, curve.scales, label=label)
    scales.set_yscale("log", base=2)
    for axes, name in ((losses, "loss"), (scales, "loss scale")):
        axes.set(xlabel="step", ylabel=name)
        axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--half", action="store_true", help="fp16 weights, in place of autocast")
    parser.add_argument("--plot", default="flan-t5.png", metavar="FILE")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error(f"--steps must be at least 2, but is {options.steps}")
    batches = make_batches(options.steps)
    exact = with_pytorch(batches, fp16=False, rounded=options.half)
    with QuickProducts() if DEVICE == "cpu" else nullcontext():
        collapsed = with_pytorch(batches, fp16=True)
        print(f"PyTorch's scaler: loss {collapsed.losses[-1]}, scale {collapsed.scales[-1]}")
        diagnose(batches[0])
        cured = with_keel(batches, options.half)
    gap = max(abs(a / b - 1) for a, b in zip(cured.losses, exact.losses, strict=True))
    for name, curve in (("fp32", exact), ("fp16 with keel", cured)):
        print(f"{name}: loss {curve.losses[0]:.4f} -> {curve.losses[-1]:.4f}")
    plot(exact, collapsed, cured, options.plot)
    print(f"The largest gap at any step is {gap:.2%}. The plot is in {options.plot}.")
    if not (gap < 0.02 and cured.losses[-1] < cured.losses[0]):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

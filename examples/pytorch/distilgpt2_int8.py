"""Fine-tunes distilgpt2 on a text, with bf16 weights, under fp32 state and under 8-bit state.

The exit status is 1 if an 8-bit run's loss on held-out text is over 1.5% above fp32 state's.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import keel_torch
import torch
from torch import Tensor
from torch.func import functional_call
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH, BATCH, RATE = 64, 2, 1e-4


class Outcome(NamedTuple):
    before: float
    training: float
    held_out: float
    state_bytes: int
    parameters: int


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    """Many CPUs' bf16 products are very slow, so there they run on the weights' fp32 values."""
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    weights = {name: parameter.to(dtype) for name, parameter in model.named_parameters()}
    loss: Tensor = functional_call(model, weights, tokens, {"labels": tokens}).loss
    return loss


@torch.no_grad()
def mean_loss(model: Any, rows: Tensor) -> float:
    return statistics.mean(loss_of(model, row[None]).item() for row in rows)


def fine_tune(state: Any, rows: Tensor, steps: int, seed: int) -> Outcome:
    """Every tenth row is held out. Dropout is off, so that runs differ only in their state."""
    held_out, training = rows[::10], rows[torch.arange(len(rows)) % 10 > 0]
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE, torch.bfloat16).eval()
    opt = keel_torch.AdamW(model.named_parameters(), RATE, max_grad_norm=1, state=state, seed=seed)
    schedule = torch.optim.lr_scheduler.LinearLR(opt, 1, 0, steps)
    draw = torch.Generator().manual_seed(seed)
    before, losses = mean_loss(model, held_out), []
    for picks in torch.randint(len(training), (steps, BATCH), generator=draw):
        opt.backward(loss_of(model, training[picks]))
        opt.step()
        opt.zero_grad()
        schedule.step()
        losses.append(opt.report().loss or torch.nan)
    return Outcome(
        before,
        statistics.mean(losses[-20:]),
        mean_loss(model, held_out),
        sum(array.nbytes for arrays in opt.state.values() for array in arrays.values()),
        sum(parameter.numel() for parameter in model.parameters()),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="at least 640 tokens of English")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(options.text.read_text().split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=DEVICE)
    if len(tokens) < 10 * LENGTH or options.steps < 1:
        parser.error(f"{len(tokens)} tokens and {options.steps} steps are too few")
    rows = tokens.unfold(0, LENGTH, LENGTH)

    ends = {}
    for state in ("fp32", "int8", "stochastic_int8"):
        run = fine_tune(state, rows, options.steps, options.seed)
        ends[state] = run.held_out
        print(
            f"{state:16}held-out loss {run.before:.4f} -> {run.held_out:.4f}, last 20 steps "
            f"{run.training:.4f}, state {run.state_bytes / 1e6:.0f} MB "
            f"({run.state_bytes / run.parameters:.3f} bytes a parameter)",
            flush=True,
        )
    return 0 if all(loss <= 1.015 * ends["fp32"] for loss in ends.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())

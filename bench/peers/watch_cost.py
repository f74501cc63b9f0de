"""What `watch` adds to a whole training step of flan-t5-small."""

import argparse
import statistics
from typing import Any

import keel_torch
import torch
from harness import Work, keep_freed_memory, race, speedup
from transformers import AutoModelForSeq2SeqLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    keep_freed_memory()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    opt = keel_torch.AdamW(model.to(device).train().named_parameters(), lr=1e-5, max_grad_norm=1)

    def compare(samples: int, length: int, bf16: bool) -> None:
        tokens = torch.randint(1000, (samples, length), device=device)

        def step() -> None:
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                loss = model(tokens, labels=tokens).loss
            opt.backward(loss)
            opt.step()
            opt.zero_grad()

        watches: list[keel_torch.Watch] = []
        rivals: dict[str, Work] = {
            "plain": step,
            "start": lambda: watches.append(keel_torch.watch(model, opt)),
            "watched": step,
            "stop": lambda: watches.pop().remove(),
        }
        times = race(rivals, options.rounds, device)
        cost, plain = (
            speedup(times["plain"], times["watched"]) - 1,
            statistics.median(times["plain"]),
        )
        name = "bf16 autocast" if bf16 else "fp32"
        print(
            f"{samples} x {length} tokens, {name}: {cost:+.1%} of {plain * 1e3:.0f} ms", flush=True
        )

    for samples, length in ((2, 16), (8, 64)):
        for bf16 in (False, True):
            compare(samples, length, bf16)


if __name__ == "__main__":
    main()

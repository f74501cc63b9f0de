"""train_gpt's final loss in fp8, in MXFP8 and with 8-bit state, beside bf16's with fp32 state.

Flags that this script does not know go to train_gpt, such as --width 256 or --global-batch 32.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

ENGLISH = Path(__file__).resolve().parents[1] / "data/english.txt"
TARGET = 0.015
RECIPES = {
    "bf16": ["--precision", "bf16"],
    "fp8": ["--precision", "fp8"],
    "mxfp8": ["--precision", "mxfp8"],
    "int8 state": ["--precision", "bf16", "--state", "int8"],
}


@dataclass(frozen=True)
class Outcome:
    loss: float
    skips: int
    causes: Counter[str]


def train(options: argparse.Namespace, flags: list[str], recipe: str, seed: int) -> Outcome:
    """One run. Its loss is the mean over the last tenth of the steps."""
    threads = max(1, (os.cpu_count() or 1) // options.jobs)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        command = [options.programs / "train_gpt", "--text", options.text, "--log", log]
        command += ["--device", options.device, "--steps", options.steps, "--seed", seed]
        done = subprocess.run(
            [*map(str, command), *flags, *RECIPES[recipe]],
            env={"OMP_NUM_THREADS": str(threads), **os.environ},
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            sys.exit(f"{recipe}, seed {seed}, ended with status {done.returncode}:\n{done.stderr}")
        steps = [json.loads(line) for line in log.read_text().splitlines()]
    outcome = Outcome(
        statistics.mean(float(step["loss"]) for step in steps[len(steps) * 9 // 10 :]),
        sum(not step["applied"] for step in steps),
        Counter(step["cause"] for step in steps if "cause" in step),
    )
    causes = "".join(f", {count} {cause}" for cause, count in outcome.causes.items())
    line = f"{recipe}, seed {seed}: loss {outcome.loss:.4f}, {outcome.skips} skipped{causes}\n"
    print(line, end="", flush=True)
    return outcome


def read_options() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("programs", type=Path, help="the folder of train_gpt")
    parser.add_argument("--text", type=Path, default=ENGLISH)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time (1)")
    parser.add_argument("--seeds", type=int, default=3, help="(3)")
    parser.add_argument("--steps", type=int, default=1000, help="(1000)")
    options, flags = parser.parse_known_args()
    for name in ("jobs", "seeds", "steps"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1, but is {getattr(options, name)}")
    if not (options.programs / "train_gpt").is_file():
        parser.error(f"there is no train_gpt in '{options.programs}'")
    return options, flags


def main() -> None:
    options, flags = read_options()
    seeds = range(1, options.seeds + 1)
    runs = list(product(seeds, RECIPES))
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(lambda run: train(options, flags, run[1], run[0]), runs)
        losses = {run: outcome.loss for run, outcome in zip(runs, outcomes, strict=True)}

    means = {name: statistics.mean(losses[seed, name] for seed in seeds) for name in RECIPES}
    gaps = {name: mean / means["bf16"] - 1 for name, mean in means.items()}
    print("\nFinal loss and its gap to bf16, for each seed and for their mean:")
    for name in RECIPES:
        each = [
            (losses[seed, name], losses[seed, name] / losses[seed, "bf16"] - 1) for seed in seeds
        ]
        cells = [f"{loss:.4f} ({gap:+.2%})" for loss, gap in [*each, (means[name], gaps[name])]]
        print(f"{name:10}  {'  '.join(cells[:-1])}  mean {cells[-1]}")
    if missed := [name for name, gap in gaps.items() if not abs(gap) <= TARGET]:
        sys.exit(f"Not within {TARGET:.1%} of bf16: {', '.join(missed)}")


if __name__ == "__main__":
    main()

"""How many steps train_gpt needs with Muon to reach AdamW's final loss, each at its best rate.

Every run has the whole schedule of its own length. Flags that this script does not know go to
train_gpt.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEEDS = (1, 2, 3)
LAST = 20


def final_loss(optimizer, steps, rate, seed):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        command = [options.program, "--log", log, "--optimizer", optimizer, *flags]
        command += ["--steps", steps, "--lr", rate, "--seed", seed]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        subprocess.run([*map(str, command)], env=environment, check=True, capture_output=True)
        lines = log.read_text().splitlines()[-LAST:]
    return statistics.mean(json.loads(line)["loss"] for line in lines)


def at_best_rate(optimizer, steps, rate):
    """Doubles or halves the rate until the mean loss over the seeds rises on both sides."""
    tried = {}
    while untried := [r for r in (rate / 2, rate, 2 * rate) if r not in tried]:
        runs = {
            r: [pool.submit(final_loss, optimizer, steps, r, s) for s in SEEDS] for r in untried
        }
        tried |= {r: [run.result() for run in each] for r, each in runs.items()}
        rate = min(tried, key=lambda r: statistics.mean(tried[r]))
    mean = statistics.mean(tried[rate])
    each = ", ".join(f"{loss:.3f}" for loss in tried[rate])
    print(f"{optimizer:5} {steps:5} steps, rate {rate:g}: {each}; mean {mean:.3f}", flush=True)
    return mean, rate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("program")
    parser.add_argument("--steps", type=int, default=200, help="AdamW's (200)")
    options, flags = parser.parse_known_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        target, best = at_best_rate("adamw", options.steps, 0.006)
        for eighths in (8, 6, 5, 4, 3, 2):
            loss, best = at_best_rate("muon", options.steps * eighths // 8, best)
            if loss > target:
                break

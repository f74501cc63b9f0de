"""Many-seed runs of train_gpt.

Usage: gpt.py TRAIN_GPT TEXT scales|healthy|states
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def train(*flags):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        command = [sys.argv[1], "--text", sys.argv[2], "--global-batch", 4, "--log", log, *flags]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return [json.loads(line) for line in log.read_text().splitlines()]


def skips(steps):
    return sum(not step["applied"] for step in steps)


def scales():
    ends = {"dynamic": [], "headroom": []}
    for seed in range(101, 106):
        skipped = {}
        for scale, losses in ends.items():
            steps = train(
                "--steps", 2000, "--seed", seed, "--scale", scale, "--initial-scale", 65536
            )
            skipped[scale] = skips(steps)
            losses.append(statistics.mean(step["loss"] for step in steps[-200:]))
            print(
                f"seed {seed} {scale}: {skipped[scale]} skips, final loss {losses[-1]:.4f}",
                flush=True,
            )
        assert skipped["headroom"] <= skipped["dynamic"] + 2
    means = {scale: statistics.mean(losses) for scale, losses in ends.items()}
    print(f"mean final loss: {means}")
    assert abs(means["headroom"] / means["dynamic"] - 1) < 0.01

    for scale in ends:
        high = train("--steps", 40, "--scale", scale, "--initial-scale", 2**32)
        low = train("--steps", 50, "--scale", scale, "--initial-scale", 1)
        first = next(step["step"] for step in high if step["applied"])
        top = max(low, key=lambda step: step["loss_scale"])
        climb = f"{top['loss_scale']} at step {top['step']}"
        print(f"{scale}: {first - 1} skips from 2^32; from 1, {climb}")
        assert scale == "dynamic" or (first <= 5 and top["loss_scale"] >= 1024)


def healthy():
    runs = [train("--steps", 400, "--seed", seed, "--recover") for seed in range(1001, 1021)]
    causes = [step["cause"] for steps in runs for step in steps if "cause" in step]
    rollbacks = sum(step.get("action") == "roll_back" for steps in runs for step in steps)
    counts = {cause: causes.count(cause) for cause in set(causes)}
    print(f"{len(runs)} runs of 400 steps: {rollbacks} rollbacks; causes: {counts}")
    assert rollbacks == 0


def states():
    means = {}
    for state in ("fp32", "remainder", "stochastic"):
        flags = ["--steps", 1000, "--precision", "bf16", "--state", state, "--seed"]
        runs = [train(*flags, seed) for seed in (1, 2, 3)]
        ends = [statistics.mean(step["loss"] for step in steps[-100:]) for steps in runs]
        means[state] = statistics.mean(ends)
        gap = means[state] / means["fp32"] - 1
        print(f"{state}: {', '.join(f'{end:.4f}' for end in ends)}; mean {gap:+.2%}", flush=True)
        assert abs(gap) < 0.01


if __name__ == "__main__":
    globals()[sys.argv[3]]()

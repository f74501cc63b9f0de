"""Holds what a CUDA simulator counts in one step against keel's limits.

Usage: check_counts.py SIMULATOR STEP_TRAFFIC_PROGRAM
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

BYTES = {"fp32": 30, "remainder": 28, "stochastic": 16}
PHASES = {
    "keel statistics": "stats_kernel",
    "keel decide": "decide_kernel",
    "keel update": "DecidedUpdate",
}


def count_step(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "counts.json")
        command = [sys.argv[1], "--report", report, sys.argv[2], *map(str, arguments)]
        subprocess.run(command, check=True)
        ranges = json.loads(report.read_text())["ranges"]
    for phase, kernel in PHASES.items():
        (name,) = ranges[phase]["kernels"]
        assert kernel in name, (phase, name)
    return ranges["profiler"]


def check(state, tensors, each, zeroing=False):
    step = count_step(state, tensors, each, int(zeroing))
    elements = tensors * each
    moved = (step["global_bytes_read"] + step["global_bytes_written"]) / elements
    stats, update = (
        sum(k["thread_instructions"] for name, k in step["kernels"].items() if part in name)
        / elements
        for part in ("stats_kernel", "elementwise_kernel")
    )
    print(
        f"{state:10} {tensors:4} x {each:7}, zeroing {zeroing!s:5}: {moved:.2f} bytes a parameter "
        f"({32 * step['sectors'] / elements:.2f} in sectors), {step['vector16_share']:.1%} in "
        f"16-byte accesses, {stats:.1f} + {update:.1f} instructions"
    )
    needed = BYTES[state] + 2 * zeroing
    assert needed <= moved <= needed + min(0.5, 0.02 * needed), moved
    assert step["launches"] <= 3, step["launches"]
    assert step["host_syncs"] == 0, step["host_syncs"]
    assert not step["allocations"], step["allocations"]
    assert step["local_bytes"] == 0, step["local_bytes"]
    assert 0 < stats < 10, stats
    if each % 256 == 0:
        assert 32 * step["sectors"] / elements <= needed + (0.02 * needed if tensors == 1 else 1), (
            step["sectors"]
        )
        assert step["vector16_share"] > 0.99, step["vector16_share"]
        assert 0 < update < 100, update


if __name__ == "__main__":
    for storage in BYTES:
        check(storage, 1, 1 << 20)
        check(storage, 500, 2048, zeroing=True)
    check("fp32", 500, 2001)
    check("fp32", 1000, 1000)

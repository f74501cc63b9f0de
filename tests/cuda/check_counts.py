"""Holds what a CUDA simulator counts in one step against keel's limits.

Usage: check_counts.py SIMULATOR STEP_TRAFFIC_PROGRAM
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def count_step(simulator, program, tensors, each, zeroing):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "counts.json")
        arguments = [str(tensors), str(each), str(int(zeroing))]
        subprocess.run([simulator, "--report", report, program, *arguments], check=True)
        return json.loads(report.read_text())["ranges"]["profiler"]


def check(simulator, program, tensors, each, zeroing):
    step = count_step(simulator, program, tensors, each, zeroing)
    elements = tensors * each
    (stats,) = (counts for name, counts in step["kernels"].items() if "stats" in name)
    moved = (step["global_bytes_read"] + step["global_bytes_written"]) / elements
    instructions = stats["thread_instructions"] / elements
    print(
        f"{tensors:5} x {each:8}, zeroing {zeroing!s:5}: {moved:.2f} bytes a parameter, "
        f"{step['launches']} launches, {instructions:.2f} instructions an element in statistics, "
        f"{step['vector16_share']:.1%} in 16-byte accesses, {step['coalescing']:.1%} coalesced"
    )
    needed = 32 if zeroing else 30
    assert needed <= moved <= needed + 0.5, moved
    assert step["launches"] <= 3, step["launches"]
    assert step["host_syncs"] == 0, step["host_syncs"]
    assert not step["allocations"], step["allocations"]
    assert step["local_bytes"] == 0, step["local_bytes"]
    assert instructions < 10, instructions


if __name__ == "__main__":
    for shape in [(1, 2_000_000), (1000, 2048), (1000, 2001), (1000, 1000)]:
        for zero_grads in (False, True):
            check(sys.argv[1], sys.argv[2], *shape, zero_grads)

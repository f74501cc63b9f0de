"""Holds what a CUDA simulator counts in one step against keel's limits.

Usage: check_counts.py SIMULATOR STEP_TRAFFIC_PROGRAM
"""

import re
import sys

from simulator import count_ranges

BYTES = {"fp32": 30, "remainder": 28, "stochastic": 16}
H100_SMS, H100_WARPS = 132, 2640
PHASES = {
    "keel statistics": "stats_kernel",
    "keel decide": "decide_kernel",
    "keel update": "Update",
}


def count_step(sms, *arguments):
    ranges = count_ranges(sys.argv[1], "--sms", sms, sys.argv[2], *arguments)
    for phase, kernel in PHASES.items():
        (name,) = ranges[phase]["kernels"]
        assert kernel in name, (phase, name)
    return ranges["profiler"]


def measure(sms, state, tensors, each, zeroing=False):
    step = count_step(sms, state, tensors, each, int(zeroing))
    elements = tensors * each
    moved = (step["global_bytes_read"] + step["global_bytes_written"]) / elements
    sectors = 32 * step["sectors"] / elements
    stats, update = (
        sum(k["thread_instructions"] for name, k in step["kernels"].items() if part in name)
        / elements
        for part in ("stats_kernel", "elementwise_kernel")
    )
    print(
        f"{sms:3} SMs, {state:10} {tensors:4} x {each:7}, zeroing {zeroing!s:5}: {moved:.2f} bytes "
        f"a parameter ({sectors:.2f} in sectors), {step['vector16_share']:.1%} in "
        f"16-byte accesses, {stats:.1f} + {update:.1f} instructions"
    )
    assert step["launches"] <= (5 if "fp8" in state else 3), step["launches"]
    assert step["host_syncs"] == 0, step["host_syncs"]
    assert not step["allocations"], step["allocations"]
    assert step["local_bytes"] == 0, step["local_bytes"]
    return step, moved, sectors, stats, update


def check_large(state, tensors, each, zeroing=False):
    """One SM with a million parameters has as much to do as an H100's with 138 million."""
    step, moved, sectors, stats, update = measure(1, state, tensors, each, zeroing)
    needed = BYTES[state] + 2 * zeroing
    assert needed <= moved <= needed + min(0.5, 0.02 * needed), moved
    assert 0 < stats < 10, stats
    if each % 256 == 0:
        assert sectors <= needed + (0.02 * needed if tensors == 1 else 1), sectors
        assert step["vector16_share"] > 0.99, step["vector16_share"]
        # In PTX, which spells out each root and quotient. Unaligned tiles would take over 150.
        assert 0 < update < 120, update
    assert sectors <= 34 and step["vector16_share"] >= 0.9


def check_small(tensors, each):
    """A million parameters on an H100, where each warp reads its settings for a single tile."""
    step, _, sectors, _, _ = measure(H100_SMS, "fp32", tensors, each)
    assert sectors <= 34 and step["vector16_share"] >= 0.9
    (shape,) = next(k["shapes"] for name, k in step["kernels"].items() if "elementwise" in name)
    blocks, threads = map(int, re.match(r"grid=(\d+)\S* block=(\d+)", shape).groups())
    assert blocks * threads // 32 >= H100_WARPS, shape


if __name__ == "__main__":
    for storage in BYTES:
        check_large(storage, 1, 1 << 20)
        check_large(storage, 500, 2048, zeroing=True)
    for odd in ((500, 2001), (1000, 1000)):
        check_large("fp32", *odd)
        check_small(*odd)
    check_small(1, 1 << 20)

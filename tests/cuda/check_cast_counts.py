"""Holds what a CUDA simulator counts in the scaled casts against keel's limits.

Usage: check_cast_counts.py SIMULATOR CUDA_TESTS
"""

import sys

from simulator import count_ranges

ELEMENTS = 256 * 512

# In cast_device_test.cu, the bytes for each element of the source and of one quantized copy, and
# how often the source is read for one copy and for two.
CASTS = {
    "current": (2, 1, 2, 2),
    "delayed": (2, 1, 1, 1),
    "rows": (2, 1, 1, 2),
    "blocks": (2, 1 + 4 / 128, 1, 1),
    "mxfp8": (4, 1 + 1 / 32, 1, 1),
    "nvfp4": (4, 1 / 2 + 1 / 16, 2, 2),
}


# Scales that are read more than once, in bytes for each element. For two copies, each tile of 128
# columns raises its rows' scales and later reads them. An inverse reads an fp32 scale for each 64.
SCALES_AGAIN = {"rows 2": 2 * 2 * 4 / 128, "rows inverse": 4 / 64, "blocks inverse": 4 / 128}


def check(name, counts, read, written, passes):
    reads = (counts["global_bytes_read"] / ELEMENTS - SCALES_AGAIN.get(name, 0)) / read
    writes = counts["global_bytes_written"] / (written * ELEMENTS)
    print(
        f"{name:16} input read {reads:.2f} times, output written {writes:.2f} times, "
        f"{counts['thread_instructions'] / ELEMENTS:5.1f} instructions an element"
    )
    assert passes <= reads <= passes + 0.02, reads
    assert 1 <= writes <= 1.05, writes
    assert counts["launches"] == passes, counts["launches"]
    assert counts["host_syncs"] == 0, counts["host_syncs"]
    assert not counts["allocations"], counts["allocations"]
    assert counts["local_bytes"] == 0, counts["local_bytes"]


if __name__ == "__main__":
    ranges = count_ranges(sys.argv[1], sys.argv[2], "casts only enqueue")
    for cast, (source, copy, once, twice) in CASTS.items():
        check(f"{cast} 1", ranges[f"{cast} 1"], source, copy, once)
        check(f"{cast} 2", ranges[f"{cast} 2"], source, 2 * copy, twice)
        check(f"{cast} inverse", ranges[f"{cast} inverse"], copy, source, 1)

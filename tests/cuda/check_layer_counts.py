"""Holds what a CUDA simulator counts in the layer kernels against keel's limits.

Usage: check_layer_counts.py SIMULATOR CUDA_LAYER_TESTS
"""

import sys

from simulator import count_ranges

HELD_COLUMNS = 8192

# In layer_traffic_test.cu, the bytes for each element of the inputs and of the output, the bytes
# for each column of the weights, and the number of fp32 column sums.
KERNELS = {
    "masked_softmax": (2 + 1, 2, 0, 0),
    "masked_softmax_backward": (2 + 2 + 1, 2, 0, 0),
    # These read the half of each row that they keep, and no flags.
    "documents": (2 / 2, 2, 0, 0),
    "window_backward": ((2 + 2) / 2, 2, 0, 0),
    "layer_norm": (4, 2, 4, 0),
    "layer_norm_backward": (4 + 2, 4, 2, 2),
    "rms_norm": (2, 2, 2, 0),
    "rms_norm_backward": (2 + 2, 2, 2, 1),
    "log_softmax": (2, 4, 0, 0),
    "log_softmax_backward": (4 + 4, 4, 0, 0),
    "cross_entropy": (2, 2, 0, 0),
    "z_loss": (2, 2, 0, 0),
}


def check(name, rows, cols, counts):
    inputs, output, weights, sums = KERNELS[name]
    elements = rows * cols
    held = cols <= HELD_COLUMNS
    # A team that holds its rows reads the weights once for four or eight of them, and writes its
    # column sums once. One that streams reads both again for each row.
    if held:
        side = (weights * rows / (8 if sums else 4) + 4 * sums * rows / 8) * cols
    else:
        side = (weights * (2 if sums else 1) + 4 * sums * (1 + 1 / 8)) * elements
    reads = (counts["global_bytes_read"] - side) / (inputs * elements)
    writes = counts["global_bytes_written"] / (output * elements)
    print(
        f"{name:24} {rows} x {cols:4}: inputs read {reads:.2f} times, "
        f"{counts['global_bytes_read'] / elements:5.2f} bytes an element read in all, "
        f"{counts['thread_instructions'] / elements:5.1f} instructions, "
        f"{counts['coalescing']:.1%} coalesced"
    )
    assert 1 <= reads <= (1 if held else 3) + 0.05, reads
    assert sums or writes <= 1.05, writes
    assert counts["host_syncs"] == 0, counts["host_syncs"]
    assert not counts["allocations"], counts["allocations"]
    assert counts["local_bytes"] == 0, counts["local_bytes"]


if __name__ == "__main__":
    ranges = count_ranges(sys.argv[1], sys.argv[2], "layer kernels only enqueue")
    for kernel in KERNELS:
        for width in (768, 8192, 9000):
            check(kernel, 8, width, ranges[f"{kernel} 8 {width}"])

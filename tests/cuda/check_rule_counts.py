"""Holds the counts of a step with a tensor pass and an average against their limits.

Usage: check_rule_counts.py SIMULATOR CUDA_RULE_TESTS
"""

import sys

from simulator import count_ranges

if __name__ == "__main__":
    ranges = count_ranges(sys.argv[1], "--sms", 1, sys.argv[2], "[traffic]")
    for rule in ("Lamb", "Muon"):
        assert ranges[rule]["host_syncs"] == 0 and not ranges[rule]["allocations"], rule
    lamb = ranges["Lamb"]
    moved = (lamb["global_bytes_read"] + lamb["global_bytes_written"]) / 512**2
    print(f"Lamb with an average: {moved:.2f} bytes a parameter")
    # AdamW's 30, 14 to read gradient, master and moments for the norms, and 8 for the average.
    assert 52 <= moved <= 52.5
    launches = ranges["Muon"]["launches"]
    print(f"Muon on two matrices: {launches} launches, besides cuBLAS's")
    assert launches == 3 + 2 * 12

"""Holds the step's compiled kernels against their limits: registers, spills and loads in flight.

Usage: check_kernels.py NVCC
"""

import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
NVCC = Path(sys.argv[1]).resolve()

# A part of a kernel's name: the most registers, and the fewest 16-byte loads in flight. A kernel is
# credited with its best path, and only the bare update has just one.
LIMITS = {
    "stats_kernel": (48, 4),
    "Update.*Fp32State": (96, 7),
    "Update.*RemainderState": (96, 7),
    "Update.*StochasticState": (96, 4),
}


def loads_in_flight(body):
    """The most 16-byte loads that any path issues before it uses one of them."""
    lines = [line.strip() for line in body.splitlines()]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}

    @cache
    def walk(at, pending):
        for i in range(at, len(lines)):
            registers = re.findall(r"%\w+", lines[i])
            if re.match(r"ld\.global\S*\.v4", lines[i]):
                return 1 + walk(i + 1, pending | frozenset(registers[:4]))
            if lines[i].startswith("mov") and pending.intersection(registers[1:]):
                pending |= {registers[0]}
            elif pending.intersection(registers[1:]) or lines[i].startswith(("ret", "st.")):
                return 0
            elif jump := re.search(r"bra\S*\s+(\S+);", lines[i]):
                target = labels[jump[1]]
                taken = walk(target, pending) if target > i else 0
                return max(taken, walk(i + 1, pending) if lines[i].startswith("@") else 0)
        return 0

    starts = (i for i, line in enumerate(lines) if re.match(r"ld\.global\S*\.v4", line))
    return max(walk(i, frozenset()) for i in starts)


def registers(ptx, name, architecture):
    command = [NVCC.with_name("ptxas"), "-v", f"-arch={architecture}", "-e", name, ptx]
    log = subprocess.run(command, cwd=ptx.parent, check=True, capture_output=True, text=True).stderr
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    return int(re.search(r"Used (\d+) registers", log)[1])


def main(folder):
    ptx = Path(folder, "step.ptx")
    flags = ["-std=c++20", "-arch=sm_80", "-DBARE_KERNELS", f"-I{HERE.parents[1] / 'include'}"]
    subprocess.run([NVCC, *flags, "-ptx", "-o", ptx, HERE / "step_traffic.cu"], check=True)
    bodies = dict(re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx.read_text(), re.DOTALL))
    for part, (most, fewest) in LIMITS.items():
        names = [name for name in bodies if re.search(part, name)]
        assert len(names) >= 2, (part, names)
        for name in names:
            counts = [registers(ptx, name, architecture) for architecture in ("sm_80", "sm_90")]
            loads = loads_in_flight(bodies[name])
            kind = "bare" if "DirectUpdate" in name else "step"
            print(f"{part}, {kind}: {counts} registers, no spills, {loads} loads in flight")
            assert max(counts) <= most and loads >= fewest


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)

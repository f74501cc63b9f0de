"""Holds the updates with 8-bit state or an fp8 copy against their limits, for sm_90.

Usage: check_narrow.py SIMULATOR PROGRAM_TO_BUILD NVCC NVDISASM
"""

import re
import sys
from pathlib import Path

from check_counts import measure
from check_kernels import ELEMENTS_IN_LOOP, HERE, SLOTS_FOR_A_BYTE
from machine_code import ROOT, assemble, count, disassemble, run

# The fewest bytes that a step can move for a parameter, and the most that it may.
BYTES = {
    "int8": (16.25, 16.5),
    "stochastic_int8": (12.25, 12.5),
    "fp8": (31, 31.2),
    "mxfp8": (31.03, 31.2),
}
# By how the weights are held: what the update alone moves, and the most instructions an element.
LOOPS = {"Remainder": (14.25, 86), "Stochastic": (10.25, 78)}


def check_loop(weights, kernel):
    """The loop for bf16 weights and gradients, which alone stores a slot's codes as 8 bytes."""
    loops = kernel.loops_through(r"STG\S*\.U16")
    loop = min((loop for loop in loops if count(loop, r"STG\S*\.64") == 2), key=len)
    moved, most = LOOPS[weights]
    instructions = len(loop) / ELEMENTS_IN_LOOP
    slots = sum(now.slots for now in loop) / ELEMENTS_IN_LOOP
    print(
        f"8 bits, {weights:10} {moved} bytes: {instructions:.1f} instructions an element in "
        f"{slots:.1f} slots, {slots / (moved * SLOTS_FOR_A_BYTE):.1%} of the budget"
    )
    assert instructions <= most and count(loop, "MUFU") == 2 * ELEMENTS_IN_LOOP
    assert count(loop, "CALL") == 0


if __name__ == "__main__":
    program, nvcc, nvdisasm = (Path(argument).resolve() for argument in sys.argv[2:])
    flags = ["-std=c++20", "-arch=compute_90", "-cudart=shared", "-DNARROW_KERNELS", "--keep"]
    flags += [f"--keep-dir={program.parent}", f"-I{ROOT / 'include'}", "-Xcompiler=-O0"]
    run(nvcc, *flags, "-o", program, HERE / "step_traffic.cu")
    for storage, (fewest, most) in BYTES.items():
        assert fewest <= measure(1, storage, 1, 1 << 20)[1] <= most
    cubin, registers = assemble(nvcc, program.parent / "step_traffic.ptx", "sm_90")
    checked = set()
    for name, kernel in disassemble(nvdisasm, cubin).items():
        if update := re.search(r"(Decided|Copying)Update.*?(Fp32|Remainder|Stochastic)State", name):
            print(f"{update[1]}Update, {update[2]}: {registers[name]} registers")
            if update[1] == "Decided":
                check_loop(update[2], kernel)
                checked.add(update[2])
    assert checked == set(LOOPS), checked

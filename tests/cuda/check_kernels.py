"""Holds the compiled kernels against their limits: registers, spills, loads and instructions.

Usage: check_kernels.py step|layers|casts|rules NVCC
       check_kernels.py instructions NVCC NVDISASM
"""

import re
import sys
import tempfile
from functools import cache
from pathlib import Path

from machine_code import assemble, count, disassemble, to_ptx

HERE = Path(__file__).resolve().parent
ARCHITECTURES = ("sm_80", "sm_90")

# A part of a kernel's name: the most registers, and the fewest 16-byte loads in flight. A kernel is
# credited with its best path, and only the bare update has just one.
LIMITS = {
    "stats_kernel.*OneWarp": (48, 4),
    "stats_kernel.*WholeBlock": (64, 4),
    "Update.*Fp32State": (96, 7),
    "Update.*RemainderState": (96, 7),
    "Update.*StochasticState": (96, 4),
}
LAYER_REGISTERS = 128
RULE_REGISTERS = {
    "squares_kernel.*Lamb": 96,
    "WriteDirections": 96,
    "matrix_": 64,
    "AveragingUpdate": 128,
}

# While an H100 moves the 14 bytes of an element with bf16 state, it has 130 issue slots.
SLOTS_FOR_A_BYTE = 130 / 14
SHARE_OF_SLOTS = 0.6
ELEMENTS_IN_LOOP = 8
HASH = "IMAD.*0x7feb352d"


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


def registers_by_kernel(nvcc, ptx):
    each = [assemble(nvcc, ptx, architecture)[1] for architecture in ARCHITECTURES]
    return {name: [counts[name] for counts in each] for name in each[0]}


def check_step(folder, nvcc):
    ptx = to_ptx(nvcc, HERE / "step_traffic.cu", folder, "sm_80", "-DBARE_KERNELS")
    registers = registers_by_kernel(nvcc, ptx)
    bodies = dict(re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx.read_text(), re.DOTALL))
    for part, (most, fewest) in LIMITS.items():
        names = [name for name in bodies if re.search(part, name)]
        assert len(names) >= 2, (part, names)
        for name in names:
            loads = loads_in_flight(bodies[name])
            kind = "bare" if "DirectUpdate" in name else "step"
            print(f"{part}, {kind}: {registers[name]} registers, {loads} loads in flight")
            assert max(registers[name]) <= most and loads >= fewest


def check_layers(folder, nvcc):
    registers = registers_by_kernel(nvcc, to_ptx(nvcc, HERE / "layer_kernels.cu", folder, "sm_80"))
    most = {}
    for name, counts in registers.items():
        rows = re.search(r"rows_kernelINS0_(\d+)(.*)", name)
        kind = rows[2][: int(rows[1])] if rows else "other"
        most[kind] = max(most.get(kind, 0), *counts)
    print(f"The most registers in {len(registers)} kernels: {most}")
    assert {"NormBackward", "MaskedSoftmax", "CrossEntropy"} <= set(most)
    assert max(most.values()) <= LAYER_REGISTERS


def check_casts(folder, nvcc):
    """An SM has 65,536 registers, and a block of 256 threads has a tile's loads in flight."""
    ptx = to_ptx(nvcc, HERE / "cast_kernels.cu", folder, "sm_90")
    registers = assemble(nvcc, ptx, "sm_90")[1]
    bodies = dict(re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx.read_text(), re.DOTALL))
    names = [name for name in bodies if re.search("quantize_kernel|tensor_scale_kernel", name)]
    assert len(names) == 5, names
    for name in names:
        loads = loads_in_flight(bodies[name])
        kilobytes = 65536 // (256 * registers[name]) * 256 * loads * 16 // 1024
        print(f"{name}: {registers[name]} registers, {loads} loads, {kilobytes} KB in flight an SM")
        assert kilobytes >= 96


def check_rules(folder, nvcc):
    registers = registers_by_kernel(nvcc, to_ptx(nvcc, HERE / "rule_kernels.cu", folder, "sm_80"))
    for part, most in RULE_REGISTERS.items():
        used = max(max(counts) for name, counts in registers.items() if re.search(part, name))
        print(f"{part}: {used} registers")
        assert used <= most


def hot_loops(kernel):
    """AdamW's loops over aligned tiles, by the bytes that they move and the generator they use."""
    found = {}
    for loop in kernel.loops_through("MUFU.RSQ") + kernel.loops_through(HASH):
        if count(loop, "MUFU") == 2 * ELEMENTS_IN_LOOP and count(loop, "LDG.*128") >= 4:
            # One of the stores zeroes the gradients, which a step seldom does.
            packs = count(loop, "(LDG|STG).*128") - 1
            key = (16 * packs // ELEMENTS_IN_LOOP, count(loop, HASH) > 0)
            found[key] = max(found.get(key, []), loop, key=lambda code: sum(i.slots for i in code))
    return found


def check_instructions(folder, nvcc, nvdisasm):
    """As an H100 runs them, under its own row of the tuning table. No kernel may spill there."""
    cubin = assemble(nvcc, to_ptx(nvcc, HERE / "step_traffic.cu", folder, "sm_90"), "sm_90")[0]
    seen = set()
    for name, kernel in disassemble(nvdisasm, cubin).items():
        state = re.search(r"DecidedUpdate.*?(Fp32|Remainder|Stochastic)State", name)
        for (moved, hashes), loop in sorted(hot_loops(kernel).items()) if state else []:
            slots = sum(now.slots for now in loop) / ELEMENTS_IN_LOOP
            share = slots / (moved * SLOTS_FOR_A_BYTE)
            print(
                f"{state[1] + ', hash' * hashes:16} {moved} bytes: "
                f"{len(loop) / ELEMENTS_IN_LOOP:.1f} instructions an element in {slots:.1f} slots, "
                f"{share:.1%} of the budget"
            )
            assert share < SHARE_OF_SLOTS and count(loop, "CALL") == 0
            seen.add((state[1], moved, hashes))
    wanted = {("Fp32", 28, False), ("Remainder", 26, False)}
    wanted |= {("Stochastic", 14, hashes) for hashes in (False, True)}
    assert wanted <= seen, wanted - seen


if __name__ == "__main__":
    checks = {
        "step": check_step,
        "layers": check_layers,
        "casts": check_casts,
        "rules": check_rules,
        "instructions": check_instructions,
    }
    with tempfile.TemporaryDirectory() as temporary:
        checks[sys.argv[1]](temporary, *(Path(tool).resolve() for tool in sys.argv[2:]))

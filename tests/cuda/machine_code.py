"""Compiles CUDA files and reads the machine code of their kernels."""

import heapq
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# What takes one issue slot. All else is integer work, which runs at half rate and counts twice.
FULL_RATE = re.compile(r"F[A-Z2]|H[A-Z]|MUFU|LD|ST|SHFL|VOTE|BRA|BS|WARPSYNC|NOP|U")


@dataclass
class Instruction:
    text: str
    conditional: bool
    target: str | None

    @property
    def slots(self):
        return 1 if FULL_RATE.match(self.text) else 2


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    return done.stdout + done.stderr


def to_ptx(nvcc, source, folder, architecture, *flags):
    ptx = Path(folder, source.stem + ".ptx")
    flags += ("-std=c++20", f"-arch={architecture}", f"-I{ROOT / 'include'}")
    run(nvcc, *flags, "-ptx", "-o", ptx, source)
    return ptx


def assemble(nvcc, ptx, architecture):
    """The cubin, and each kernel's registers. No kernel may use local memory."""
    cubin = ptx.with_suffix(f".{architecture}.cubin")
    log = run(nvcc.with_name("ptxas"), "-v", f"-arch={architecture}", "-o", cubin, ptx)
    registers = {}
    for name, report in re.findall(r"entry function '(\w+)'(.*?)(?=Compiling|\Z)", log, re.DOTALL):
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, (name, report)
        registers[name] = int(re.search(r"Used (\d+) registers", report)[1])
    return cubin, registers


class Kernel:
    def __init__(self, listing):
        self.code, self.labels = [], {}
        for line in listing.splitlines():
            if label := re.match(r"(\.L\w+):", line):
                self.labels[label[1]] = len(self.code)
            elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+ )?(\S+)(.*);", line):
                guard, opcode, operands = found.groups()
                target = re.search(r"`\((\.L\w+)\)", operands) if opcode[:3] == "BRA" else None
                conditional = bool(guard or target and "," in operands)
                self.code.append(Instruction(opcode + operands, conditional, target and target[1]))

    def successors(self, at):
        now = self.code[at]
        if now.target:
            yield self.labels[now.target]
        if now.conditional or not (now.target or now.text.startswith(("EXIT", "RET", "BRX"))):
            yield at + 1

    def cheapest_path(self, start, end):
        """The instructions after `start`, up to `end`, when no branch takes a detour."""
        queue = [(0, at, start) for at in self.successors(start)]
        before = {}
        while queue and end not in before:
            cost, at, source = heapq.heappop(queue)
            if at not in before and at < len(self.code):
                before[at] = source
                for following in self.successors(at):
                    heapq.heappush(queue, (cost + self.code[at].slots, following, at))
        if end not in before:
            return []
        path = [end]
        while before[path[-1]] != start:
            path.append(before[path[-1]])
        return [self.code[at] for at in reversed(path)]

    def loops_through(self, pattern):
        """The cheapest loop through each instruction that matches."""
        starts = (at for at, now in enumerate(self.code) if re.match(pattern, now.text))
        return [loop for at in starts if (loop := self.cheapest_path(at, at))]


def disassemble(nvdisasm, cubin):
    parts = re.split(r"^\.text\.(\w+):$", run(nvdisasm, "-c", cubin), flags=re.MULTILINE)
    return {name: Kernel(listing) for name, listing in zip(parts[1::2], parts[2::2], strict=True)}


def count(path, pattern):
    return sum(1 for now in path if re.match(pattern, now.text))

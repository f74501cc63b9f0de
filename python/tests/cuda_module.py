"""The CUDA module beside the CPU's, on raw pointers. PyTorch needs no device for it.

With no argument it compares their bits. Given a simulator's launcher, it holds a step to its
counts of launches, waits and allocations.
"""

import ctypes
import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock, patch

import torch
from keel_torch import _core, _cuda
from keel_torch._state import master_key, slot_type
from keel_torch._tensors import DTYPES

Kind = _core.RuleKind
TYPES = {native: dtype for dtype, native in DTYPES.items()}
runtime = ctypes.CDLL(_cuda.__file__)  # Finds the CUDA runtime that the module uses.


def cuda(name, *arguments):
    words = [ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments]
    status = getattr(runtime, f"cuda{name}")(*words)
    assert status == 0, f"cuda{name} gave {status}"


def made(name, *arguments):
    handle = ctypes.c_void_p()
    cuda(name, ctypes.byref(handle), *arguments)
    return handle.value or 0


class Memory:
    """The device's or the host's."""

    def __init__(self, on_cuda):
        self.on_cuda, self.held = on_cuda, []

    def allocate(self, size):
        if self.on_cuda:
            return made("Malloc", size)
        self.held.append(torch.empty(size, dtype=torch.uint8))
        return self.held[-1].data_ptr()

    def copy(self, to, source, size):
        if self.on_cuda and size > 0:
            cuda("DeviceSynchronize")
            cuda("Memcpy", to, source, size, 4)
            cuda("DeviceSynchronize")
        elif size > 0:
            ctypes.memmove(to, source, size)

    def place(self, tensor):
        address = self.allocate(tensor.nbytes)
        self.copy(address, tensor.data_ptr(), tensor.nbytes)
        return address

    def fetch(self, address, size):
        found = torch.empty(size, dtype=torch.uint8)
        self.copy(found.data_ptr(), address, size)
        return found.tolist()

    def read(self, address, count, dtype=torch.float32):
        return torch.tensor(self.fetch(address, count * dtype.itemsize), dtype=torch.uint8).view(
            dtype
        )

    def write(self, address, tensor):
        self.copy(address, tensor.data_ptr(), tensor.nbytes)


class HostLibrary:
    """Products and collectives on host copies, so that both back ends get the same results."""

    def __init__(self, memory, rank, board):
        self.memory, self.rank, self.board = memory, rank, board

    def native(self):
        calls = self.product, self.normalise, self.scale, self.add, self.all_reduce, self.all_to_all
        return _core.Library(True, *calls, self.broadcast)

    def get(self, matrix):
        address, dtype, shape, strides = matrix
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        flat = self.memory.read(address, count, TYPES[dtype])
        return flat.as_strided(shape, strides), flat

    def value(self, matrix):
        return self.get(matrix)[0].double()

    def put(self, matrix, values):
        view, flat = self.get(matrix)
        view.copy_(values)
        self.memory.write(matrix[0], flat)

    def product(self, to, c, a, b, beta, alpha):
        self.put(to, torch.addmm(*map(self.value, (c, a, b)), beta=beta, alpha=alpha))

    def normalise(self, to, source, eps):
        self.put(to, self.value(source) / self.value(source).norm().clamp_min(eps))

    def scale(self, to, source, factor):
        self.put(to, self.value(source) * factor)

    def add(self, to, amount):
        self.put(to, self.value(to) + amount)

    def all_reduce(self, address, count):
        self.memory.write(address, sum(self.shared(address, count)))

    def all_to_all(self, source, to, each):
        rows = self.shared(source, each * self.board.parties)
        self.memory.write(to, torch.cat([row.split(each)[self.rank] for row in rows]))

    def broadcast(self, address, count, root):
        self.memory.write(address, self.shared(address, count)[root])

    def shared(self, address, count):
        self.board.rows[self.rank] = self.memory.read(address, count)
        self.board.wait()
        rows = [self.board.rows[rank] for rank in range(self.board.parties)]
        self.board.wait()
        return rows


class Board(Barrier):
    """Where ranks that are threads meet."""

    def __init__(self, world):
        super().__init__(world, timeout=600)
        self.rows = {}


class Run(Memory):
    """One rank's step, with copies of the same tensors on either back end.

    A size that is a pair is a matrix, and takes `muon`. If `sharded`, each is this rank's rows.
    """

    def __init__(
        self,
        on_cuda,
        rule,
        state,
        types,
        sizes,
        rank=0,
        board=None,
        muon=None,
        sharded=False,
        **settings,
    ):
        super().__init__(on_cuda)
        world, rules = board.parties if board else 1, [rule, muon] if muon else [rule]
        shapes = [size if isinstance(size, tuple) else (size,) for size in sizes]
        sizes, cuts = [*map(math.prod, shapes)], world if sharded else 1
        self.kernels = (_cuda if on_cuda else _core).kernels()
        self.use_new_stream()
        torch.manual_seed(1)
        self.tensors = [torch.randn(n).to(types[i % len(types)]) for i, n in enumerate(sizes)]
        self.arrays, shards = [], []
        for i, weights in enumerate(self.tensors):
            own = [weights]
            if master := master_key(state, weights.dtype):
                own.append(weights.float() if master == "master" else weights * 0)
            slot = [torch.zeros_like(weights, dtype=slot_type(state))]
            if slot[0].dtype == torch.uint8:
                slot.append(torch.zeros(-(-len(weights) // _core.INT8_BLOCK), dtype=torch.int16))
            own += slot * rules[len(shapes[i]) - 1].slots
            own += [weights.float()] * ("average" in settings)
            placed = [self.place(array) for array in own]
            self.arrays += zip(placed, own, strict=True)
            dtype = DTYPES[weights.dtype]
            offset = rank % cuts * len(weights)
            shards.append(_core.Shard(i, dtype, offset, len(weights), True, placed[0], placed[1:]))
        scale = _core.DynamicScale(initial=8, window=2)
        settings = _core.Settings(scale, 1.0, state=_core.StateKind[state], **settings)
        listed = [
            _core.Tensor(f"w{i}", (cuts * rows, *rest), len(rest))
            for i, (rows, *rest) in enumerate(shapes)
        ]
        pieces = [_core.Piece(r, i, r * n, n) for i, n in enumerate(sizes) for r in range(cuts)]
        peers = _core.Peers(rank, world, sharded, pieces if sharded else [])
        library = HostLibrary(self, rank, board).native()
        self.step = _core.Step(
            self.kernels,
            self.allocate,
            settings,
            rules,
            listed,
            shards,
            rank,
            world,
            peers,
            library,
        )

    def use_new_stream(self):
        if self.on_cuda:
            cuda("DeviceSynchronize")
            self.stream = made("StreamCreateWithFlags", 1)
            self.kernels.run_on(self.stream)

    def inputs(self, seed, spoil=False):
        """New addresses each time, as after `zero_grad`. One tensor has no gradient."""
        torch.manual_seed(seed)
        grads = [torch.randn_like(weights) for weights in self.tensors]
        grads[0][3] = math.inf if spoil else 1
        placed = [None if i == 1 + seed % 2 else self.place(g) for i, g in enumerate(grads)]
        self.grads = [pair for pair in zip(placed, grads, strict=True) if pair[0] is not None]
        return placed, self.place(torch.tensor(2.0)), self.place(torch.tensor(5))

    def outcome(self):
        result, place = self.step.result()
        arrays = [self.fetch(address, like.nbytes) for address, like in self.arrays + self.grads]
        return repr(result.fields("")), place, arrays


def history(on_cuda, *arguments, world=1, **settings):
    board = Board(world)
    runs = [Run(on_cuda, *arguments, rank, board, **settings) for rank in range(world)]
    apart = (
        10 if settings.keys() & {"muon", "sharded"} else 9
    )  # Their ranks lack the same gradient.
    outcomes = []
    for number in range(4):
        for rank, run in enumerate(runs):
            run.use_new_stream()
            run.copy(run.arrays[0][0], run.place(torch.zeros(1)), 4)  # The user edits a weight.
            run.step.measure(*run.inputs(number + apart * rank, number == 2 and rank == world - 1))
        for run in runs if world > 1 else ():
            for rank, other in enumerate(runs):
                to = run.step.all_records_address() + rank * _core.RECORD_BYTES
                run.copy(to, other.step.own_record_address(), _core.RECORD_BYTES)
        with ThreadPoolExecutor(world) as ranks:
            [*ranks.map(lambda run: run.step.finish(), runs)]
        outcomes += [run.outcome() for run in runs]
    return outcomes


def muon(precision=_core.DType.bf16, terms=(3.4445, -4.775, 2.0315), split=(0, 0, 0, 0)):
    first = (0.01, 0.9, 0.1, True, _core.MuonScale.original, False)
    return _core.MuonRule(*first, split, 2, terms, 1e-7, precision, False)


def failed_matrix():
    """Half of a matrix overflows, and all of it keeps its weights and momentum."""
    rule = muon(terms=(1e30, 0, 0), split=(1, 1, 0, 0))
    adamw = _core.Rule(0.01, Kind.adamw, 0.9, 0.99, 1e-8)
    run = Run(True, adamw, "fp32", [torch.float32], [(40, 30)], muon=rule)
    run.step.measure([run.place(torch.cat([torch.zeros(600), torch.ones(600)]))])
    run.step.finish()
    assert run.step.result()[0].fields("")["fatal"]
    for address, first in run.arrays:
        assert torch.equal(run.read(address, first.numel()), first)
    print("A failed matrix is unchanged")


def compare_bits():
    every, bf16 = list(DTYPES)[::-1], [torch.bfloat16, torch.float32]
    adamw, sizes = _core.Rule(0.01, Kind.adamw, 0.9, 0.99, 1e-8, 0.1), [4097, 600, 513, 0, 7, 300]
    adam = _core.Rule(0.01, Kind.adam, 0.9, 0.99, 1e-8, 0.1, maximize=True)
    cases = [
        (adamw, "fp32", every, {}),
        (adamw, "remainder", bf16, dict(world=2)),
        (adamw, "stochastic", bf16, dict(rollback=_core.Rollback(skips=1, every=1))),
        (adamw, "int8", every, {}),
        (adam, "stochastic_int8", every, {}),
        (_core.Rule(0.01, Kind.lion, 0.9, 0.99), "int8", bf16, {}),
        (adam, "fp32", every, dict(spikes=_core.SpikeGuard(), divergence=_core.DivergenceGuard())),
        (_core.Rule(0.01, Kind.sgd, 0.9, 0.5), "remainder", bf16, {}),
        (_core.Rule(0.01, Kind.lion, 0.9, 0.99), "stochastic", bf16, {}),
        (_core.Rule(0.0, Kind.unscale), "fp32", bf16, {}),
    ]
    lamb = _core.Rule(0.01, Kind.lamb, 0.9, 0.99, 1e-6, 0.1)
    average, matrices = _core.WeightAverage(0.9), [(33, 40), (24, 6), 513, 0, (7, 3), (10, 60)]
    cases += [
        (adamw, "int8", every, dict(average=average)),
        (lamb, "fp32", every, dict(average=average)),
        (lamb, "remainder", bf16, dict(world=2, sharded=True)),
        (lamb, "stochastic", bf16, {}),
        (lamb, "stochastic_int8", every, {}),
        (adamw, "fp32", every, dict(muon=muon(), average=average)),
        (adamw, "remainder", bf16, dict(muon=muon(), world=2, sharded=True, average=average)),
        (adamw, "stochastic", bf16, dict(muon=muon(_core.DType.f32), world=2, average=average)),
        (adamw, "int8", every, dict(muon=muon())),
    ]
    for rule, state, types, settings in cases:
        shapes = matrices if "muon" in settings else sizes
        ours, cpus = (history(on, rule, state, types, shapes, **settings) for on in (True, False))
        assert ours == cpus, f"the back ends differ under {state} state and {settings}"
        assert "'updates': 3, 'skips': 1" in ours[-1][0], ours[-1][0]
    print(f"{len(cases)} runs have the CPU's bits")


def cast_and_back(on_cuda, code, scaling, dtype, seed):
    """All that two casts write, with a history's advance after each, and the values restored."""
    memory, casts = Memory(on_cuda), (_cuda if on_cuda else _core).casts()
    place = made("StreamCreateWithFlags", 1) if on_cuda else 1
    kind, layout, arrays = _core.ScalingKind[scaling], _core.ScaleLayout.cublaslt, []

    def placed(tensor):
        arrays.append((memory.place(tensor), tensor.nbytes))
        return arrays[-1][0]

    def zeros(size):
        return placed(torch.zeros(size, dtype=torch.uint8)) if size > 0 else 0

    torch.manual_seed(1)
    x = (torch.randn(37, 150) * torch.logspace(-6, 3, 150)).to(dtype)
    first = _core.history_state(_core.CodeKind.e5m2, 2, 1)
    state, amaxes = placed(torch.tensor(list(first), dtype=torch.uint8)), zeros(8)
    copies = []
    for shape in (x.shape, x.shape[::-1]):
        scales = zeros(4 * math.prod(_core.scale_grid(kind, layout, *shape)))
        noted = state + _core.HISTORY_COUNTS_OFFSET
        copies.append(_core.Coded(zeros(x.numel() * 2), scales, state, noted))
    recipe, counts = _core.Recipe(_core.CodeKind[code], kind, layout), zeros(_core.COUNTS_BYTES)
    source = _core.Values(memory.place(x), DTYPES[dtype], *x.shape)
    restored = _core.Values(zeros(4 * x.numel()), _core.DType.f32, *x.shape)
    for transposed in (copies[1], None):
        casts.quantize(place, recipe, copies[0], transposed, source, counts, seed)
        casts.dequantize(place, recipe, restored, copies[0])
        if scaling == "delayed":
            casts.advance(place, _core.CodeKind[code], state, amaxes, 2, 1)
    # The scale's record has padding, so it is seen only through the values.
    return [memory.fetch(*array) for array in arrays[1:]]


def compare_casts():
    cases = [
        ("e4m3", "tensor", torch.bfloat16, None),
        ("e5m2", "delayed", torch.float32, 5),
        ("e4m3", "row", torch.float32, None),
        ("e5m2", "block", torch.bfloat16, None),
        ("e4m3", "mxfp8", torch.bfloat16, 6),
        ("e2m1", "nvfp4", torch.float32, None),
    ]
    for case in cases:
        ours, cpus = (cast_and_back(on_cuda, *case) for on_cuda in (True, False))
        assert ours == cpus, f"the back ends differ in the cast {case}"
        assert any(ours[-1]), f"the cast {case} restored only zeros"
    print(f"{len(cases)} casts have the CPU's bits")


def counted_steps():
    """Two steps whose gradients have moved, of which the first learns that the run has ended."""
    rule = _core.Rule(0.01, Kind.adamw, 0.9, 0.99, 1e-8)
    run = Run(True, rule, "fp32", [torch.bfloat16], [8] * 500, skip_budget=1)
    first, second, third = (run.inputs(seed, spoil=True) for seed in range(3))
    run.step.measure(*first)
    assert run.step.finish() == (False, 0)
    cuda("DeviceSynchronize")
    cuda("ProfilerStart")
    for inputs in (second, third):
        run.step.measure(*inputs)
        known = run.step.finish()
        assert known == (True, 1) or inputs is third
    cuda("ProfilerStop")
    cuda("DeviceSynchronize")


def counted_tensor_passes():
    """A step of LAMB over 100 tensors, and one of Muon over a matrix and a vector."""
    lamb, adamw = (_core.Rule(0.01, kind, 0.9, 0.99, 1e-6) for kind in (Kind.lamb, Kind.adamw))
    average = _core.WeightAverage()
    with patch.multiple(HostLibrary, product=Mock(), normalise=Mock(), scale=Mock()):
        runs = [
            Run(True, lamb, "fp32", [torch.bfloat16], [8] * 100, average=average),
            Run(True, adamw, "fp32", [torch.float32], [8, (4, 4)], muon=muon(), average=average),
        ]
    inputs = [run.inputs(1) for run in runs]
    cuda("ProfilerStart")
    for run, given in zip(runs, inputs, strict=True):
        run.step.measure(*given)
        run.step.finish()
    cuda("ProfilerStop")
    cuda("DeviceSynchronize")


COUNTED = {"steps": (counted_steps, 8), "tensor passes": (counted_tensor_passes, 6 + 8)}


def check_counts(simulator):
    for name, (_, launches) in COUNTED.items():
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "counts.json")
            command = [simulator, "--report", report, sys.executable, __file__, "--counted", name]
            subprocess.run(command, check=True)
            counts = json.loads(report.read_text())["ranges"]["profiler"]
        found = {key: counts[key] for key in ("launches", "host_syncs", "allocations")}
        assert found == {"launches": launches, "host_syncs": 0, "allocations": {}}, found
        print(f"Two {name}:", found)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--counted"]:
        COUNTED[sys.argv[2]][0]()
    elif sys.argv[1:]:
        check_counts(sys.argv[1])
    else:
        compare_bits()
        failed_matrix()
        compare_casts()

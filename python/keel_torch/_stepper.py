"""Drives a native step: its memory, its stream, the exchange between ranks, and its progress."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _core
from ._devices import module_for, place_on
from ._evidence import Evidence
from ._library import Memory, library_on, uninterrupted
from ._ranks import Group
from ._settings import Settings
from ._whole import Exchange
from .report import Report, TrainingError, make_report

_PROGRESS_VERSION = 1
_MOST_PROGRESS_BYTES = 1 << 16


class Stepper:
    """It starts with no tensors, so that it has a loss scale before there is any gradient."""

    def __init__(self, settings: Settings, evidence: Evidence) -> None:
        self.settings = settings
        self.evidence = evidence
        self._native_settings = settings.native()
        self._agreed = ""
        self._stream: torch.cuda.Stream | None = None
        self._skips = 0
        self._loaded = False
        rules = [_core.Rule(0.0, _core.RuleKind.unscale)]
        self._start(torch.device("cpu"), Group(False), rules, [], [], None)

    def bind(
        self,
        device: torch.device,
        group: Group,
        rules: Sequence[_core.Rule | _core.MuonRule],
        tensors: Sequence[_core.Tensor],
        shards: Sequence[_core.Shard],
        parameters: Sequence[Tensor],
        exchange: Exchange | None = None,
    ) -> None:
        """Goes on with other tensors. `parameters` are all that are listed, with state or not."""
        if group.world > 1:
            self._check_ranks(group, device, parameters, exchange)
        earlier, _held = self.native, self._memory
        self._start(device, group, rules, tensors, shards, exchange)
        with self.running():
            self.native.continue_from(earlier)

    def step(self, grads: Sequence[int | None]) -> None:
        """Takes the gradients' addresses. Raises once it is known that the run has ended."""
        loss, place = (
            None if known is None else known.to(self.device, non_blocking=known.is_cpu)
            for known in (self.evidence.loss, self.evidence.place())
        )
        with self.running():
            self.native.measure(grads, *(0 if t is None else t.data_ptr() for t in (loss, place)))
            if self.group.world > 1:
                self.group.all_gather(self._records, self._own_record)
            with uninterrupted() if self._calls_back else nullcontext():
                ended, skips = self.native.finish()
        self._loaded = False
        skipped, self._skips = skips > self._skips, max(skips, self._skips)
        for listener in self.evidence.after_step:
            listener(skipped)
        if ended:
            self.report()

    def report(self) -> Report:
        """Waits. Raises if the run has ended."""
        with self.running():
            result, place = self.native.result()
        # Another rank may watch more than this one does.
        module = self.evidence.modules[place // 2 :][:1] or [f"module {place // 2}"]
        report = make_report(result.fields(module[0] if place >= 0 else ""), place % 2 == 1)
        if report.fatal:
            raise TrainingError(report)
        if self._loaded and report.attempts > 0:
            line = f"no step since the state after step {report.attempts} was loaded"
            return replace(report, line=line, explanation=line)
        return report

    def clear_error(self) -> None:
        with self.running():
            self.native.clear_error()

    def counters(self) -> dict[str, str]:
        with self.running():
            return self.native.counters()

    def load(self, counters: dict[str, str], quiet: bool = False) -> None:
        """Changes nothing if it refuses them."""
        with self.running():
            notes = self.native.load(counters)
        self._skips, self._loaded = int(counters.get("run.skips", 0)), True
        for note in () if quiet else notes:
            warnings.warn(f"keel: {note}", stacklevel=3)

    def load_scale(self, counters: dict[str, str]) -> None:
        with self.running():
            self.native.load_scale(counters)

    def view(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        """A tensor on part of the step's own memory."""
        return self._memory.view(address, count, dtype)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Native calls inside it use PyTorch's threads, or its current stream."""
        if self._stream is not None:
            stream = torch.cuda.current_stream(self.device)
            if stream != self._stream and not torch.cuda.is_current_stream_capturing():
                stream.wait_stream(self._stream)
                self._stream = stream
        with _running(self._kernels, self.device):
            yield

    def _check_ranks(
        self,
        group: Group,
        device: torch.device,
        parameters: Sequence[Tensor],
        exchange: Exchange | None,
    ) -> None:
        shapes = [tuple(parameter.shape) for parameter in parameters]
        text = f"{shapes} {self.settings.state} {self.settings.seed} {self.native.describe()}"
        text += f" {exchange and exchange.numbers}"
        if text == self._agreed:
            return
        advice = "If they train different models, give process_group: a smaller one, or False"
        if (rank := group.first_to_differ(text, device)) is not None:
            raise ValueError(
                f"keel: rank {rank} has other parameter shapes or keel settings than rank 0. "
                + advice
            )
        self._agreed = text
        whole = [p for p in parameters if p.numel() > 0 and not isinstance(p, DTensor)]
        samples = [p[(0,) * p.dim()].item() for p in whole[:: 1 + len(whole) // 16]]
        if (rank := group.first_to_differ(str(samples), device)) is not None:
            warnings.warn(
                f"keel: rank {rank} has other weights than rank 0, but they are taken for "
                f"replicas, so only rank 0's gradients count in the norm. {advice}",
                stacklevel=2,
            )

    def _start(
        self,
        device: torch.device,
        group: Group,
        rules: Sequence[_core.Rule | _core.MuonRule],
        tensors: Sequence[_core.Tensor],
        shards: Sequence[_core.Shard],
        exchange: Exchange | None,
    ) -> None:
        memory, kernels = Memory(device), _kernels_for(device)
        calls_back, exchange = exchange is not None, exchange or Exchange(group)
        peers, library = exchange.peers(), library_on(memory, exchange.group)
        with _running(kernels, device):
            settings, rank, world = self._native_settings, group.rank, group.world
            native = _core.Step(
                kernels,
                memory.allocate,
                settings,
                rules,
                tensors,
                shards,
                rank,
                world,
                peers,
                library,
            )
        self.native, self.device, self.group = native, device, group
        self._kernels, self._memory, self._calls_back = kernels, memory, calls_back
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.scale = self.view(native.loss_scale_address(), 1, torch.float32)[0]
        if world > 1:
            size = _core.RECORD_BYTES
            self._own_record = self.view(native.own_record_address(), size, torch.uint8)
            self._records = self.view(native.all_records_address(), world * size, torch.uint8)


@contextmanager
def _running(kernels: _core.Kernels, device: torch.device) -> Iterator[None]:
    with place_on(device) as place:
        kernels.run_on(place)
        yield


def _kernels_for(device: torch.device) -> _core.Kernels:
    module = module_for(device)
    with place_on(device):
        kernels: _core.Kernels = module.kernels()
    return kernels


def progress_text(counters: dict[str, str]) -> str:
    """One string, because `torch.distributed.checkpoint` loads only the keys that it expects."""
    return json.dumps({"version": _PROGRESS_VERSION, "counters": counters})


def read_progress(text: object) -> dict[str, str]:
    try:
        if not isinstance(text, str) or len(text) > _MOST_PROGRESS_BYTES:
            raise TypeError
        saved = json.loads(text)
        if saved["version"] == _PROGRESS_VERSION:
            return {name: str(value) for name, value in saved["counters"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"keel: the saved progress is damaged: {text!r:.80}") from error
    raise ValueError(
        f"keel: the saved progress has version {saved['version']!r}, but this keel reads "
        f"{_PROGRESS_VERSION}; upgrade keel-torch"
    )

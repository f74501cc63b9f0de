"""The package as it is installed."""

import json
import subprocess
import sys
from pathlib import Path

import keel_torch
from nanobind.stubgen import StubGen

PACKAGE = Path(keel_torch.__file__).parent


def test_the_stub_is_the_native_modules():
    """`python -m nanobind.stubgen -m keel_torch._core -O python/keel_torch` writes it."""
    stub = StubGen(keel_torch._core)
    stub.put(keel_torch._core)
    assert (PACKAGE / "_core.pyi").read_text() == stub.get()
    assert (PACKAGE / "py.typed").exists()


def test_no_native_module_links_pytorch():
    linked = subprocess.check_output(["ldd", *Path(keel_torch._core.__file__).parent.glob("*.so")])
    assert b"libstdc++" in linked and b"libtorch" not in linked and b"libc10" not in linked


def test_plan_is_keel_plan(tmp_path):
    config = tmp_path / "ds config.json"
    config.write_text('{"train_batch_size": 7, "train_micro_batch_size_per_gpu": 1}')
    flags = ["--config", config, "--world-size", "3", "--json"]
    printed = subprocess.check_output([sys.executable, "-m", "keel_torch", "plan", *flags])
    assert json.loads(printed)["samples_per_rank"] == [3, 2, 2]

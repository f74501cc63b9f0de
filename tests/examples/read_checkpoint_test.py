"""Holds the manual's Python reader against the values that keel reads from the same files."""

import json
import runpy
from pathlib import Path

root = Path(__file__).resolve().parents[2]
read_array = runpy.run_path(str(root / "examples/read_checkpoint.py"))["read_array"]
folder = root / "tests/data/checkpoint-v1"
first = json.loads((folder / "manifest.json").read_text())["models"][0]["tensors"][0]

values = read_array(folder, first["names"][0])
assert list(values.shape) == first["shape"]
assert [values.flat[0], values.flat[-1]] == [
    float.fromhex("0x1.998d8p-3"),
    float.fromhex("-0x1.cf50e6p-3"),
]

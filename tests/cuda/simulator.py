"""Runs a program under a CUDA simulator, for what that counts."""

import json
import subprocess
import tempfile
from pathlib import Path


def count_ranges(simulator, *arguments):
    """The counts of each named range. `arguments` are the simulator's flags, then the command."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "counts.json")
        subprocess.run([simulator, "--report", report, *map(str, arguments)], check=True)
        return json.loads(report.read_text())["ranges"]

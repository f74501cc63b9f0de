"""Runs scripts/plot_log.py as a user would, with a Python that has matplotlib."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/plot_log.py"


def plot(folder, content):
    (folder / "log").write_bytes(content)
    command = [sys.executable, SCRIPT, folder / "log", folder / "run.png"]
    return subprocess.run(command, capture_output=True, text=True)


def line(step, **more):
    return json.dumps({"step": step, "loss": 2, "grad_norm": None, "loss_scale": 8, **more})


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    lines = [line(1), line(2, cause="loss_spike"), '{"step": 3, "lo']  # Killed, and then resumed.
    lines += [line(2, cause="scale_too_high", action="retry"), line(2)]
    lines += [line(3, cause="divergence", action="roll_back", restored_step=1)]
    done = plot(folder, "\r\n".join(lines).encode("utf-8-sig"))
    events = "1 divergence, 1 retry, 1 roll back, 1 scale too high"
    assert done.stdout == f"drew 4 steps; events: {events}\n", done
    assert "line 3" in done.stderr
    assert (folder / "run.png").read_bytes().startswith(b"\x89PNG")

    for saved in (
        "\r".join(lines).encode("utf-16"),
        ("\ufeff" + "\n".join(lines)).encode("utf-16-be"),
        b"\0\0\0\0\xff\n" + "\n".join(lines).encode(),
    ):
        assert plot(folder, saved).stdout == done.stdout, saved

    done = plot(folder, b"")
    assert done.returncode == 2 and "has no steps" in done.stderr, done

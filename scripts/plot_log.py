#!/usr/bin/env python3
"""Draws the loss, the loss scale, the gradient norm and the events of a keel log.

Usage: plot_log.py LOG.jsonl PICTURE.png   (or .svg, .pdf). It needs matplotlib.
"""

import argparse
import io
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Record = dict[str, Any]

LARGEST_LOG = 1 << 30
PANELS = (("loss", "loss"), ("loss_scale", "loss scale"), ("grad_norm", "gradient norm"))


def read_log(path: Path) -> list[Record]:
    """The last record of each step, since a resumed run repeats those after its checkpoint."""
    if path.stat().st_size > LARGEST_LOG:
        raise ValueError(f"'{path}' is over 1 GiB")
    data = path.read_bytes()
    # From three bytes only a byte-order mark counts, and not the zeros of a damaged first line.
    lines = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data[:3]), errors="replace")
    records: list[Record] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict) or not isinstance(record.get("step"), int):
            print(f"line {number} of '{path}' is no step, and is left out", file=sys.stderr)
            continue
        while records and records[-1]["step"] >= record["step"]:
            if records[-1]["step"] == record["step"] and records[-1].get("action") == "retry":
                break
            records.pop()
        records.append(record)
    if not records:
        raise ValueError(f"'{path}' has no steps")
    return records


def events_of(records: list[Record]) -> dict[str, list[int]]:
    events: dict[str, list[int]] = defaultdict(list)
    for record in records:
        for key in ("cause", "action"):
            if key in record:
                events[str(record[key]).replace("_", " ")].append(record["step"])
        for key in ("adopted", "fatal"):
            if record.get(key):
                events[key].append(record["step"])
    return events


def number_of(value: object) -> float:
    return float(value) if isinstance(value, int | float) else math.nan


def draw(records: list[Record], picture: Path) -> None:
    from matplotlib.figure import Figure

    events = events_of(records)
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots(4, sharex=True, height_ratios=[3, 1.3, 1.7, 0.4 + 0.25 * len(events)])
    steps = [record["step"] for record in records]
    for panel, (key, label) in zip(axes, PANELS, strict=False):
        values = [number_of(record.get(key)) for record in records]
        panel.plot(steps, values, linewidth=0.8)
        panel.set_ylabel(label)
        if key != "loss" and any(value > 0 for value in values):
            panel.set_yscale("log", base=2 if key == "loss_scale" else 10)

    undone = [record for record in records if isinstance(record.get("restored_step"), int)]
    for record in undone:
        for panel in axes:
            span = panel.axvspan(record["restored_step"], record["step"], color="tab:red")
            span.set(alpha=0.12, linewidth=0)
    if undone:
        axes[0].legend([span], ["undone by a rollback"], frameon=False)
    if events:
        axes[3].eventplot(list(events.values()), lineoffsets=range(len(events)), colors="tab:red")
    axes[3].set_yticks(range(len(events)), list(events), parse_math=False)
    axes[3].set_xlabel("step")
    figure.savefig(picture, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    try:
        records = read_log(arguments.log)
        draw(records, arguments.picture)
    except ImportError:
        print("plot_log.py needs matplotlib: pip install matplotlib", file=sys.stderr)
        return 2
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    counts = ", ".join(f"{len(steps)} {name}" for name, steps in sorted(events_of(records).items()))
    print(f"drew {len(records)} steps; events: {counts or 'none'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Holds an engine's waits, traffic and memory on a CUDA simulator against keel's promises.

Usage: check_engine.py SIMULATOR ENGINE_RANK_PROGRAM LOST_PEER_PROGRAM
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WORLD = 4


def run_ranks(arguments, started=WORLD, frozen=None, world=WORLD, program=sys.argv[2]):
    """Each rank's exit status, output and counts. A frozen rank is killed and left out."""
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            rank: subprocess.Popen(
                [sys.argv[1], "--report", f"{folder}/{rank}.json", program, f"{folder}/id"]
                + [str(argument) for argument in arguments],
                env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_RANK": "0"},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(started)
        }
        try:
            results = []
            for rank, process in processes.items():
                if rank != frozen:
                    output = process.communicate(timeout=100)[0]
                    report = Path(folder, f"{rank}.json")
                    counts = json.loads(report.read_text()) if process.returncode == 0 else None
                    results.append((process.returncode, output, counts))
            return results
        finally:
            for process in processes.values():
                process.kill()


def check_step(stage, reduction, offload, rounds=2, units=32):
    for status, output, counts in run_ranks([stage, reduction, int(offload), rounds, units, 600]):
        assert status == 0, output
        elements, device, host = map(int, output.split())
        step = counts["ranges"]["profiler"]
        assert counts["total"]["peak_device_bytes"] == device, (counts["total"], device)
        # Optimizer state is on the host too under offload, but only the host reads it.
        state = 12 * elements / (WORLD if stage else 1) if offload else 0
        assert 0 <= host - state - counts["total"]["peak_pinned_bytes"] < 0.02 * host + 1
        assert step["current_waits"] == (1 if offload else 0), step["host_syncs_by_call"]
        assert not step["allocations"] and step["local_bytes"] == 0
        # A copy from pageable memory may wait. Offload's are from pinned memory.
        assert offload or "host_to_device" not in step["memcpy"], step["memcpy"]

        for phase in ("reduce", "exchange", "offloaded step" if offload else "gather"):
            assert counts["ranges"][f"keel {phase}"]["collective_bytes_sent"] > 0, phase

        # ZeRO sends each 16-bit gradient once a round. Weights go once an update under stage 2,
        # and twice a round under stage 3.
        passes = rounds + 1 if stage < 3 else 3 * rounds
        volume = step["collective_bytes_sent"] / (passes * 2 * elements * (WORLD - 1) / WORLD)
        if reduction == "ordered":
            assert not any("ReadChunk" in name for name in step["kernels"]), "a separate read"
            assert stage < 2 or 0.95 <= volume <= 1.05, volume
    print(
        f"stage {stage}, {reduction}, offload {offload!s:5}: {step['current_waits']} wait(s), "
        f"{volume:.3f} of ZeRO's volume, {device} device bytes as estimated"
    )
    return step


def check_lost_peers():
    for status, output, _ in run_ranks([3, "ordered", 0, 1, 2, 5, 2], frozen=2):
        assert status == 3 and "keel: NCCL" in output and "start-up" not in output, output
    # Ranks that already have the id may fail in NCCL's start-up instead, once rank 0 has left.
    started = run_ranks([0, "plain", 0, 1, 1, 5], started=WORLD - 1)
    assert all(status == 3 for status, _, _ in started), started
    assert "waited 5 s" in started[0][1] and "for rank 3" in started[0][1], started
    for mode, error in (("unwind", "the model failed"), ("graph", "collective of a graph")):
        [(status, output, _)] = run_ranks([mode], 2, frozen=1, world=2, program=sys.argv[3])
        assert status == 3 and "replayed" in output and error in output, (status, output)
    print("a frozen rank and a missing rank end the others with an error")


if __name__ == "__main__":
    check_step(1, "plain", offload=False, units=4)
    check_step(2, "ordered", offload=False, units=4)
    check_step(3, "ordered", offload=False, units=48)
    check_step(2, "ordered", offload=True, units=4)
    check_lost_peers()

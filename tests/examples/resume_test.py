"""Saves, stops, resumes and configures train_gpt as a user would.

Usage: resume_test.py FOLDER_OF_PROGRAMS CASE
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpt_test import EIGHT_BITS, ENGLISH, PROGRAMS, ROOT, TINY, records, run, write

MODEL = ["--text", ENGLISH, *TINY, "--micro-batch", 1]


def command(ranks, *arguments):
    launcher = [ROOT / "scripts/lib/mpirun.sh", ranks] if ranks > 1 else []
    return list(map(str, [*launcher, PROGRAMS / "train_gpt", *MODEL, *arguments]))


def train(ranks, *arguments):
    return subprocess.run(
        command(ranks, *arguments), stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def digest(output):
    return output.splitlines()[-1]


def resumes_on_other_ranks(folder):
    whole = train(1, "--steps", 20, "--log", folder / "whole")
    flags = [
        "--steps",
        20,
        "--save",
        folder / "run",
        "--resume",
        folder / "run",
        "--log",
        folder / "log",
    ]
    first = train(3, *flags, "--zero", 1, "--stop-after", 10)
    assert "fresh" in first and "stopped after step 10 of 20" in first, first
    assert "no step is left" in train(1, *flags, "--stop-after", 10)
    second = train(2, *flags, "--zero", 3)
    assert "resumed after step 10" in second and digest(second) == digest(whole) != digest(first)
    assert records(folder / "log") == records(folder / "whole")


def resumes_eight_bits_on_other_ranks(folder: Path) -> None:
    for recipe in (["fp8", "--state", "int8", "--recover"], ["mxfp8"]):
        flags = [*EIGHT_BITS, "--steps", 12, "--precision", *recipe]
        whole = train(1, *flags)
        flags += ["--save", folder / recipe[0], "--resume", folder / recipe[0]]
        first = train(3, *flags, "--zero", 2, "--stop-after", 6)
        second = train(2, *flags, "--zero", 3)
        assert "resumed after step 6" in second, second
        assert digest(second) == digest(whole) != digest(first), recipe


def refuses_a_launcher_that_mpi_does_not_know(folder):
    torchrun = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "x"}
    done = subprocess.run(
        command(1, "--save", folder), env=os.environ | torchrun, capture_output=True, text=True
    )
    assert done.returncode == 1 and "torchrun has started 4" in done.stderr, done
    assert not list(folder.iterdir())


def falls_back_from_damage(folder):
    saves = ["--steps", 6, "--save", folder / "run", "--save-every", 3]
    whole = train(1, *saves)
    older, newer = sorted((folder / "run").glob("step-*/*.safetensors"))
    newer.write_bytes(newer.read_bytes()[:-1])
    again = train(1, "--steps", 6, "--resume", folder / "run")
    assert newer.name in again and "after step 3" in again and digest(again) == digest(whole)
    assert "AdamW.lr was" in train(1, "--steps", 6, "--resume", folder / "run", "--lr", 1e-4)
    warning = "holds a run saved at step 6"
    assert warning not in whole
    for resume in ([], ["--resume", f"{folder}/run/"], ["--resume", older.parent]):
        copy = shutil.copytree(folder / "run", folder / "copy")
        assert (warning in train(1, "--steps", 1, "--save", folder / "run", *resume)) == (
            not resume
        )
        shutil.rmtree(folder / "run")
        copy.rename(folder / "run")
    # It would not end, if it trained first.
    assert older.name in run("train_gpt", *MODEL, "--steps", 10**9, "--save", older, status=1)
    train(1, "--steps", 1, "--save", folder / "new", "--log", folder / "new/log")
    reseeded = train(1, "--steps", 6, "--resume", folder / "run", "--seed", 5)
    assert reseeded.count("seed") == 1 and digest(reseeded) == digest(whole), reseeded
    shorter = ["--steps", 7, "--resume", folder / "run", "--sequence", 4]
    assert "restart_data" in run("train_gpt", *MODEL, *shorter, status=1)
    assert "resumed after step 3" in train(1, *shorter, "--restart-data")
    older.unlink()
    assert older.name in run("train_gpt", *MODEL, "--resume", folder / "run", status=1)


def saves_on_a_signal(folder):
    for ranks, number in ((1, signal.SIGTERM), (2, signal.SIGUSR1)):
        saves, log = folder / f"run{ranks}", folder / f"log{ranks}"
        flags = ["--steps", 10**6, "--save", saves]
        with subprocess.Popen(
            command(ranks, *flags, "--log", log), stdout=subprocess.PIPE, text=True
        ) as job:
            while job.poll() is None and not (log.exists() and log.stat().st_size > 0):
                time.sleep(0.02)
            if ranks == 1:
                job.send_signal(number)
            else:  # To one rank alone.
                subprocess.run(
                    ["pkill", f"-{int(number)}", "-n", "-P", str(job.pid), "train_gpt"], check=True
                )
            output = job.communicate(timeout=120)[0]
        step = records(log)[-1]["step"]
        assert job.returncode == 0 and f"saved step {step} " in output, output
        ends = [["--resume", saves], []]
        assert len({digest(train(1, *flags[:2], "--stop-after", step + 2, *e)) for e in ends}) == 1


def reads_a_deepspeed_config(folder):
    config = """{
      "train_batch_size": 5, "train_micro_batch_size_per_gpu": "auto",  // Flags win.
      "fp16": {"enabled": true, "initial_scale_power": 7}, "steps_per_print": 10,
      "optimizer": {"type": "%s", "params": {"lr": 3e-3}},
    }"""
    flags = ["--text", ENGLISH, *TINY[:-2], "--steps", 2, "--log", folder / "log", "--config"]
    path = write(folder, "ds.json", config % "Adam")
    assert "steps_per_print" in run("train_gpt", *flags, path)
    step = records(folder / "log")[1]
    assert (step["samples"], step["lr"], step["loss_scale"]) == (5, 3e-3, 128), step
    output = run("train_gpt", *flags, path, "--global-batch", 2, "--lr", 0.5, "--precision", "bf16")
    step = records(folder / "log")[1]
    assert (step["samples"], step["lr"], step["loss_scale"]) == (2, 0.5, 1) and "bf16" in output
    assert "in fp8," in run("train_gpt", *flags, path, "--precision", "fp8")
    output = run("train_gpt", *flags, path, "--scale", "dynamic")
    assert "no effect: fp16.initial_scale_power" in output and "can only fall" not in output
    warm = '{"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}'
    warm = write(folder, "warm.json", warm)
    assert "never reaches" in run("train_gpt", *flags, warm, "--precision", "fp16")
    output = run("train_gpt", *flags, warm, "--precision", "fp16", "--schedule", "constant")
    assert "no effect: scheduler.type" in output and "never reaches" not in output
    for rule in ("Lamb", "Lion"):
        assert rule in run(
            "train_gpt", *flags, write(folder, rule + ".json", config % rule), status=1
        )


def recovers_when_asked(folder):
    flags = ["--steps", 3, "--initial-scale", 2**32, "--log", folder / "log"]
    train(1, *flags)
    assert records(folder / "log")[0]["cause"] == "scale_too_high"
    assert records(folder / "log")[-1]["updates"] < 3
    train(1, *flags, "--recover")
    assert records(folder / "log")[0]["action"] == "retry"
    assert records(folder / "log")[-1]["updates"] == 3


def cuda_resumes_the_cpu(folder):
    flags = [
        "--steps",
        4,
        "--precision",
        "fp32",
        "--save",
        folder / "run",
        "--resume",
        folder / "run",
    ]
    start = run("train_gpt", *MODEL, *flags, "--stop-after", 2)
    device = ["--device", "cuda", "--zero", 2, "--offload", "--recover"]
    assert digest(run("train_gpt", *MODEL, *flags, *device, "--stop-after", 2)) == digest(start)
    end = run("train_gpt", *MODEL, *flags, *device)
    assert digest(run("train_gpt", *MODEL, *flags)) == digest(end) != digest(start)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[2]](Path(scratch))

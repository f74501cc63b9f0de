"""Runs keel-plan as a user would.

Usage: plan_test.py KEEL_PLAN
"""

import json
import os
import subprocess
import sys

AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1,
    "fp16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": 2, "overlap_comm": True},
}


def run(config, *flags, status=0):
    text = config if isinstance(config, bytes) else json.dumps(config).encode()
    command = [sys.argv[1], "--config", "/dev/stdin", *map(str, flags)]
    done = subprocess.run(command, input=text, capture_output=True)
    assert done.returncode == status, (command, done.returncode, done.stderr)
    assert bool(done.stderr) == bool(status), done.stderr
    if "--json" in flags:
        return json.loads(done.stdout.decode())
    return (done.stderr if status else done.stdout).decode()


def plan(config, world, *flags):
    return run(config, "--world-size", world, "--json", *flags)


def shares_are_exact():
    for world, batch, micro, expected in [
        (96, 512, 1, [6] * 32 + [5] * 64),
        (1024, 512, 1, [1] * 512 + [0] * 512),
        (4, 37, 2, [10, 10, 9, 8]),
        (3, 2, 5, [2, 0, 0]),
        (2, 2**34, 2, [2**33] * 2),
    ]:
        result = plan(AUTO, world, "--global-batch", batch, "--micro-batch", micro)
        assert result["samples_per_rank"] == expected, result
        assert (result["global_batch"], result["micro_batch"]) == (batch, micro)
        assert any("idle" in line for line in result["warnings"]) == (len(set(expected)) > 1)


def what_is_not_known_is_unresolved():
    flags = ["--global-batch", 8, "--micro-batch", 2, "--steps", 750]
    result = plan(AUTO, 4, *flags)
    assert result["zero_stage"] == 2 and result["memory"] is None
    assert result["unresolved"] == ["optimizer.params.lr", "memory"]
    assert result["settings"]["optimizer.params.lr"] is None
    assert len(result["warnings"]) == 1 and "loss_scale_window" in result["warnings"][0]
    text = " ".join(run(AUTO, "--world-size", 4, *flags).split())
    for part in ["params.lr unresolved", "rank: unresolved", "0 to 3: 2 each", "overlap_comm"]:
        assert part in text, text


def flags_override_the_file():
    file = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    assert plan(file, 3)["global_batch"] == 24
    assert plan(file, 3, "--micro-batch", 1)["global_batch"] == 6
    result = plan(file, 3, "--global-batch=1e2", "--zero", 3, "--precision", "bf16")
    assert (result["global_batch"], result["micro_batch"], result["zero_stage"]) == (100, 4, 3)
    assert result["settings"]["precision"] == "bf16"


def flags_are_decimal_and_the_last_counts():
    result = plan({}, 1, "--global-batch", "none", "--global-batch", "010", "--json")
    assert result["global_batch"] == 10
    assert "--world-size N" in run({}, "--stpes", "--steps", "--help")


def memory_follows_stage_rule_and_offload():
    def bytes_each(rule="Adam", precision="bf16", **zero):
        file = {"train_batch_size": 4, "optimizer": {"type": rule}, "zero_optimization": zero}
        memory = plan(file, 4, "--params", "7e9", "--precision", precision)["memory"]
        assert "32 equal layers" in memory["note"]
        return memory["device_bytes"] / 7e9, memory["host_bytes"] / 7e9

    # Weights, then fp32 sums, masters and slots. The lent buffers add under a byte.
    assert 2 + 16 < bytes_each()[0] < 2 + 16 + 1
    assert 18 / 4 < bytes_each(stage=3)[0] < 18 / 4 + 1
    assert 2 + 12 < bytes_each("Lion")[0] < 2 + 12 + 1
    assert 2 + 8 < bytes_each("SGD")[0] < 2 + 8 + 1
    assert 2 + 16 < bytes_each("Lamb")[0] < 2 + 16 + 1
    # One slot. The scratch is three of the largest matrix, a 96th of the model, and two squares.
    scratch = bytes_each("Muon")[0] - bytes_each("Lion")[0]
    assert 3.5 * 4 / 96 < scratch < 5 * 4 / 96, scratch
    assert bytes_each(precision="fp32")[0] != bytes_each()[0]
    device, host = bytes_each(stage=2, cpu_offload=True)
    assert 2 < device < 3 and host > 16 / 4


def muon_is_planned_with_its_limits():
    file = {"train_batch_size": 4, "optimizer": {"type": "Muon", "params": {"muon_lr": 0.05}}}
    result = plan(file, 2, "--params", 32 * 12 * 64**2)
    rates = [result["settings"][f"optimizer.params.{half}_lr"] for half in ("muon", "adam")]
    assert rates == [0.05, 3e-4] and "width 64" in result["memory"]["note"]
    assert plan(file, 2, "--params", 100)["memory"] is None
    offloaded = file | {"zero_optimization": {"stage": 2, "cpu_offload": True}}
    assert "CUDA the engine refuses Muon" in run(offloaded, "--world-size", 2, "--params", "1e9")
    assert "refuses" not in run(file, "--world-size", 2)


def refusals_exit_2():
    good = {"train_batch_size": 4}
    for config, flags, part in [
        (AUTO, [], "--global-batch"),
        (good | {"optimizer": {"type": "OneBitLamb"}}, [], "OneBitLamb"),
        (good | {"optimizer": {"type": "Lamb"}, "sparse_attention": {"block": 16}}, [], "sparse"),
        (b'{\n"train_batch_size": SIZE}', [], "line 2, column 21"),
        (good, ["--params", "7.5"], "'7.5'"),
        (good, ["--world-size", 0], "--world-size"),
        (good, ["--stpes", 1], "--stpes"),
        (good, ["--steps"], "--steps needs a value"),
        (good, ["--steps", "--zero", 1], "--steps needs a value"),
        (good, ["--steps=", "5"], "unknown argument '5'"),
        (good, ["--steps", ""], "--steps must be a number, but is ''"),
        (good, ["--steps", "-1"], "'-1'"),
        (good, ["--steps", "0x10"], "'0x10'"),
        (good, ["--steps", "nan"], "'nan'"),
        (good, ["--precision", "fp16|bf16"], "--precision must be fp16|bf16|fp32"),
        (good, ["--config", "-absent"], "'-absent'"),
        (good, ["--"], "unknown argument '--'"),
    ]:
        assert part in run(config, "--world-size", 2, *flags, status=2)
        assert part in run(config, "--world-size", 2, "--json", *flags, status=2)["error"]


def any_text_stays_text():
    result = plan(b'{"train_batch_size": 4, "a\\"\\\\\xff\xc3\xa9": 1}', 1)
    assert result["ignored"][0].startswith('a"\\\ufffd\u00e9:'), result
    flags = ["--world-size", 1, "--json", "--config", os.fsdecode(b'no"\n\xff')]
    assert 'no"\n\ufffd' in run({}, *flags, status=2)["error"]


if __name__ == "__main__":
    shares_are_exact()
    what_is_not_known_is_unresolved()
    flags_override_the_file()
    flags_are_decimal_and_the_last_counts()
    memory_follows_stage_rule_and_offload()
    muon_is_planned_with_its_limits()
    refusals_exit_2()
    any_text_stays_text()

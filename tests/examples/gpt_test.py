"""Runs the GPT programs as a user would.

Usage: gpt_test.py FOLDER_OF_PROGRAMS CASE
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from small_gpt2 import small_gpt2

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(sys.argv[1])
ENGLISH = ROOT / "tests/data/english.txt"
TINY = ["--layers", 1, "--width", 16, "--heads", 2, "--sequence", 8, "--global-batch", 3]
# The least that fp8 products and MXFP8's blocks take. It follows TINY, and the last flag counts.
EIGHT_BITS = ["--width", 32, "--sequence", 16]


def run(program, *arguments, status=0):
    command = [PROGRAMS / program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode == 77:
        sys.exit(77)
    assert done.returncode == status, (command, done.returncode, done.stderr)
    return done.stderr if status else done.stdout


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def losses(folder, *arguments):
    log = folder / "log.jsonl"
    output = run("train_gpt", "--text", ENGLISH, "--log", log, *arguments)
    assert re.fullmatch("weights [0-9a-f]{16}", output.splitlines()[-1]), output
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    for number, step in enumerate(steps, 1):
        assert list(step)[:6] == ["step", "loss", "grad_norm", "loss_scale", "lr", "applied"]
        assert step["step"] == number and isinstance(step["applied"], bool)
    return [step["loss"] for step in steps]


def learns_in_each_precision(folder):
    ends = {}
    for precision in ("fp32", "fp16", "bf16"):
        curve = losses(folder, "--steps", 80, "--precision", precision)
        ends[precision] = sum(curve[-10:]) / 10
        assert len(curve) == 80 and ends[precision] < curve[0] * 2 / 3, curve
        assert abs(ends[precision] / ends["fp32"] - 1) < 0.02, ends


def learns_with_each_storage(folder):
    flags = [*TINY, "--steps", 60, "--lr", 0.01, "--precision", "bf16", "--state"]
    full, *others = (losses(folder, *flags, state) for state in ("fp32", "remainder", "stochastic"))
    for curve in others:
        assert abs(sum(curve[-10:]) / sum(full[-10:]) - 1) < 0.01, (curve, full)
    assert others[1] != full
    quadratic = losses(folder, *flags, "stochastic", "--random-bits", "quadratic")
    assert quadratic != others[1] and abs(sum(quadratic[-10:]) / sum(full[-10:]) - 1) < 0.01
    error = run("train_gpt", "--text", ENGLISH, "--random-bits", "quadratic", status=1)
    assert "needs --state stochastic, not fp32" in error, error
    error = run("train_gpt", "--text", ENGLISH, "--state", "stochastic", status=1)
    assert "needs --precision bf16, not fp16" in error, error


def records(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().splitlines()]


def learns_in_eight_bits(folder: Path) -> None:
    flags = [*TINY, *EIGHT_BITS, "--steps", 100, "--lr", 0.003, "--precision"]

    def end(*recipe: str) -> float:
        """Over four seeds, as rounding alone moves one run's loss by up to 2%."""
        total = 0.0
        for seed in range(1, 5):
            curve = losses(folder, *flags, *recipe, "--seed", seed)
            assert sum(curve[-20:]) / 20 < curve[0] * 2 / 3, curve
            skips = [s["cause"] for s in records(folder / "log.jsonl") if not s["applied"]]
            assert all(cause.startswith("fp8_") for cause in skips), skips
            assert seed > 1 or len(skips) <= 5, skips
            total += sum(curve[-20:])
        return total

    full = end("bf16")
    for recipe in (["fp8"], ["mxfp8"], ["bf16", "--state", "int8"], ["fp8", "--state", "int8"]):
        assert 0 < abs(end(*recipe) / full - 1) < 0.015, recipe
    assert "products are widened" in run("train_gpt", "--text", ENGLISH, *flags, "mxfp8")


def fp8_gradients_follow_bf16(folder: Path) -> None:
    """Large weights, so that a product's wrong orientation or scale shows at once."""
    flags = ["--weights", small_gpt2(folder), "--sequence", 16, "--global-batch", 3]
    flags += ["--steps", 3, "--lr", 0, "--precision"]
    ends = {}
    for precision in ("bf16", "fp8", "mxfp8"):
        losses(folder, *flags, precision)
        ends[precision] = last = records(folder / "log.jsonl")[-1]
        assert abs(last["loss"] / ends["bf16"]["loss"] - 1) < 0.01, ends
        assert abs(last["grad_norm"] / ends["bf16"]["grad_norm"] - 1) < 0.05, ends


def follows_pytorch(folder):
    flags = ["--weights", small_gpt2(folder), "--sequence", 16, "--global-batch", 3, "--in-order"]
    flags += ["--steps", 4, "--lr", 0.01, "--schedule", "constant", "--precision", "fp32"]
    curve = losses(folder, *flags)
    norm = json.loads((folder / "log.jsonl").read_text().splitlines()[0])["grad_norm"]
    # What tests/peers/gpt2.py prints for the same model in transformers.
    expected = [6.081794, 5.873468, 4.38243, 5.117812, 4.16078]
    assert distance([norm, *curve], expected) < 1e-4, (norm, curve)


def one_digest_on_any_ranks(folder):
    flags = "--steps 3 --global-batch 13 --precision bf16"
    script = ROOT / "scripts/lib/same-digest.sh"
    runs = ["1 --zero 0", "2 --zero 1", "3 --zero 3", "4 --zero 2"]
    subprocess.run([script, PROGRAMS / "train_gpt", ENGLISH, flags, *runs], check=True)


def learns_with_muon(folder):
    flags = [*TINY, "--steps", 30, "--lr", 0.01]
    muon = losses(folder, *flags, "--optimizer", "muon")
    assert sum(muon[-5:]) / 5 < 0.8 * muon[0] and distance(muon, losses(folder, *flags)) > 1e-2
    config = {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}}
    named = losses(folder, *flags, "--config", write(folder, "muon.json", json.dumps(config)))
    assert sum(named[-5:]) / 5 < 0.8 * named[0], named


def learns_by_local_steps(folder):
    log = folder / "log.jsonl"
    flags = ["--text", ENGLISH, *TINY, "--global-batch", 8, "--steps", 42, "--lr", 0.01]
    flags += ["--local-steps", 4, "--log", log]
    flags += ["--save", folder / "run", "--resume", folder / "run"]
    for ranks, more in ((4, ["--stop-after", 20]), (2, [])):
        command = [ROOT / "scripts/lib/mpirun.sh", ranks, PROGRAMS / "train_gpt", *flags, *more]
        output = subprocess.check_output(list(map(str, command)), text=True)
    assert "resumed after step 20" in output and "met after step 42: 2 step(s)" in output, output
    steps = [json.loads(line) for line in log.read_text().splitlines()]
    assert [step["samples"] for step in steps] == [2] * 20 + [4] * 22
    meetings = {step["step"]: step["metrics"] for step in steps if "metrics" in step}
    assert list(meetings) == list(range(4, 42, 4))
    assert all(met["global_batch"] == 8 and met["drift"] > 0 for met in meetings.values()), meetings
    assert meetings[40]["mean_loss"] < 0.7 * meetings[4]["mean_loss"], meetings


def names_bad_input(folder):
    text = ["--text", ENGLISH]
    for arguments, message in [
        (["--text", folder / "absent"], "cannot read"),
        (["--text", folder], "cannot read"),
        (["--text", write(folder, "empty", "")], "has 0 bytes"),
        (
            ["--text", write(folder, "short", "abc")],
            "has 3 bytes, but the program needs at least 65",
        ),
        (["--tokens", write(folder, "words", "1 2\n3 x4")], "line 2"),
        (["--tokens", write(folder, "high", "1 300")], "token 300"),
        ([], "--text"),
        ([*text, "--precision", "fp4"], "'fp4'"),
        ([*text, "--state", "int8"], "needs --precision bf16, fp8 or mxfp8, not fp16"),
        ([*text, "--precision", "fp8", "--state", "remainder"], "needs --precision bf16, not fp8"),
        ([*text, "--precision", "mxfp8", "--width", 48], "--width is 48"),
        ([*text, "--precision", "fp8", "--device", "cuda", "--width", 24], "--width is 24"),
        ([*text, "--precision", "fp8", "--device", "cuda", "--sequence", 20], "--sequence is 20"),
        ([*text, "--local-steps", 0], "--local-steps"),
        ([*text, "--outer", "bmuf"], "--outer needs --local-steps"),
        ([*text, "--local-steps", 4, "--zero", 1], "cannot have a ZeRO stage"),
        ([*text, "--local-steps", 4, "--recover"], "cannot have a recovery policy"),
        ([*text, "--local-steps", 4, "--save", folder / "run", "--save-every", 6], "is 6"),
        ([*text, "--lr", "fast"], "'fast'"),
        ([*text, "--lr", "-1"], "-1"),
        ([*text, "--heads", 5], "--heads is 5"),
        ([*text, "--stepz", 5], "'--stepz'"),
        ([*text, "--steps"], "needs a value"),
        ([*text, "--log", "--recover"], "--log needs a value"),
        ([*text, "--steps", "0x10"], "'0x10'"),
        ([*text, "--seed", "-1"], "--seed must be a whole number"),
        ([*text, "--lr="], "--lr must be a number, but is ''"),
        ([*text, "--recover=false"], "recover"),
        ([*text, "--log", folder / "absent" / "log"], "cannot write"),
        ([*text, "--weights", folder / "short"], "short"),
        ([*text, "--weights", small_gpt2(folder, vocabulary=300)], "--tokens"),
        ([*text, "--weights", small_gpt2(folder, blocks=(0, 2))], "no block 1"),
        ([*text, "--weights", small_gpt2(folder, blocks=(0,), scaled=True)], "no quantized model"),
        (["--text", folder / "short", "--log", folder / "short"], "would overwrite"),
    ]:
        error = run("train_gpt", *arguments, status=1)
        assert message in error, (message, error)
    assert "--global-batch" in run("train_gpt", "--help")


def reads_token_files(folder):
    ids = list(range(40, 90))
    lines = " ".join(map(str, ids[:20])) + "\n" + " ".join(map(str, ids[20:]))
    saved = [lines, json.dumps(ids, indent=1), "\ufeff" + lines.replace("\n", "\r\n\r\n")]
    sources = [["--text", write(folder, "bytes", bytes(ids))]]
    saved += [("\ufeff" + lines).encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le")]
    # One shell wrote the first line, and another appended the second.
    saved.append(lines[:60].encode("utf-16") + lines[60:].encode())
    for i, content in enumerate(saved):
        sources.append(["--tokens", write(folder, str(i), content)])
    digests = {run("train_gpt", *source, "--steps", 2, *TINY).split()[-1] for source in sources}
    assert len(digests) == 1, digests


def prompts():
    lengths = (29, 32, 21, 13)
    return [" ".join(str((7 * i * i + length) % 256) for i in range(length)) for length in lengths]


def generate(folder, lines, *arguments):
    """The new tokens, and for each prompt its logits at every step."""
    path = write(folder, "prompts", "\n".join(lines))
    dump = folder / "logits"
    output = run("generate", "--tokens", path, "--logits", dump, *arguments)
    values = memoryview(dump.read_bytes()).cast("f").tolist()
    rows = [values[at : at + 256] for at in range(0, len(values), 256)]
    return output.splitlines(), [sum(rows[i :: len(lines)], []) for i in range(len(lines))]


def distance(first, second):
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def padding_changes_no_token(folder):
    for precision, tolerance in (("fp32", 1e-5), ("fp16", 5e-3)):
        flags = ["--weights", small_gpt2(folder), "--precision", precision, "--new-tokens"]
        together, logits = generate(folder, prompts(), *flags, 8)
        # A model that repeated itself would prove nothing.
        assert len(set(together)) == 4 and all(len(set(line.split())) > 2 for line in together)
        listed = json.dumps([list(map(int, prompt.split())) for prompt in prompts()], indent=1)
        assert generate(folder, [listed], *flags, 8)[0] == together
        for prompt, tokens, scores in zip(prompts(), together, logits, strict=True):
            alone, (own,) = generate(folder, [prompt], *flags, 8)
            assert alone == [tokens] and distance(own, scores) < tolerance
            # The cache gives what a pass over the whole text gives.
            _, (whole,) = generate(folder, [f"{prompt} {tokens.rsplit(' ', 1)[0]}"], *flags, 1)
            assert distance(whole, own[-256:]) < tolerance


def cuda_learns_with_each_storage(folder):
    flags = [*TINY, "--steps", 30, "--lr", 0.01, "--precision", "bf16", "--state"]
    for state in (["remainder"], ["stochastic"], ["stochastic", "--random-bits", "quadratic"]):
        device = losses(folder, *flags, *state, "--device", "cuda")
        assert sum(device[-5:]) / 5 < 0.8 * device[0], device
        assert distance(device, losses(folder, *flags, *state)) < 1e-2


def cuda_learns_in_eight_bits(folder: Path) -> None:
    flags = [*TINY, *EIGHT_BITS, "--steps", 6, "--lr", 0.01, "--precision"]
    for recipe in (["fp8", "--zero", 3], ["mxfp8", "--state", "int8"]):
        device = losses(folder, *flags, *recipe, "--device", "cuda")
        gap = distance(device, losses(folder, *flags, *recipe))
        print(f"{recipe[0]}: losses differ by at most {gap:.1e}")
        assert device[-1] < 0.9 * device[0] and gap < 2e-2, device


def cuda_follows_the_cpu_with_muon(folder):
    flags = [*TINY, "--steps", 20, "--lr", 0.01, "--optimizer", "muon"]
    device = losses(folder, *flags, "--device", "cuda")
    assert device[-1] < 0.9 * device[0] and distance(device, losses(folder, *flags)) < 1e-2, device


def cuda_follows_the_cpu(folder):
    for precision, tolerance in (("fp32", 1e-4), ("fp16", 2e-3), ("bf16", 1e-2)):
        flags = [*TINY, "--steps", 8, "--lr", 0.02, "--precision", precision]
        device = losses(folder, *flags, "--device", "cuda", "--zero", 3)
        gap = distance(device, losses(folder, *flags))
        print(f"{precision}: losses differ by at most {gap:.1e}")
        assert gap < tolerance
    flags = ["--precision", "fp32", "--new-tokens", 3, "--layers", 1]
    device = generate(folder, prompts(), *flags, "--device", "cuda")
    host = generate(folder, prompts(), *flags)
    assert device[0] == host[0] and distance(device[1][3], host[1][3]) < 1e-5


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[2]](Path(scratch))

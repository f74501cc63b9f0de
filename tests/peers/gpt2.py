"""Compares the GPT example with transformers on distilgpt2, which it downloads.

Usage: gpt2.py FOLDER_OF_PROGRAMS ENGLISH_TEXT_FILE
It needs torch and transformers. `scripts/study peers` installs them and runs it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

TESTS = Path(__file__).resolve().parents[1]
sys.path.append(str(TESTS / "examples"))
from small_gpt2 import small_gpt2  # noqa: E402

NAME = "distilbert/distilgpt2"
STEPS, BATCH, SEQUENCE, RATE = 20, 2, 64, 5e-5
NEW_TOKENS = 12


def load():
    # In evaluation mode, because the example has no dropout.
    return GPT2LMHeadModel.from_pretrained(NAME, dtype=torch.float32).eval()


def run(program, lines, *arguments):
    tokens = folder / "tokens.txt"
    tokens.write_text("\n".join(" ".join(map(str, line)) for line in lines))
    command = [Path(sys.argv[1], program), "--weights", weights, "--tokens", tokens, *arguments]
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout


def generate(prompts, precision):
    flags = ["--precision", precision, "--new-tokens", NEW_TOKENS, "--logits", folder / "logits"]
    lines = run("generate", prompts, *flags).splitlines()
    logits = np.fromfile(folder / "logits", np.float32).reshape(NEW_TOKENS, len(prompts), -1)
    return [list(map(int, line.split())) for line in lines], logits


def compare_generation(ids):
    # An eighth of 1452, 1588, 1055 and 650, since the model has 1,024 positions.
    prompts = [ids[500 * i :][:length] for i, length in enumerate((182, 199, 132, 81))]
    for precision in ("fp16", "fp32"):
        together, logits = generate(prompts, precision)
        alone = [generate([prompt], precision)[0][0] for prompt in prompts]
        print(f"{precision}: the padded batch equals each prompt alone: {together == alone}")
        assert together == alone

    model, gap = load(), 0.0
    for i, (prompt, tokens) in enumerate(zip(prompts, together, strict=True)):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
        assert expected.argmax(-1).tolist() == tokens
        gap = max(gap, np.abs(expected.numpy() - logits[:, i]).max())
    print(f"fp32: logits up to {np.abs(logits).max():.0f} differ by at most {gap:.1e}")
    assert gap < 1e-3


def torch_steps(model, ids, steps=STEPS, batch_size=BATCH, length=SEQUENCE, rate=RATE):
    """Each step's loss and gradient norm."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.95))
    for step in range(steps):
        starts = range(step * batch_size * length, (step + 1) * batch_size * length, length)
        batch = torch.tensor([ids[start : start + length + 1] for start in starts])
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item(), norm.item()


def print_small_model():
    """The figures that tests/examples/gpt_test.py holds the example to."""
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=128, n_layer=2, n_head=2)
    model = GPT2LMHeadModel(config).eval()
    model.transformer.load_state_dict(load_file(small_gpt2(folder)))
    ids = list((TESTS / "data/english.txt").read_bytes())
    steps = list(torch_steps(model, ids, steps=4, batch_size=3, length=16, rate=0.01))
    print("small model:", [round(x, 6) for x in (steps[0][1], *(loss for loss, _ in steps))])


def compare_training(ids):
    expected = np.array([loss for loss, _ in torch_steps(load(), ids)])
    flags = ["--steps", STEPS, "--global-batch", BATCH, "--sequence", SEQUENCE, "--lr", RATE]
    flags += ["--schedule", "constant", "--in-order", "--log", folder / "log"]
    within = []
    for precision, tolerance in (("fp32", 1e-3), ("fp16", 2e-2), ("bf16", 2e-2)):
        run("train_gpt", [ids], *flags, "--precision", precision)
        steps = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
        gap = np.abs(np.array([step["loss"] for step in steps]) - expected).max()
        skips = sum(not step["applied"] for step in steps)
        print(f"{precision}: {STEPS} steps stay within {gap:.1e} of fp32 PyTorch, {skips} skipped")
        within.append(gap < tolerance)
    assert all(within)


if __name__ == "__main__":
    weights = hf_hub_download(NAME, "model.safetensors")
    english = " ".join(Path(sys.argv[2]).read_text().split())
    token_ids = AutoTokenizer.from_pretrained(NAME)(english, verbose=False)["input_ids"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print_small_model()
        compare_training(token_ids)
        compare_generation(token_ids)

"""A real model whose forward pass overflows fp16."""

import sys

import flan_t5
import keel_torch
import pytest
import torch

OVERFLOWING = [f"encoder.block.{i}.layer.1.DenseReluDense.wo" for i in (6, 7)]


@pytest.fixture(autouse=True)
def quick_products():
    with flan_t5.QuickProducts():
        yield


@pytest.fixture(scope="module")
def batch():
    return flan_t5.make_batches(1, size=2)[0]


def fp16(enabled=True):
    return torch.autocast(flan_t5.DEVICE, torch.float16, enabled=enabled)


def test_the_first_report_names_the_module_under_peft_and_checkpointing(batch):
    import peft

    model = peft.get_peft_model(flan_t5.load_model(), peft.LoraConfig(target_modules=["q", "wo"]))
    model.gradient_checkpointing_enable()
    model.train()
    optimizer = keel_torch.AdamW(model.named_parameters(), loss_scale="dynamic")
    keel_torch.watch(model, optimizer)

    def step():
        torch.manual_seed(1)
        with fp16():
            loss = model(**batch).loss
        optimizer.backward(loss / 64)
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.report()

    report = step()
    assert report.probe in [f"base_model.model.{name}.base_layer" for name in OVERFLOWING]
    assert (report.probe_pass, report.applied, report.next_loss_scale) == ("forward", False, 65536)
    keel_torch.keep_in_fp32(model, keel_torch.audit_fp16(model, lambda: model(**batch)))
    assert step().applied


@pytest.mark.parametrize("half", [False, True])
def test_a_few_modules_in_fp32_give_fp32s_loss(batch, half):
    model = flan_t5.load_model().requires_grad_(False)
    expected = model(**batch).loss.item()
    with fp16(not half):
        model.to(torch.float16 if half else torch.float32)
        # With fp16 weights the model clamps its infinities, and is only wrong.
        assert model(**batch).loss.item() != pytest.approx(expected, rel=2e-3)
        misfits = keel_torch.audit_fp16(model, lambda: model(**batch).loss)
        peaks = {misfit.name: misfit.peak for misfit in misfits}
        assert peaks[OVERFLOWING[1]] == pytest.approx(84_000, rel=0.1) and len(misfits) < 12
        keel_torch.keep_in_fp32(model, misfits)
        streams = []
        for block in model.encoder.block[6:]:
            block.register_forward_hook(lambda _, __, out: streams.append(out[0].abs().max()))
        assert model(**batch).loss.item() == pytest.approx(expected, rel=2e-3)
    assert all(65504 < peak < 1e6 for peak in streams) and streams


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--steps", "2", "--plot", str(tmp_path / "plot.png")])
    flan_t5.main()
    printed = capsys.readouterr().out
    assert "PyTorch's scaler: loss nan, scale 16384" in printed
    assert f"forward pass failed; first bad output from '{OVERFLOWING[0]}'" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

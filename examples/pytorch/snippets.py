"""The manual's PyTorch code. The tests run each function."""

from collections.abc import Callable, Iterable
from typing import Any

import keel_torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def loop(model: Any, batches: Iterable[Any], device: str) -> keel_torch.Report:
    # [loop]
    opt = keel_torch.AdamW(model.named_parameters(), lr=3e-4, max_grad_norm=1, loss_scale="dynamic")
    keel_torch.watch(model, opt)  # Optional: reports then name the module at fault.

    for batch in batches:
        with torch.autocast(device, torch.float16):
            loss = model(**batch).loss
        opt.backward(loss)
        opt.step()
        opt.zero_grad()
        if not opt.report().applied:
            print(opt.report())
    # [end]
    return opt.report()


def muon_for_gpt2(model: Any) -> keel_torch.Muon:
    # [muon]
    named = [*model.named_parameters()]
    qkv = [(name, p) for name, p in named if ".c_attn." in name]
    hidden = [(name, p) for name, p in named if ".h." in name and ".c_attn." not in name]
    rest = [(name, p) for name, p in named if ".h." not in name]  # Embeddings and the last norm.
    groups: list[dict[str, Any]] = [
        {"params": qkv, "split": (1, 1, 1)},
        {"params": hidden},
        {"params": rest, "use_muon": False},
    ]
    opt = keel_torch.Muon(groups, 3e-3, adjust_lr_fn="match_rms_adamw", transposed=True)
    # [end]
    return opt


def averaged(model: Any, opt: keel_torch.Optimizer, evaluate: Callable[[], float]) -> Any:
    own_loss = evaluate()
    # [average]
    with opt.averaged(model):  # For an optimizer with average=0.999, say.
        loss = evaluate()
    weights = opt.average_state_dict(model)
    # [end]
    return own_loss, loss, weights


def any_optimizer(model: Any, batches: Iterable[Any], device: str) -> keel_torch.Report:
    opt = torch.optim.Adafactor(model.named_parameters())
    # [scaler]
    scaler = keel_torch.GradScaler()  # In place of torch.amp.GradScaler().

    for batch in batches:
        with torch.autocast(device, torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        if not scaler.report().applied:
            print(scaler.report())
    # [end]
    return scaler.report()


def accelerated(accelerator: Any, model: Any) -> tuple[Any, Any]:
    # [accelerate]
    accelerator.scaler = keel_torch.GradScaler()  # Before prepare.
    model, opt = accelerator.prepare(model, keel_torch.AdamW(model.named_parameters()))
    # [end]
    return model, opt


def save(model: Any, opt: keel_torch.Optimizer, folder: Any) -> None:
    # [save]
    weights, state = get_state_dict(model, opt)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    # [end]


def resume(model: Any, opt: keel_torch.Optimizer, folder: Any) -> None:
    # [resume]
    weights, state = get_state_dict(model, opt)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)
    # [end]


def fp8_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # [casts]
    a, b = keel_torch.quantize(x), keel_torch.quantize(weight, count=True)
    y = torch._scaled_mm(a.codes, b.codes.t(), a.scale, b.scale.t(), out_dtype=torch.bfloat16)
    print(b.counts().flushed, (keel_torch.dequantize(b) - weight).abs().max())
    # [end]
    return y


def delayed(gradients: Iterable[torch.Tensor], device: str) -> keel_torch.Quantized:
    # [delayed]
    history = keel_torch.AmaxHistory(torch.float8_e5m2, length=16, device=device)

    for gradient in gradients:
        q = keel_torch.quantize(gradient, scaling=history, transposed=True)
        history.advance()
    # [end]
    return q


def trainer(model: Any, args: Any, data: Any) -> keel_torch.Report:
    # [trainer]
    trainer = keel_torch.hf.Trainer(model=model, args=args, train_dataset=data, global_batch=512)
    trainer.train()
    # [end]
    return trainer.report()

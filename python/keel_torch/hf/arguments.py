"""What `TrainingArguments` come to under keel, and those that it refuses."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import TrainingArguments

from .._tensors import parameters_in
from ..optimizer import Optimizer
from ..rules import SGD, AdamW, Lion

_OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw_torch": AdamW,
    "adamw_torch_fused": AdamW,
    "sgd": SGD,
    "lion_32bit": Lion,
}


def _name(choice: Any) -> Any:
    return getattr(choice, "value", choice)


def check_arguments(args: TrainingArguments, global_batch: int | None) -> None:
    if args.deepspeed or args.deepspeed_plugin is not None:
        raise ValueError(
            "keel: deepspeed takes the step itself, so it cannot be used; shard with fsdp instead"
        )
    if _name(args.optim) not in _OPTIMIZERS:
        raise ValueError(f"keel: optim={_name(args.optim)!r} is not one of {list(_OPTIMIZERS)}")
    if args.fsdp_plugin_args is not None and args.fsdp_plugin_args.get("fsdp_version") != 2:
        raise ValueError("keel: fsdp needs version 2 in fsdp_config")
    if global_batch is None:
        return
    if not isinstance(global_batch, int) or isinstance(global_batch, bool) or global_batch < 1:
        raise ValueError(f"keel: global_batch must be a whole number above 0, not {global_batch!r}")
    if args.gradient_accumulation_steps not in (1, getattr(args, "_keel_rounds", 1)):
        raise ValueError(
            "keel: global_batch takes the place of gradient_accumulation_steps, which is "
            f"{args.gradient_accumulation_steps}; leave that out"
        )
    config = args.accelerator_config
    changes_batches = {
        "train_sampling_strategy": args.train_sampling_strategy not in ("random", "sequential"),
        "dataloader_in_order": not args.dataloader_in_order,
        "parallelism_config": args.parallelism_config is not None,
        "accelerator_config": config.split_batches or config.dispatch_batches,
        "n_gpu": args.n_gpu > 1,
    }
    for name, refused in changes_batches.items():
        if refused:
            raise ValueError(
                f"keel: {name}={getattr(args, name)!r} cannot go with global_batch, which deals "
                "the samples out itself, to one process for each device"
            )


def optimizer_for(args: TrainingArguments) -> tuple[type[Optimizer], dict[str, Any]]:
    kind = _OPTIMIZERS[_name(args.optim)]
    settings: dict[str, Any] = {"lr": args.learning_rate}
    if kind is SGD:
        # transformers knows what optim_args may say of it.
        return kind, transformers.Trainer.get_optimizer_cls_and_kwargs(args)[1]
    if args.optim_args:
        raise ValueError(f"keel: optim_args={args.optim_args!r} means nothing to {kind.__name__}")
    settings["betas"] = args.adam_beta1, args.adam_beta2
    return kind, settings | ({"eps": args.adam_epsilon} if kind is AdamW else {})


def apply_arguments(optimizer: Optimizer, args: TrainingArguments, options: dict[str, Any]) -> None:
    """Gives an optimizer the arguments' clip, a loss scale if it needs one, and `options`."""
    settings = replace(optimizer._stepper.settings, **options)
    clip = args.max_grad_norm if 0 < args.max_grad_norm < float("inf") else None
    own = optimizer.__dict__.setdefault("_clip_before_trainer", settings.max_grad_norm)
    if own not in (None, clip):
        raise ValueError(
            f"keel: the optimizer's max_grad_norm is {own}, but the TrainingArguments' is "
            f"{args.max_grad_norm}; give it only there"
        )
    settings = replace(settings, max_grad_norm=clip)
    trained = [p for p in parameters_in(optimizer.param_groups) if p.requires_grad]
    in_fp16 = args.fp16 or any(parameter.dtype == torch.float16 for parameter in trained)
    if in_fp16 and settings.loss_scale is None and "loss_scale" not in options:
        settings = replace(settings, loss_scale="dynamic")
    if settings != optimizer._stepper.settings:
        optimizer._change_settings(settings)

"""`keel_torch.hf.Trainer`."""

import math

import accelerate
import keel_torch
import pytest
import snippets
import torch
import transformers
from keel_torch.hf.batches import BatchPlan
from support import assert_equal, on_ranks, weights
from torch import nn


def tiny_model(kind="gpt2", dropout=0.0):
    torch.manual_seed(1)
    if kind == "t5":  # Its loss is a plain mean, whatever it is told of the tokens.
        sizes = dict(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)
    rates = dict(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=0.0)
    sizes = dict(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def samples(count=23):
    """Each has from 0 to 8 labels, and starts with its number."""
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(1))
    tokens[:, 0] = torch.arange(count)
    labels = tokens.masked_fill(torch.arange(8) >= torch.arange(count)[:, None] % 9, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def trainer_for(folder, model=None, kind=keel_torch.hf.Trainer, keel=None, data=None, **arguments):
    usual = dict(max_steps=6, learning_rate=0.01, adam_epsilon=1e-5, weight_decay=0.1)
    usual |= dict(per_device_train_batch_size=2, logging_steps=1, save_steps=4, warmup_steps=1)
    usual |= dict(use_cpu=True, disable_tqdm=True, report_to=[])
    args = transformers.TrainingArguments(str(folder), **usual | arguments)
    model = model or tiny_model()
    return kind(model=model, args=args, train_dataset=data or samples(), **keel or {})


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    "arguments",
    [
        dict(gradient_accumulation_steps=3, max_grad_norm=0.3, adam_beta2=0.9),
        dict(optim="sgd", optim_args="momentum=0.9", max_grad_norm=0, lr_scheduler_type="cosine"),
    ],
)
def test_arguments_mean_what_they_did(arguments, tmp_path):
    kinds = (keel_torch.hf.Trainer, transformers.Trainer)
    arguments |= dict(per_device_train_batch_size=3)
    ours, theirs = (trainer_for(tmp_path, kind=kind, **arguments) for kind in kinds)
    ours.train()
    theirs.train()
    torch.testing.assert_close(weights(ours.model), weights(theirs.model))
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-4)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_skip_holds_the_schedule_and_is_logged(fp16, tmp_path):
    trainer = trainer_for(tmp_path, fp16=fp16, warmup_steps=0, per_device_train_batch_size=8)
    types = []

    def spoil(_, __, output):
        types.append(output.dtype)
        return output * (math.nan if trainer.state.global_step in (1, 2) else 1)

    trainer.model.transformer.h[0].mlp.c_fc.register_forward_hook(spoil)
    trainer.train()
    assert set(types) == {torch.float16 if fp16 else torch.float32}
    assert logged(trainer, "cause") == ["none", *["non_finite_loss"] * 2, *["none"] * 3]
    assert logged(trainer, "learning_rate") == pytest.approx([n / 600 for n in (6, 5, 5, 5, 4, 3)])
    assert list(map(math.isnan, logged(trainer, "loss"))) == [False, True, True] + [False] * 3
    assert logged(trainer, "loss_scale") == [65536 if fp16 else 1] * 6
    assert logged(trainer, "skipped_steps")[-1] == trainer.report().skips == 2
    assert "'transformer.h.0.mlp.c_fc'" in trainer.state.log_history[2]["report"]


@pytest.mark.parametrize(("global_batch", "state"), [(None, "fp32"), (5, "fp32"), (None, "int8")])
def test_a_checkpoint_resumes_exactly(global_batch, state, tmp_path):
    def run(checkpoint):
        scale = keel_torch.DynamicScale(initial=64, window=5)
        options = dict(loss_scale=scale, state=state)
        keel = dict(global_batch=global_batch, optimizer_options=options)
        model = tiny_model(dropout=0.1).half()
        trainer = trainer_for(
            tmp_path, model, keel=keel, max_steps=7, per_device_train_batch_size=3
        )
        trainer.train(checkpoint)
        return weights(model), logged(trainer, "loss_scale"), logged(trainer, "grad_norm")

    unbroken = run(None)
    assert unbroken[1][-1] == 128
    assert_equal(run(str(tmp_path / "checkpoint-4")), unbroken)


def test_a_run_of_transformers_trainer_can_be_taken_over(tmp_path):
    first = trainer_for(tmp_path, kind=transformers.Trainer, per_device_train_batch_size=4)
    first.train()
    torch.save(torch.amp.GradScaler("cpu", 512).state_dict(), tmp_path / "checkpoint-4/scaler.pt")
    keel = dict(optimizer_options=dict(loss_scale="dynamic"))
    second = trainer_for(tmp_path, keel=keel, per_device_train_batch_size=4)
    second.train(str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(weights(second.model), weights(first.model))
    assert second.report().loss_scale == 512


def test_the_users_own_optimizer_gets_the_arguments_clip(tmp_path):
    model = tiny_model()
    keel = dict(optimizers=(keel_torch.Lion(model.parameters()), None))
    trainer = trainer_for(tmp_path, model, keel=keel, max_grad_norm=0.01, max_steps=1)
    trainer.train()
    assert trainer.report().clip_factor * trainer.report().grad_norm == pytest.approx(0.01)
    with pytest.raises(ValueError, match="one of keel's, but is torch.optim.*Adagrad"):
        keel = dict(optimizers=(torch.optim.Adagrad(model.parameters()), None))
        trainer_for(tmp_path, model, keel=keel).train()


@pytest.mark.parametrize(
    ("arguments", "global_batch", "words"),
    [
        (dict(optim="adafactor"), None, "optim='adafactor'"),
        (dict(optim_args="rank=4"), None, "optim_args='rank=4'"),
        (dict(gradient_accumulation_steps=2), 8, "gradient_accumulation_steps, which is 2"),
        (dict(train_sampling_strategy="group_by_length"), 8, "train_sampling_strategy"),
        (dict(dataloader_drop_last=True), 24, "23 samples.*global_batch=24"),
        (dict(), 0, "global_batch.*0"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_named(arguments, global_batch, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        trainer_for(tmp_path, keel=dict(global_batch=global_batch), **arguments).train()


def test_the_manuals_code_trains(tmp_path):
    batches = [torch.utils.data.default_collate(samples())] * 3
    for loop in (snippets.loop, snippets.any_optimizer):
        assert loop(tiny_model(), batches, "cpu").updates == 3
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, num_train_epochs=2)
    assert snippets.trainer(tiny_model(), args, samples()).updates == 2


def test_it_mixes_with_the_seq2seq_trainer(tmp_path):
    class Mixed(keel_torch.hf.Trainer, transformers.Seq2SeqTrainer):
        pass

    args = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, max_steps=1)
    trainer = Mixed(tiny_model("t5"), args, train_dataset=samples(), global_batch=9)
    trainer.train()
    assert trainer.report().applied


def test_a_plain_accelerator_can_have_keels_scaler():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(1, 1)
    model, optimizer = snippets.accelerated(accelerator, model)
    for factor in (1, math.nan):
        accelerator.backward(model(torch.ones(1)).sum() * factor)
        optimizer.step()
        assert accelerator.optimizer_step_was_skipped == math.isnan(factor)
    assert accelerator.scaler.report().cause == "non_finite_loss"


def test_deepspeed_is_refused(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    args.deepspeed = "ds_config.json"
    with pytest.raises(ValueError, match="deepspeed"):
        keel_torch.hf.Trainer(nn.Linear(1, 1), args)


def test_saved_arguments_serve_again_and_may_change(tmp_path):
    trainer_for(tmp_path, keel=dict(global_batch=5), max_steps=1).train()
    args = torch.load(tmp_path / "checkpoint-1" / "training_args.bin", weights_only=False)
    trainer = keel_torch.hf.Trainer(tiny_model(), args, train_dataset=samples(), global_batch=5)
    for clip in (0.01, 0.02):
        trainer.args.max_grad_norm = clip
        trainer.train()
        assert trainer.report().clip_factor * trainer.report().grad_norm == pytest.approx(
            clip, 1e-4
        )


def test_a_resume_with_another_global_batch_is_refused(tmp_path):
    trainer_for(tmp_path, keel=dict(global_batch=5), max_steps=1).train()
    with pytest.raises(ValueError, match="global_batch=5, but that is now 6.*ignore_data_skip"):
        trainer_for(tmp_path, keel=dict(global_batch=6)).train(True)


@pytest.mark.parametrize(("world", "shares"), [(64, {8}), (96, {5, 6}), (1024, {0, 1})])
def test_each_sample_of_an_update_is_taken_once(world, shares):
    plans = [BatchPlan(512, 512, 1, rank, world, 1, False) for rank in range(world)]
    taken = [sum(plan.passes(), []) for plan in plans]
    assert sorted(sum(taken, [])) == list(range(512)) and set(map(len, taken)) == shares
    assert {len(list(plan)) for plan in plans} == {len(plan) for plan in plans} == {max(shares)}


def global_batch_runs(folder, checkpoint=None):
    results = []
    for kind in ("gpt2", "t5"):
        trainer = trainer_for(
            folder / kind,
            tiny_model(kind),
            keel=dict(global_batch=7),
            save_steps=2,
            include_num_input_tokens_seen="all",
        )
        trainer.train(checkpoint and str(checkpoint / kind / "checkpoint-2"))
        logs = [logged(trainer, key) for key in ("loss", "grad_norm", "num_input_tokens_seen")]
        results.append([weights(trainer.model), *map(torch.tensor, logs)])
    return results


def whole_batch_run(folder, kind):
    """One pass for each update, with no weighting of keel's."""
    order = [i for e in (0, 1) for i in BatchPlan(23, 7, 7, 0, 1, 42, False, e).passes()]
    data = samples()
    batches = [torch.utils.data.default_collate([data[i] for i in update]) for update in order]
    keel = dict(data_collator=lambda one: one[0])
    arguments = dict(per_device_train_batch_size=1, train_sampling_strategy="sequential")
    trainer = trainer_for(
        folder, tiny_model(kind), transformers.Trainer, keel, batches, **arguments
    )
    trainer.train()
    return weights(trainer.model)


def test_any_number_of_ranks_reaches_the_same_weights(tmp_path):
    alone = global_batch_runs(tmp_path / "1")
    for kind, (ends, *_) in zip(("gpt2", "t5"), alone, strict=True):
        torch.testing.assert_close(ends, whole_batch_run(tmp_path / "whole", kind))
    runs = [on_ranks(n, global_batch_runs, tmp_path, tmp_path / str(n))[-1] for n in (2, 3)]
    runs.append(on_ranks(3, global_batch_runs, tmp_path, tmp_path / "2-3", tmp_path / "2")[-1])
    runs.append(global_batch_runs(tmp_path / "3-1", tmp_path / "3"))
    for run in runs:
        torch.testing.assert_close(run, alone)


def test_it_takes_muon_and_an_average_and_resumes(tmp_path):
    def run(resume=None):
        model = tiny_model()
        keel = dict(optimizers=(snippets.muon_for_gpt2(model), None))
        trainer = trainer_for(tmp_path, model, keel=keel | dict(optimizer_options={"average": 0.5}))
        trainer.train(resume)
        return weights(model), trainer.optimizer.optimizer.average_state_dict(model)

    unbroken = run()
    assert not torch.equal(unbroken[0][0], unbroken[1]["transformer.wte.weight"])
    assert_equal(run(str(tmp_path / "checkpoint-4")), unbroken)

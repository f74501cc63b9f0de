#include <string>

#include "io/deepspeed/support.hpp"

namespace test {

std::string const all_auto = R"({
  "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
  "gradient_accumulation_steps": "auto", "gradient_clipping": "auto",
  "fp16": {"enabled": "auto", "loss_scale_window": "auto"}, "bf16": {"enabled": "auto"},
  "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": "auto"},
  "optimizer": {"type": "AdamW",
                "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
  "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto",
    "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}}})";

keel::DeepSpeedValues const program_values{.global_batch = 48,
                                           .micro_batch = 3,
                                           .precision = keel::DType::bf16,
                                           .bucket_elements = 5000,
                                           .lr = 0.25,
                                           .beta1 = 0.5,
                                           .beta2 = 0.75,
                                           .eps = 0.125,
                                           .weight_decay = 0.375,
                                           .max_norm = 2,
                                           .warmup_steps = 7,
                                           .total_steps = 90};

TEST_CASE("each optimizer becomes its rule, with DeepSpeed's defaults") {
  auto const check = [](std::string const& key, auto rule) {
    check_mentions(policies(with(key)), {keel::detail::describe(rule)});
  };
  check(optimizer_key("Adam", R"("weight_decay": 0.1)"), keel::AdamW{.weight_decay = 0.1});
  check(optimizer_key("Adam", R"("adam_w_mode": false, "eps": 1e-6)"), keel::Adam{.eps = 1e-6});
  check(optimizer_key("AdamW", R"("adam_w_mode": false)"), keel::AdamW{.weight_decay = 0});
  check(optimizer_key("AdamW", R"("torch_adam": true)"), keel::AdamW{.weight_decay = 0.01});
  check(optimizer_key("SGD", R"("lr": 2, "momentum": 0.9, "nesterov": true, "dampening": 0)"),
        keel::Sgd{.lr = 2, .momentum = 0.9, .nesterov = true});
  check(optimizer_key("Lion"), keel::Lion{.lr = 1e-3, .beta2 = 0.999});
}

TEST_CASE("fp16 gets the loss scale that DeepSpeed would use") {
  auto const check = [](int stage, std::string_view settings, keel::AnyScale const& scale) {
    auto const config = with(concat(R"("zero_optimization": {"stage": )", stage,
                                    R"(}, "fp16": {"enabled": true, )", settings, "}"));
    CHECK(config.precision == keel::DType::f16);
    CHECK(config.scale.describe() == scale.describe());
  };
  check(2, "", keel::DeepSpeedScale{});
  check(1,
        R"("initial_scale_power": 32, "loss_scale_window": 50, "hysteresis": 3,
           "min_loss_scale": 0.5, "consecutive_hysteresis": true)",
        keel::DeepSpeedScale{0x1p32, 50, 3, 0.5, true});
  check(0, R"("hysteresis": 3)", keel::DeepSpeedScale{.hysteresis = 1, .raise_at_floor = false});
  check(3, R"("min_loss_scale": 0)", keel::DeepSpeedScale{.floor = 0x1p-126});
  check(3, R"("loss_scale": 128)", keel::StaticScale{128});
  CHECK(with(R"("bf16": {"enabled": true})").scale.describe() == keel::AnyScale{}.describe());
}

TEST_CASE("a growth window longer than the run is warned of") {
  auto const warnings = [](std::int64_t steps) {
    return one_text(with(R"("fp16": true, "zero_optimization": 2, "gradient_clipping": 0, )" +
                             optimizer_key("AdamW"),
                         {.overrides = {.total_steps = steps}})
                        .warnings);
  };
  check_mentions(warnings(750), {"loss_scale_window is 1000", "750", "18 overflows"});
  CHECK(warnings(5000).empty());
}

TEST_CASE("a clip of 0 means no clipping") {
  keel::StepFacts facts{};
  facts.grad_norm = 4;
  CHECK(with(R"("gradient_clipping": 0)").clip.clip_factor(facts) == 1);
  CHECK(with("").clip.clip_factor(facts) == 1);
  check_near(with(R"("gradient_clipping": 1)").clip.clip_factor(facts), 0.25, 1e-6);
  check_refused([] { keel::AnyClip(keel::ClipNorm{0}).validate(); }, {"ClipNorm.max_norm"});
}

TEST_CASE("older key names mean what the newer ones do") {
  auto const same = [](std::string const& older, std::string const& newer) {
    CHECK(policies(with(older)) == policies(with(newer)));
    CHECK(policies(with(older)) != policies(with("")));
    CHECK(with(older).ignored.empty());
  };
  same(R"("bfloat16": {"enabled": true})", R"("bf16": {"enabled": true})");
  same(R"("zero_optimization": true, "allgather_size": 5e6)",
       R"("zero_optimization": {"stage": 1, "reduce_bucket_size": 5e6})");
  same(R"("zero_optimization": {"cpu_offload": true})",
       R"("zero_optimization": {"offload_optimizer": {"device": "cpu"}})");
  same(optimizer_key("Adam", R"("max_grad_norm": 3)"),
       optimizer_key("Adam") + R"(, "gradient_clipping": 3)");
}

TEST_CASE("auto is filled from the program's values, and a missing one is named") {
  auto const config = keel::parse_deepspeed(all_auto, {.world = 4, .defaults = program_values});
  check_mentions(
      policies(config),
      {"bf16", keel::detail::describe(keel::AdamW{0.25, 0.5, 0.75, 0.125, 0.375}), "max_norm = 2",
       "warmup = 7", "total = 90", "bucket_elements = 5000", "samples = 48", "micro = 3"});
  CHECK(config.steps == 90);
  CHECK(config.warnings.empty());

  keel::DeepSpeedValues fewer = program_values;
  fewer.eps = fewer.max_norm = std::nullopt;
  check_refused([&] { return keel::parse_deepspeed(all_auto, {.defaults = fewer}); },
                {"no value for them: optimizer.params.eps, gradient_clipping"});
  check_refused([&] { return keel::parse_deepspeed(all_auto); },
                {"train_batch_size", "fp16.enabled", "bf16.enabled", "total_num_steps"});
  check_mentions(policies(with("", {.defaults = program_values})),
                 {"fp32", "lr = 0.25", "NoClip", "samples = 8"});
}

TEST_CASE("overrides win over the file, absent keys included, and say what they replace") {
  keel::DeepSpeedValues flags = program_values;
  flags.zero_stage = 3;
  flags.offload = false;
  auto const config = with(R"("fp16": {"enabled": true}, "zero_optimization": {"stage": 1,
      "offload_optimizer": {"device": "cpu"}}, )" +
                               optimizer_key("Adam", R"("lr": 9)"),
                           {.overrides = flags});
  check_mentions(policies(config), {"bf16", "NoScale", "lr = 0.25", "max_norm = 2", "stage = 3",
                                    "offload = 0", "samples = 48", "micro = 3"});
  check_mentions(one_text(config.ignored),
                 {"train_batch_size: the file's 8 is overridden by 48", "fp16.enabled",
                  "zero_optimization.stage", "device", "params.lr: the file's 9"});
  CHECK(with(R"("zero_optimization": true)", {.overrides = flags}).sharding.stage == 3);
}

TEST_CASE("every setting that has no effect is listed") {
  auto const config = with(R"("steps_per_print": 5, "my_tool": {"x": 1}, "_note": "", "aio": null,
      "amp": {"enabled": false}, "fp16": {"enabled": false, "hysteresis": 2},
      "compression_training": {"a": {"b": {"enabled": false}}},
      "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"},
                            "offload_optimizer": {"device": "nvme", "pin_memory": true}}, )" +
                           optimizer_key("SGD", R"("eps": 1)"));
  CHECK(config.ignored.size() == 10);
  check_mentions(one_text(config.ignored),
                 {"steps_per_print:", "my_tool:", "_note:", "aio:", "amp:", "fp16.hysteresis:",
                  "compression_training:", "offload_param:", "pin_memory:", "params.eps:"});
  CHECK(config.sharding.offload);
  check_mentions(one_text(config.warnings), {"nvme", "host memory"});
}

TEST_CASE("a setting that would change the mathematics is refused by name") {
  check_bad(optimizer_key("OneBitLamb", R"("freeze_step": 1)"), {"\"OneBitLamb\""});
  check_bad(optimizer_key("Adam", R"("amsgrad": true)"), {"optimizer.params.amsgrad"});
  check_bad(optimizer_key("Adam", R"("bias_correction": "false")"), {"bias_correction"});
  check_bad(optimizer_key("SGD", R"("dampening": 0.1)"), {"dampening = 0.1"});
  check_bad(R"("scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0}})", {"OneCycle"});
  check_bad(R"("amp": {"enabled": true})", {"amp asks"});
  check_bad(R"("compression_training": {"a": {"b": {"enabled": true}}})", {"compression_training"});
  check_bad(R"("tensor_parallel": {"autotp_size": 2})", {"autotp_size = 2"});
  check_bad(R"("sparse_attention": {"mode": "fixed"})", {"sparse_attention"});
  check_bad(R"("bfloat16": {"bf16_optimizer_states": true})", {"bfloat16.bf16_optimizer_states"});
  check_bad(R"("zero_optimization": {"zero_quantized_gradients": 1})", {"quantized_gradients"});
}

TEST_CASE("a misspelt key gets a suggestion") {
  check_unreadable(R"({"train_bacth_size": 8})", {"'train_bacth_size'", "'train_batch_size'?"});
  check_bad(R"("FP16": {"enabled": true})", {"did you mean 'fp16'"});
  check_bad(R"("zero_optimization": {"stgae": 2})", {"'zero_optimization.stage'"});
  check_bad(optimizer_key("Adam", R"("learning_rate": 1)"), {"learning_rate", "knows lr, betas"});
  // These would do nothing under the right name either, or may be another program's.
  check_mentions(
      one_text(with(R"("steps_per_prnt": 1, "stage": 2, "micro_batch_size": 1)").warnings),
      {"'steps_per_print'?", "'zero_optimization.stage'?", "_size_per_gpu'?"});
}

TEST_CASE("a bad value is refused with its key and itself") {
  check_bad(R"("zero_optimization": {"stage": 4})", {"zero_optimization.stage", "is 4"});
  check_bad(R"("zero_optimization": {"stage": 1.5})", {"stage", "whole", "1.5"});
  check_bad(R"("zero_optimization": {"reduce_bucket_size": 1e30})", {"bucket_size", "1e+30"});
  check_bad(R"("zero_optimization": {"offload_optimizer": {"device": "gpu"}})", {"\"gpu\""});
  check_bad(R"("zero_optimization": {"stage": {}})", {"stage", "an object"});
  check_bad(R"("gradient_clipping": "1,5")", {"gradient_clipping", "\"1,5\""});
  check_bad(R"("gradient_clipping": "nan")", {"gradient_clipping", "\"nan\""});
  check_bad(R"("fp16": {"enabled": "maybe"})", {"fp16.enabled", "\"maybe\""});
  check_bad(R"("fp16": true, "bf16": true)", {"both true"});
  check_bad(R"("fp16": {"enabled": true, "loss_scale": -2})", {"fp16.loss_scale", "-2"});
  check_bad(R"("fp16": {"enabled": true, "loss_scale_window": 0})", {"loss_scale_window", "0"});
  check_bad(R"("optimizer": "Adam")", {"optimizer must be an object"});
  check_bad(optimizer_key("Adam", R"("betas": [0.9])"), {"betas", "a list of 1"});
  check_bad(optimizer_key("Adam", R"("betas": [0.9, 1])"), {"betas[1]", "is 1"});
  check_refused([] { return with("", {.world = 0}); }, {"world size", "0"});
}

TEST_CASE("DeepSpeed's default clip is warned of, and followed on request") {
  check_mentions(one_text(with("").warnings), {"no gradient_clipping", "1.0", "clip_by_default"});
  auto const followed = with(optimizer_key("Adam"), {.clip_by_default = true});
  check_mentions(policies(followed), {"max_norm = 1\n"});
  CHECK(followed.warnings.empty());
  check_mentions(policies(with(R"("gradient_clipping": 0)", {.clip_by_default = true})),
                 {"NoClip"});
}

TEST_CASE("keys that change the run are honoured, refused or warned of") {
  CHECK(with(R"("dataloader_drop_last": true)").batch.drop_last);
  check_refused([] { return with(R"("gradient_allreduce_op": "sum")", {.world = 4}); },
                {"gradient_allreduce_op", "4 times"});
  CHECK(with(R"("gradient_allreduce_op": "mean")", {.world = 4}).ignored.empty());
  check_bad(R"("expert_parallel": {"enabled": true, "autoep_size": 2})", {"expert_parallel"});
  CHECK(with(R"("expert_parallel": {"enabled": false, "autoep_size": 2})").ignored.size() == 1);
  check_mentions(one_text(with(R"("fp8": {"enabled": true})").warnings),
                 {"fp8 asks for a precision"});
  check_mentions(one_text(with(R"("fp16.enabled": true)").warnings), {"'fp16.enabled'", "nested"});
  std::string const advice = one_text(with(R"("max_grad_norm": 1)").warnings);
  check_mentions(advice, {"max_grad_norm asks for clipping", "from gradient_clipping"});
  CHECK(advice.find("optimizer.params") == std::string::npos);
}

TEST_CASE("a value that DeepSpeed goes on with gives a warning") {
  auto const check = [](std::string const& members, std::string_view warning,
                        std::string_view policy) {
    auto const config = with(members);
    check_mentions(one_text(config.warnings), {warning});
    check_mentions(policies(config), {policy});
  };
  check(R"("scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cosine"}})", "\"cosine\"",
        "log_warmup = 1");
  check(R"("scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 0}})",
        "total_num_steps is 0", "total = 1\n");
  check(R"("gradient_clipping": -1)", "gradient_clipping is -1", "NoClip");
  check(R"("fp16": {"enabled": true, "min_loss_scale": 131072})", "min_loss_scale is 131072",
        "initial = 131072");
  check(R"("fp16": {"enabled": true, "initial_scale_power": 200})", "takes as 126",
        "initial = 8.507");
  check(R"("optimizer": {"params": {"lr": 2}})", "no type", "AdamW.lr = 2");
  for (char const* size : {R"("reduce_bucket_size": "auto")", R"("allgather_bucket_size": 0)"})
    CHECK(with(concat(R"("zero_optimization": {)", size, "}")).sharding.bucket_elements ==
          keel::Sharding{}.bucket_elements);
}

TEST_CASE("no override is dropped without a word") {
  CHECK(with("", {.overrides = {.warmup_steps = 8}}).schedule.rate_factor(2) == 0.25);
  check_mentions(one_text(with(optimizer_key("Lion"), {.overrides = {.eps = 1}}).ignored),
                 {"eps: Lion has no"});
}

}  // namespace test

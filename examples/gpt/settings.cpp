#include "settings.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include <keel/comm/launcher.hpp>
#include <keel/io/deepspeed.hpp>

#include "files.hpp"

namespace gpt {
namespace {

/// The values of the flags, or of their defaults.
keel::DeepSpeedValues values_of(TrainOptions const& options) {
  keel::DType precision = options.model.precision == "fp16" ? keel::DType::f16 : keel::DType::bf16;
  if (options.model.precision == "fp32") precision = keel::DType::f32;
  return {.global_batch = options.batch.samples,
          .micro_batch = options.batch.micro,
          .precision = precision,
          .zero_stage = options.sharding.stage,
          .offload = options.sharding.offload,
          .bucket_elements = options.sharding.bucket_elements,
          .lr = options.rule.lr,
          .beta1 = options.rule.beta1,
          .beta2 = options.rule.beta2,
          .eps = options.rule.eps,
          .weight_decay = options.rule.weight_decay,
          .max_norm = 1,
          .warmup_steps = options.steps / 10,
          .total_steps = std::max<std::int64_t>(options.steps, 1)};
}

void apply_config(std::string const& path, examples::Flags const& flags, TrainOptions& options) {
  keel::DeepSpeedValues const own = values_of(options);
  keel::DeepSpeedValues overrides;
  if (flags.has("--global-batch")) overrides.global_batch = own.global_batch;
  if (flags.has("--micro-batch")) overrides.micro_batch = own.micro_batch;
  if (flags.has("--precision")) overrides.precision = own.precision;
  if (flags.has("--zero")) overrides.zero_stage = own.zero_stage;
  if (flags.has("--offload")) overrides.offload = true;
  if (flags.has("--lr")) overrides.lr = own.lr;
  if (flags.has("--steps")) overrides.total_steps = own.total_steps;
  keel::AnyDeepSpeedConfig const config =
      keel::read_any_deepspeed(path, {keel::detect_launch().world, own, overrides});

  if (auto const* const both = std::get_if<keel::MuonWith<keel::AdamW>>(&config.rule)) {
    options.rule = both->others;
    options.muon = both->muon;
  } else if (auto const* const rule = std::get_if<keel::AdamW>(&config.rule)) {
    options.rule = *rule;
  } else {
    auto const name = std::visit([](auto const& other) { return other.name(); }, config.rule);
    throw std::runtime_error("'" + path + "' asks for " + name +
                             ", but train_gpt is built only for AdamW, and Muon beside AdamW");
  }
  if (!flags.has("--precision")) options.model.precision = name_of(config.precision);
  options.scale = config.scale;
  options.clip = config.clip;
  options.schedule = config.schedule;
  options.batch = config.batch;
  keel::Reduction const reduction = options.sharding.reduction;
  options.sharding = config.sharding;
  options.sharding.reduction = reduction;
  if (!flags.has("--steps")) options.steps = config.steps.value_or(options.steps);

  // The reader has no overrides for these flags, each of which replaces a whole policy.
  bool const own_scale = flags.has("--scale") || flags.has("--initial-scale");
  auto const replaced = [&](std::string const& line) {
    return (own_scale && line.starts_with("fp16.")) ||
           (flags.has("--schedule") &&
            (line.starts_with("scheduler.") || line.starts_with("the warm-up")));
  };
  for (std::string const& warning : config.warnings) {
    if (!replaced(warning)) options.notes.push_back("warning: " + warning);
  }
  for (std::string const& key : config.ignored) options.notes.push_back("no effect: " + key);
  for (keel::DeepSpeedSetting const& setting : config.settings) {
    if (setting.origin == keel::DeepSpeedSetting::Origin::file && replaced(setting.key))
      options.notes.push_back("no effect: " + setting.key + ": a flag replaces the policy");
  }
}

keel::AnyScale scale_of(examples::Flags const& flags) {
  double const initial = flags.real("--initial-scale", 4096);
  if (flags.choice("--scale") == "dynamic") return keel::DynamicScale{.initial = initial};
  return keel::HeadroomScale{.initial = initial};
}

keel::AnySchedule schedule_of(examples::Flags const& flags, std::int64_t steps) {
  if (flags.choice("--schedule") == "constant") return {};
  return keel::CosineDecay{
      .warmup = steps / 10, .total = std::max<std::int64_t>(steps, 1), .floor = 0.1, .start = 0.1};
}

std::optional<keel::LocalSteps> local_steps_of(examples::Flags const& flags,
                                               keel::Sharding const& sharding) {
  if (!flags.has("--local-steps")) {
    if (flags.has("--outer")) throw std::runtime_error("--outer needs --local-steps");
    return {};
  }
  if (sharding.stage > 0 || sharding.offload) {
    throw std::runtime_error(
        "--local-steps keeps all state on each rank's device, so it cannot "
        "have a ZeRO stage or offload");
  }
  int const every = flags.integer("--local-steps", 1, 1);
  std::string const outer = flags.choice("--outer");
  if (outer == "diloco") return keel::LocalSteps::diloco(every);
  // With no warm-up, since fairseq's is longer than most runs here.
  return outer == "bmuf" ? keel::LocalSteps::bmuf(every, 0) : keel::LocalSteps{.every = every};
}

void choose_optimizer(examples::Flags const& flags, TrainOptions& options) {
  if (flags.has("--optimizer") && flags.choice("--optimizer") == "adamw") {
    options.muon.reset();
  } else if (options.muon) {
    options.notes.emplace_back(
        "Muon has the blocks' matrices, with queries, keys and values apart; DeepSpeed would give "
        "it wte and wpe too, and take each matrix as it is stored");
  } else if (flags.has("--optimizer")) {
    options.muon = {.lr = options.rule.lr,
                    .weight_decay = options.rule.weight_decay,
                    .scale = keel::MuonScale::match_rms_adamw};
  }
}

void check_state(TrainOptions const& options) {
  if (options.muon && options.state != "fp32")
    throw std::runtime_error("train_gpt has Muon only with --state fp32, not " + options.state);
  bool const int8 = options.state == "int8";
  if (options.state == "fp32" || options.model.precision == "bf16" ||
      (int8 && options.model.fp8_copy() != keel::Fp8Copy::none))
    return;
  throw std::runtime_error("--state " + options.state + " needs --precision " +
                           (int8 ? "bf16, fp8 or mxfp8" : "bf16") + ", not " +
                           options.model.precision);
}

/// Refuses sizes that the fp8 formats or products cannot have, and says which products will run.
void check_fp8(TrainOptions& options) {
  ModelOptions const& model = options.model;
  auto const require = [&](std::string const& flag, int value, int multiple, char const* reason) {
    if (value % multiple == 0) return;
    throw std::runtime_error(flag + " is " + std::to_string(value) + ", but --precision " +
                             model.precision + " needs a multiple of " + std::to_string(multiple) +
                             ' ' + reason);
  };
  if (model.fp8_copy() == keel::Fp8Copy::mxfp8) {
    require("--width", model.config.width, 32, "for its blocks");
    options.notes.emplace_back("the casts to MXFP8 are real, but the products are widened");
  } else if (model.fp8_copy() == keel::Fp8Copy::per_tensor && model.cuda) {
    require("--width", model.config.width, 16, "for cuBLASLt");
    // A weight's gradient is a sum over tokens, and a short micro-batch may have one sample.
    require("--sequence", options.sequence, 16, "for cuBLASLt");
  } else if (model.fp8_copy() == keel::Fp8Copy::per_tensor) {
    options.notes.emplace_back("the casts to fp8 are real, but the CPU's products are widened");
  }
}

}  // namespace

void read_policies(examples::Flags const& flags, TrainOptions& options) {
  options.steps = flags.integer("--steps", 200, 0);
  options.rule = {.lr = flags.real("--lr", options.model.weights ? 5e-5 : 1.5e-3),
                  .beta2 = 0.95,
                  .weight_decay = 0.1};
  options.clip = keel::ClipNorm{.max_norm = 1};
  options.batch.samples = flags.integer("--global-batch", 16, 1);
  options.batch.micro = flags.integer("--micro-batch", 2, 1);
  options.sharding = examples::sharding_options(flags);
  options.recover = flags.has("--recover");

  auto const config = flags.text("--config");
  if (config) {
    check_output("--log", options.log, {config});
    apply_config(*config, flags, options);
  }
  options.local_steps = local_steps_of(flags, options.sharding);
  options.state = flags.choice("--state");
  if (flags.choice("--random-bits") == "quadratic") {
    if (options.state != "stochastic")
      throw std::runtime_error("--random-bits needs --state stochastic, not " + options.state);
    options.random_bits = keel::RandomBits::quadratic;
  }
  choose_optimizer(flags, options);
  check_state(options);
  check_fp8(options);
  options.batch.micro = std::min(options.batch.micro, options.batch.samples);
  if (!config || flags.has("--schedule")) options.schedule = schedule_of(flags, options.steps);
  bool const asked = flags.has("--scale") || flags.has("--initial-scale");
  if (asked || (!config && options.model.precision == "fp16")) options.scale = scale_of(flags);
}

}  // namespace gpt

#include <algorithm>
#include <cmath>
#include <iostream>
#include <string_view>

#include <keel/io/deepspeed.hpp>

#include "../common/flags.hpp"
#include "output.hpp"

namespace {

constexpr char const* summary =
    "Says what a DeepSpeed config comes to under keel, with no GPU.\n"
    "Flags override the file. The exit status of a refusal is 2.";
constexpr examples::Flag own_flags[] = {
    {"--config", "FILE", "required"},
    {"--world-size", "N", "required"},
    {"--params", "7e9", "the model's size, for the memory a rank"},
    {"--global-batch", "B", "samples an update, on all ranks together"},
    {"--micro-batch", "b", "samples a pass"},
    {"--steps", "N", "the run's length"},
    {"--precision", "fp16|bf16|fp32", ""},
    {"--zero", "0|1|2|3", "ZeRO stage"},
    {"--json", "", "one JSON object"}};

/// A whole number, which may be written as 7e9.
std::optional<std::int64_t> count(examples::Flags const& flags, std::string const& name,
                                  std::int64_t lowest, std::int64_t highest) {
  auto const text = flags.text(name);
  if (!text) return std::nullopt;
  double const value = flags.real(name, 0);
  if (value != std::floor(value) || value < static_cast<double>(lowest) ||
      value > static_cast<double>(highest)) {
    throw std::runtime_error(name + " must be a whole number from " + std::to_string(lowest) +
                             " to " + std::to_string(highest) + ", but is '" + *text + "'");
  }
  return static_cast<std::int64_t>(value);
}

std::optional<keel::DType> precision(examples::Flags const& flags) {
  if (!flags.has("--precision")) return std::nullopt;
  std::string const name = flags.choice("--precision");
  if (name == "fp32") return keel::DType::f32;
  return name == "fp16" ? keel::DType::f16 : keel::DType::bf16;
}

plan::Plan make_plan(examples::Flags const& flags) {
  constexpr std::int64_t most = std::int64_t{1} << 40;
  auto const path = flags.text("--config");
  auto const world = count(flags, "--world-size", 1, 1 << 20);
  auto const elements = count(flags, "--params", 1, 8 * most);
  keel::DeepSpeedValues const overrides{.global_batch = count(flags, "--global-batch", 1, most),
                                        .micro_batch = count(flags, "--micro-batch", 1, most),
                                        .precision = precision(flags),
                                        .zero_stage = count(flags, "--zero", 0, 3),
                                        .total_steps = count(flags, "--steps", 1, most)};
  if (!path || !world) throw std::runtime_error("give --config and --world-size; see --help");

  keel::DeepSpeedOptions const options{
      .world = static_cast<int>(*world), .overrides = overrides, .allow_unresolved = true};
  plan::Plan plan{keel::read_any_deepspeed(*path, options), options.world};
  if (plan.unresolved("train_batch_size")) {
    std::string keys = "train_batch_size";
    for (char const* key : {"train_micro_batch_size_per_gpu", "gradient_accumulation_steps"}) {
      if (plan.unresolved(key)) keys.append(", ").append(key);
    }
    throw std::runtime_error("'" + *path + "' leaves the batch open: these are \"auto\" or " +
                             "absent: " + keys + "; give --global-batch and --micro-batch");
  }
  if (plan.unresolved("train_micro_batch_size_per_gpu")) {
    plan.config.warnings.emplace_back(
        "train_micro_batch_size_per_gpu is unresolved, so the shares are for one pass a rank; "
        "give --micro-batch");
  }
  plan::add_shares(plan);
  plan::add_memory(plan, elements);
  return plan;
}

}  // namespace

int main(int argc, char** argv) {
  // Known before parsing, since a refusal of the flags is JSON too.
  bool const json = std::count(argv + 1, argv + argc, std::string_view("--json")) > 0;
  try {
    examples::Flags const flags(argc, argv, summary, {own_flags});
    if (flags.help) {
      std::cout << *flags.help;
    } else if (flags.has("--json")) {
      plan::print_json(std::cout, plan::as_json(make_plan(flags)));
    } else {
      plan::print_text(std::cout, make_plan(flags));
    }
  } catch (std::exception const& error) {
    if (json) plan::print_json(std::cout, plan::Json::object({{"error", error.what()}}));
    std::cerr << error.what() << '\n';
    return 2;
  }
  if (std::cout.flush()) return 0;
  std::cerr << "cannot write the plan\n";
  return 1;
}

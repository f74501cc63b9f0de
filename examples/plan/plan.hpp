#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <keel/io/deepspeed_dispatch.hpp>

// What a config comes to on a number of ranks.
namespace plan {

using Origin = keel::DeepSpeedSetting::Origin;

struct Plan {
  keel::AnyDeepSpeedConfig config;
  int world = 1;
  std::vector<std::int64_t> shares = {};  ///< Each rank's samples in an update.
  std::optional<keel::EngineMemory> memory = {};
  std::string memory_note = {};  ///< What the figures assume, or why there are none.

  [[nodiscard]] bool unresolved(std::string_view key_end) const {
    return std::ranges::any_of(config.settings, [&](keel::DeepSpeedSetting const& setting) {
      return setting.origin == Origin::unresolved && setting.key.ends_with(key_end);
    });
  }
};

/// Micro-batch j runs on rank j mod world, and only the last may be short. `keel::plan_window`
/// would list them all, once for each rank.
inline void add_shares(Plan& plan) {
  std::int64_t const samples = plan.config.batch.samples;
  std::int64_t const micro = plan.config.batch.micro;
  std::int64_t const full = samples / micro;
  for (int rank = 0; rank < plan.world; ++rank) {
    std::int64_t const extra = full % plan.world;
    plan.shares.push_back((full / plan.world + (rank < extra ? 1 : 0)) * micro +
                          (rank == extra ? samples % micro : 0));
  }
  keel::Window window{.samples = samples, .micro_batches = (samples + micro - 1) / micro};
  window.rounds = (window.micro_batches + plan.world - 1) / plan.world;
  std::string const idle = keel::idle_warning(window, plan.world);
  if (!idle.empty()) plan.config.warnings.push_back(idle);
}

/// A transformer's layer has this many times the square of its width in matrices.
inline constexpr std::int64_t squares_in_layer = 12;

inline std::int64_t width_of(std::int64_t layer) {
  return static_cast<std::int64_t>(std::sqrt(static_cast<double>(layer) / squares_in_layer));
}

/// Only the model's size is known, so its shape is assumed. A layer has a transformer's matrices if
/// `width` is above 0, and the rest of it is a vector.
template <keel::Element T>
keel::Parameters<T> equal_layers(std::int64_t elements, std::int64_t layers, std::int64_t width) {
  keel::Parameters<T> params;
  for (std::int64_t i = 0; i < std::min(layers, elements); ++i) {
    std::string const name = "layer " + std::to_string(i);
    std::int64_t const size = elements / layers + (i < elements % layers ? 1 : 0);
    if (width > 0) {
      params.declare(name + " qkv", {3 * width, width}, {.unit = name});
      params.declare(name + " out", {width, width}, {.unit = name});
      params.declare(name + " up", {4 * width, width}, {.unit = name});
      params.declare(name + " down", {width, 4 * width}, {.unit = name});
    }
    params.declare(name, size - squares_in_layer * width * width, {.unit = name});
  }
  return params;
}

inline void add_memory(Plan& plan, std::optional<std::int64_t> elements) {
  constexpr std::int64_t layers = 32;
  constexpr std::int64_t max_buckets = 1 << 18;  // The estimate lays out every one.
  std::int64_t const bucket =
      std::max(plan.config.sharding.bucket_elements, std::int64_t{4096} * plan.world);
  // Muon alone looks at shapes: its scratch follows the largest matrix.
  bool const muon =
      std::visit([](auto const& rule) { return requires { rule.muon; }; }, plan.config.rule);
  std::int64_t const width = muon ? width_of(elements.value_or(0) / layers) : 0;
  if (!elements) {
    plan.memory_note = "give --params";
  } else if (plan.unresolved("stage") || plan.unresolved("device")) {
    plan.memory_note = "it depends on the stage and on offload";
  } else if (*elements / bucket > max_buckets) {
    plan.memory_note = "buckets of " + std::to_string(bucket) + " elements are too many to lay out";
  } else if (muon && width == 0) {
    plan.memory_note =
        "that is too few parameters for " + std::to_string(layers) + " layers of matrices";
  } else {
    keel::dispatch_deepspeed<keel::half, keel::bfloat16, float, keel::AdamW, keel::Adam, keel::Sgd,
                             keel::Lion, keel::Lamb, keel::MuonWith<keel::AdamW>,
                             keel::MuonWith<keel::Adam>>(plan.config, [&](auto choice) {
      using T = typename decltype(choice)::element_type;
      plan.memory = choice.memory(equal_layers<T>(*elements, layers, width), plan.world, 0);
    });
    plan.memory_note =
        "assumes " + std::to_string(*elements) + " parameters in " + std::to_string(layers) +
        " equal layers" +
        (muon ? " of a transformer of width " + std::to_string(width) + ", with no embeddings"
              : "") +
        (plan.unresolved("enabled") ? ", 16-bit weights" : "") +
        (plan.unresolved("bucket_size") ? ", keel's usual buckets" : "") +
        "; activations and the communicator's buffers come on top";
  }
}

}  // namespace plan

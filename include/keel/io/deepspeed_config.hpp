#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <keel/core/element.hpp>
#include <keel/io/deepspeed_muon.hpp>
#include <keel/policy/any.hpp>
#include <keel/policy/lamb.hpp>

// What goes into the reader of DeepSpeed configs, and what comes out. It needs no JSON library.
namespace keel {

/// Settings that a program has values of its own for.
struct DeepSpeedValues {
  std::optional<std::int64_t> global_batch = {};  ///< Samples in an update, over all ranks.
  std::optional<std::int64_t> micro_batch = {};   ///< Samples in one pass.
  std::optional<std::int64_t> accumulation = {};  ///< Passes on each rank in an update.
  std::optional<DType> precision = {};
  std::optional<std::int64_t> zero_stage = {};
  std::optional<bool> offload = {};  ///< Whether the optimizer's state is on the host.
  std::optional<std::int64_t> bucket_elements = {};
  std::optional<double> lr = {};  ///< The peak rate.
  std::optional<double> beta1 = {};
  std::optional<double> beta2 = {};
  std::optional<double> eps = {};
  std::optional<double> weight_decay = {};
  std::optional<double> max_norm = {};  ///< 0 for no clipping.
  std::optional<std::int64_t> warmup_steps = {};
  std::optional<std::int64_t> total_steps = {};
};

/// What a program tells the reader of a config.
struct DeepSpeedOptions {
  int world = 1;  ///< The number of ranks.
  /// Fill each `"auto"`, and stand in for a batch size, optimizer or length that the file lacks.
  DeepSpeedValues defaults = {};
  /// Win over the file, whether or not it has the key: the place for command-line flags.
  DeepSpeedValues overrides = {};
  /// Marks a missing value in `settings` instead of refusing it. The policies then hold stand-ins,
  /// so this is for looking at a config, not for training.
  bool allow_unresolved = false;
  /// Clips at 1 if the file has no `gradient_clipping`, as DeepSpeed does since June 2026.
  bool clip_by_default = false;
};

/// A setting in force, under DeepSpeed's name for it.
struct DeepSpeedSetting {
  /// Where a value came from: `file`, `program`, `implied` or `unresolved`.
  enum class Origin : std::uint8_t {
    file,
    program,
    implied,  ///< DeepSpeed's default, or worked out from other settings.
    unresolved
  };

  std::string key;
  std::string value;  ///< As JSON; `null` if unresolved.
  Origin origin;
};

/// A config as keel's policies, each of them checked. For LAMB and Muon, see `AnyDeepSpeedConfig`.
struct DeepSpeedConfig {
  DType precision = DType::f32;
  std::variant<AdamW, Adam, Sgd, Lion> rule;
  AnyScale scale;
  AnyClip clip;
  AnySchedule schedule;
  Sharding sharding;
  LockedGlobalBatch batch;
  std::optional<std::int64_t> steps;  ///< The run's length, if the file or the program gives it.

  std::vector<DeepSpeedSetting> settings;  ///< Each value in force, and where it came from.
  std::vector<std::string> ignored;   ///< "key: why it has no effect", to be shown to the user.
  std::vector<std::string> warnings;  ///< What may not be as the user meant.
};

/// A `DeepSpeedConfig` whose rule is any that keel has for a config. Later versions may add to
/// them, so give a visitor an `auto` case. It does not convert to a `DeepSpeedConfig`, in which
/// another rule would have to stand for LAMB or Muon.
struct AnyDeepSpeedConfig {
  DType precision = DType::f32;
  std::variant<AdamW, Adam, Sgd, Lion, Lamb, MuonWith<AdamW>, MuonWith<Adam>> rule;
  AnyScale scale;
  AnyClip clip;
  AnySchedule schedule;
  Sharding sharding;
  LockedGlobalBatch batch;
  std::optional<std::int64_t> steps;

  std::vector<DeepSpeedSetting> settings;
  std::vector<std::string> ignored;
  std::vector<std::string> warnings;
};

}  // namespace keel

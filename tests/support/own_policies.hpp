#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "support/backend.hpp"

// A model of each of the nine concepts, as a user would write it: with public names alone.
namespace test::own {

// [state]
/// Keeps beside each 16-bit weight the bf16 error of its rounding, and keeps slots in bf16.
struct CompensatedState {
  using Slot = keel::bfloat16;
  template <keel::Element W>
  using Master = std::conditional_t<std::is_same_v<W, float>, void, keel::bfloat16>;

  template <keel::ElementAccess Io, keel::Element W>
  KEEL_HD static typename Io::Value load_weight(Io io, W const* weights, Master<W> const* error) {
    if constexpr (std::is_same_v<W, float>) {
      return io.load(weights);
    } else {
      return io.load(weights) + io.load(error);
    }
  }

  template <keel::ElementAccess Io, keel::Element W, keel::math::Value V>
  KEEL_HD static void store_weight(Io io, W* weights, [[maybe_unused]] Master<W>* error,
                                   V /*value*/, V in_range, keel::RoundingRng /*rng*/) {
    using keel::math::round_to;
    if constexpr (std::is_same_v<W, float>) {
      io.store(weights, in_range);
    } else {
      // Split the sum that a load will give, so that a checkpoint restores these very bits.
      V const near = round_to<W>(in_range);
      V const sum = near + round_to<Slot>(in_range - near);
      io.store(weights, sum);
      io.store(error, sum - round_to<W>(sum));
    }
  }

  template <keel::ElementAccess Io>
  KEEL_HD static typename Io::Value load_slot(Io io, Slot const* slot) {
    return io.load(slot);
  }

  template <keel::ElementAccess Io, keel::math::Value V>
  KEEL_HD static void store_slot(Io io, Slot* slot, V value, keel::RoundingRng /*rng*/) {
    io.store(slot, value);
  }
};
static_assert(keel::StatePolicy<CompensatedState>);
// [end]

struct HeavyBall {
  double lr = 0.125;

  static constexpr int slots = 1;
  using Coefficients = float;

  [[nodiscard]] static char const* name() { return "HeavyBall"; }
  [[nodiscard]] KEEL_HD static float prepare(keel::RuleStep step) {
    return static_cast<float>(step.lr);
  }
  template <keel::math::Value V>
  KEEL_HD static void apply(float rate, V& weight, V grad, V* slot) {
    slot[0] = 0.5F * slot[0] + grad;
    weight -= rate * slot[0];
  }
};

/// Doubles with every update, from 1.
struct DoublingScale {
  struct State {
    double scale;
    void fields(keel::FieldVisitor auto&& field) { field("scale", scale); }
  };

  [[nodiscard]] static State start() { return {1}; }
  [[nodiscard]] KEEL_HD static double scale(State state) { return state.scale; }
  KEEL_HD static void observe(State& state, keel::StepFacts const& /*facts*/, keel::Cause cause) {
    if (cause == keel::Cause::none) state.scale *= 2;
  }
};

// [detector]
/// Calls a loss above the sum of all earlier ones, plus 10, a spike. Its state names no fields.
struct SumGuard {
  struct State {
    double sum;
  };

  [[nodiscard]] static State start() { return {10}; }
  KEEL_HD static keel::Cause inspect(State& state, keel::StepFacts const& facts) {
    if (facts.loss > state.sum) return keel::Cause::loss_spike;
    state.sum += facts.loss;
    return keel::Cause::none;
  }
};
// [end]

// [describe]
struct FixedClip {
  double factor = 0.5;

  [[nodiscard]] std::string describe() const {
    return keel::describe_settings("FixedClip", {{"factor", factor}});
  }
  [[nodiscard]] KEEL_HD double clip_factor(keel::StepFacts const& /*facts*/) const {
    return factor;
  }
};
// [end]

/// Halves the rate in every other update.
struct Alternating {
  [[nodiscard]] KEEL_HD static double rate_factor(std::int64_t update) {
    return update % 2 == 0 ? 1 : 0.5;
  }
};

// [batch]
/// Two samples an update at first, and three from sample 4 on.
struct GrowingBatch {
  keel::Dataset data = {};

  [[nodiscard]] static std::int64_t window_size(std::int64_t position, std::int64_t /*available*/,
                                                int /*world*/) {
    return position < 4 ? 2 : 3;
  }
  [[nodiscard]] static std::int64_t micro_size(std::int64_t /*position*/,
                                               std::int64_t /*available*/) {
    return 1;
  }
};
// [end]

// [sharding]
/// Shards everything, in small buckets.
struct SmallBuckets {
  bool offload = false;

  static constexpr int stage = 3;
  static constexpr keel::Reduction reduction = keel::Reduction::ordered;
  static constexpr std::int64_t bucket_elements = 32768;
  static constexpr std::int64_t digest_every = 0;
};
// [end]

// [recovery]
/// Goes back to the last snapshot at a loss spike.
struct UndoSpikes {
  [[nodiscard]] static keel::SnapshotPlan snapshots() { return {.every = 2, .keep = 2}; }
  [[nodiscard]] static keel::Action respond(keel::StepReport const& report) {
    return report.cause == keel::Cause::loss_spike ? keel::Action::roll_back : keel::Action::none;
  }
};
// [end]

}  // namespace test::own

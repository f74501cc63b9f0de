#pragma once

#include <cstdint>

#include <keel/math/detail/step/fp8_copy.hpp>
#include <keel/policy/detail/decide.hpp>
#include <keel/policy/fp8.hpp>

// The two back-end tasks that surround a verdict under `Fp8`. Each has a part for each scale.
namespace keel::detail {

/// All the state of a step's delayed scales.
struct ScaleTable : ScaleArrays {
  std::uint32_t* largest = nullptr;    ///< Of each one's format.
  std::uint32_t* histories = nullptr;  ///< Magnitudes, newest first. Zeros are no entries.
  std::int32_t size = 0;
  std::int32_t weights = 0;  ///< How many of the first are weights'.
  Fp8 policy;

  [[nodiscard]] KEEL_HD std::uint32_t* history(std::int64_t scale) const {
    return histories + scale * policy.history;
  }

  /// Weights change so slowly that their last value is all there is to know.
  [[nodiscard]] KEEL_HD int history_length(std::int64_t scale) const {
    return scale < weights ? 1 : static_cast<int>(policy.history);
  }

  [[nodiscard]] KEEL_HD std::uint32_t highest(std::int64_t scale) const {
    std::uint32_t top = 0;
    for (int age = 0; age < history_length(scale); ++age) top = greatest(top, history(scale)[age]);
    return top;
  }

  [[nodiscard]] KEEL_HD double share(std::int64_t scale, std::uint64_t count) const {
    return count > 0 ? static_cast<double>(count) / static_cast<double>(counts[scale].elements) : 0;
  }

  /// Whether much of a tensor was flushed because its history is empty or far above it, so that
  /// another scale would mend that.
  [[nodiscard]] KEEL_HD bool is_stale(std::int64_t scale) const {
    CastCounts const& seen = counts[scale];
    if (seen.flushed == 0) return false;
    // A tensor that is mostly zeros has no large share to lose, but its amax shows as much.
    std::uint32_t const normal =
        largest[scale] == E4m3::largest ? E4m3::smallest_normal : E5m2::smallest_normal;
    bool const barely_held =
        magnitude_value(static_cast<std::uint32_t>(seen.amax_bits)) * scales[scale].scale <
        16 * magnitude_value(normal);
    if (!barely_held && share(scale, seen.flushed) <= policy.max_flushed) return false;
    return highest(scale) == 0 || highest(scale) > far_above(scale);
  }

  /// Sixteen times what the tensor has just reached.
  [[nodiscard]] KEEL_HD std::uint64_t far_above(std::int64_t scale) const {
    return counts[scale].amax_bits + (4U << 23);
  }

  /// An empty history gives a scale of 1.
  KEEL_HD void follow_history(std::int64_t scale) const {
    std::uint32_t const top = highest(scale);
    TensorScale const next = top > 0
                                 ? scale_for(largest[scale], top, static_cast<int>(policy.margin))
                                 : TensorScale{1, 1};
    // Member by member, so that the padding stays zero.
    scales[scale].scale = next.scale;
    scales[scale].inverse = next.inverse;
  }
};

/// Finds the gravest thing that the counts show.
struct ReviewCasts : ScaleTable {
  Control* control;

  KEEL_HD void once() const { control->casts = {}; }

  KEEL_HD void each(std::int64_t scale) const {
    CastCounts const& seen = counts[scale];
    auto const found = [&](Cause cause, std::uint64_t count, double limit) {
      if (share(scale, count) <= limit) return;
      auto const finding =
          CastFinding::of(cause, share(scale, count), static_cast<std::int32_t>(scale));
      AtomicCombine::maximum(control->casts.word, finding.word);
    };
    found(Cause::fp8_non_finite, seen.non_finite, 0);
    found(Cause::fp8_saturation, seen.saturated, policy.max_saturated);
    if (is_stale(scale)) found(Cause::fp8_calibration, seen.flushed, 0);
    found(Cause::fp8_underflow, seen.flushed, policy.max_flushed);
  }
};

/// Moves each scale on, as far as the verdict allows, and clears its counts. With no `control` it
/// starts the scales of weights afresh from them instead.
struct AdvanceScales : ScaleTable {
  Control* control;

  KEEL_HD void once() const {
    if (control == nullptr) return;
    control->first_amax = 0;
    if (lets_through(control->casts.cause())) return;
    for (std::int32_t scale = weights; scale < size; ++scale) {
      if (*history(scale) == 0 && is_stale(scale))
        control->first_amax = greatest(control->first_amax, amax_of(scale));
    }
  }

  KEEL_HD void each(std::int64_t scale) const {
    if (control == nullptr) {
      enter(scale, amax_of(scale));
    } else if (control->decision.update > 0) {  // Otherwise the run has ended.
      advance(scale);
    }
    counts[scale] = {};
  }

 private:
  [[nodiscard]] KEEL_HD std::uint32_t amax_of(std::int64_t scale) const {
    return static_cast<std::uint32_t>(counts[scale].amax_bits);
  }

  KEEL_HD void enter(std::int64_t scale, std::uint32_t amax) const {
    push_amax(history(scale), history_length(scale), amax);
    follow_history(scale);
  }

  KEEL_HD void advance(std::int64_t scale) const {
    // Whatever the verdict, since the flushing may be what spoiled the step.
    if (is_stale(scale)) forget_outliers(scale);
    // The counts of weights are from the last update, which was sound.
    if (scale >= weights && !control->decision.rescale) return;
    std::uint32_t amax = amax_of(scale);
    // Zeros say nothing of a range. But in a first step they come from a tensor that was flushed
    // before this one, whose range is a better guess than a step for each layer.
    if (amax == 0 && scale >= weights && counts[scale].elements > 0 && *history(scale) == 0)
      amax = control->first_amax;
    if (amax != 0) enter(scale, amax);
  }

  KEEL_HD void forget_outliers(std::int64_t scale) const {
    int kept = 0;
    for (int age = 0; age < history_length(scale); ++age) {
      std::uint32_t const entry = history(scale)[age];
      history(scale)[age] = 0;
      if (entry <= far_above(scale)) history(scale)[kept++] = entry;
    }
    follow_history(scale);
  }
};

}  // namespace keel::detail

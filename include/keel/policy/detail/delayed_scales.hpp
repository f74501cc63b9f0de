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

  /// An empty history gives a scale of 1.
  KEEL_HD void follow_history(std::int64_t scale) const {
    std::uint32_t top = 0;
    for (int age = 0; age < history_length(scale); ++age) top = greatest(top, history(scale)[age]);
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
      double const share =
          count > 0 ? static_cast<double>(count) / static_cast<double>(seen.elements) : 0;
      if (share <= limit) return;
      AtomicCombine::maximum(control->casts.word,
                             CastFinding::of(cause, share, static_cast<std::int32_t>(scale)).word);
    };
    found(Cause::fp8_non_finite, seen.non_finite, 0);
    found(Cause::fp8_saturation, seen.saturated, policy.max_saturated);
    found(*history(scale) == 0 ? Cause::fp8_calibration : Cause::fp8_underflow, seen.flushed,
          policy.max_flushed);
  }
};

/// Moves each scale on, if the verdict allows, and clears its counts. With no `decision` it does so
/// whatever they hold, which starts the scales of weights afresh.
struct AdvanceScales : ScaleTable {
  Decision const* decision;

  KEEL_HD static void once() {}

  KEEL_HD void each(std::int64_t scale) const {
    auto const amax = static_cast<std::uint32_t>(counts[scale].amax_bits);
    counts[scale] = {};
    // A tensor that was all zeros, or was not cast, says nothing of its range.
    if (decision != nullptr && (amax == 0 || !decision->rescale)) return;
    push_amax(history(scale), history_length(scale), amax);
    follow_history(scale);
  }
};

}  // namespace keel::detail

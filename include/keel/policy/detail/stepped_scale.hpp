#pragma once

#include <cstdint>

#include <keel/core/cause.hpp>
#include <keel/math/scalar.hpp>
#include <keel/policy/facts.hpp>

namespace keel::detail {

inline constexpr double min_scale = 0x1p-126;
inline constexpr double max_scale = 0x1p126;

/// The one mechanism behind `DynamicScale` and the presets: down on overflow, up after a window.
struct SteppedScale {
  double floor = min_scale;
  double cap = max_scale;
  double growth = 2;
  double backoff = 1;
  double divisor = 1;  ///< A fall is times `backoff` and over this, which round differently.
  std::int64_t window = 1;
  std::int64_t delay = 0;       ///< More clean steps before the first rise after an overflow.
  std::int64_t hysteresis = 1;  ///< Counted overflows that a fall needs.
  double tolerance = 0;         ///< The share of steps since the last change that they must be.
  bool rise_clears = true;      ///< What clears the count of overflows.
  bool fall_clears = false;
  bool clean_clears = false;
  bool single = false;         ///< Whether the scale is held as a float.
  bool ends_at_floor = false;  ///< Whether a fall that is due at the floor ends the run.
  double ends_at = 0;          ///< An overflow that leaves this scale or less ends the run.

  struct State {
    double scale;
    std::int64_t clean_steps;
    std::int64_t overflows;
    std::int64_t since_change;
    std::int64_t exhausted;

    void fields(FieldVisitor auto&& field) {
      field("scale", scale);
      field("clean_steps", clean_steps);
      field("overflows", overflows);
      field("since_change", since_change);
    }
  };

  [[nodiscard]] State start(double initial) const { return {rounded(initial), 0, 0, 0, 0}; }

  /// A checkpoint's scale may lie outside this run's limits.
  [[nodiscard]] KEEL_HD double scale(State const& state) const {
    return least(greatest(state.scale, floor), cap);
  }

  KEEL_HD void observe(State& state, Cause cause) const {
    state.scale = scale(state);
    state.exhausted = 0;
    if (overflowed(cause)) {
      overflow(state);
    } else if (cause == Cause::none) {
      clean(state);
    }
  }

 private:
  [[nodiscard]] KEEL_HD double rounded(double x) const {
    return single ? static_cast<float>(x) : x;
  }

  KEEL_HD void overflow(State& state) const {
    double const before = state.scale;
    state.clean_steps = 0;
    double const share =
        static_cast<double>(++state.overflows) / static_cast<double>(++state.since_change);
    if (state.overflows >= hysteresis && share >= tolerance) {
      state.exhausted = ends_at_floor && before == floor ? 1 : 0;
      state.scale = rounded(greatest(before * backoff / divisor, floor));
      state.since_change = 0;
      if (fall_clears) state.overflows = 0;
    }
    if (state.scale > ends_at) return;
    state.scale = before;
    state.exhausted = 1;
  }

  KEEL_HD void clean(State& state) const {
    ++state.since_change;
    if (clean_clears) state.overflows = 0;
    if (++state.clean_steps - delay < window) return;
    state.scale = rounded(least(state.scale * growth, cap));
    state.clean_steps = delay;
    state.since_change = 0;
    if (rise_clears) state.overflows = 0;
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>
#include <string>

#include <keel/policy/scale.hpp>

namespace keel {

/// Sets a power-of-two scale from the largest gradient that it measures, so that fp16 keeps some
/// room above it.
///
/// The scale at most doubles in a step. An overflow divides it by 4, then 16, then 256 at a time;
/// before the first applied step, by 256 at once. If no stored gradient was near the limit, the
/// overflow was inside the backward pass, where no step can measure: half of that scale is then
/// remembered as a ceiling, which doubles after each `window` of applied steps.
struct HeadroomScale {
  double initial = 65536;  ///< A power of two, as are `floor` and `cap`.
  double headroom = 16;    ///< How many times the recent peak would still fit.
  std::int64_t window = 2000;
  double floor = 0x1p-8;
  double cap = 0x1p32;

  /// The scale, and what it has learnt of the gradients.
  struct State {
    double scale;
    double peak;         ///< The largest unscaled gradient of late.
    double ceiling;      ///< 0 for none.
    double unseen;       ///< The scale of the last step, if that overflowed out of sight; else 0.
    std::int64_t shift;  ///< The next overflow divides the scale by 2 to this power.
    std::int64_t clean_steps;

    void fields(FieldVisitor auto&& field) {
      field("scale", scale);
      field("peak", peak);
      field("ceiling", ceiling);
      field("unseen", unseen);
      field("shift", shift);
      field("clean_steps", clean_steps);
    }
  };

  [[nodiscard]] static char const* name() { return "HeadroomScale"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"initial", initial},
                                      {"headroom", headroom},
                                      {"window", window},
                                      {"floor", floor},
                                      {"cap", cap}});
  }

  void validate() const {
    using detail::check_setting;
    detail::check_scale_range(name(), initial, floor, cap);
    check_setting("HeadroomScale.initial", initial, initial == power_below(initial),
                  "a power of two");
    check_setting("HeadroomScale.floor", floor, floor == power_below(floor), "a power of two");
    check_setting("HeadroomScale.cap", cap, cap == power_below(cap), "a power of two");
    check_setting("HeadroomScale.headroom", headroom, headroom >= 2 && headroom <= 4096,
                  "between 2 and 4096");
    detail::check_at_least("HeadroomScale.window", window, 1);
  }

  [[nodiscard]] State start() const { return {initial, 0, 0, 0, last_shift, 0}; }

  [[nodiscard]] KEEL_HD double scale(State const& state) const {
    return detail::least(detail::greatest(state.scale, floor), cap);
  }

  KEEL_HD void observe(State& state, StepFacts const& facts, Cause cause) const {
    double const used = scale(state);
    if (overflowed(cause)) {
      bool const seen = facts.max_stored >= limit / 2;
      // What overflows at a scale of 1 says nothing about how high the scale may go.
      state.unseen = !seen && cause == Cause::scale_too_high ? used : 0;
      if (seen) state.peak = detail::greatest(state.peak, limit / used);
      // A file may have given it any value.
      auto const shift = detail::least<std::int64_t>(
          detail::greatest<std::int64_t>(state.shift, first_shift), last_shift);
      state.scale = used * detail::power_of_two(-static_cast<int>(shift));
      state.shift = detail::least(2 * shift, std::int64_t{last_shift});
    } else if (cause == Cause::none) {
      move_ceiling(state);
      state.shift = first_shift;
      state.peak = detail::greatest(state.peak * fading, facts.max_stored / used);
      state.scale = 2 * used;
      if (state.ceiling > 0) state.scale = detail::least(state.scale, state.ceiling);
      if (state.peak * state.scale * headroom > limit)
        state.scale = power_below(limit / (state.peak * headroom));
    }
  }

 private:
  static constexpr double limit = 65536;  ///< fp16's, as a power of two.
  static constexpr double fading = 0.98;  ///< A peak is half forgotten after 35 steps.
  static constexpr int first_shift = 2;
  static constexpr int last_shift = 8;

  KEEL_HD static double power_below(double x) {
    return detail::bit_cast<double>(detail::bit_cast<std::uint64_t>(x) >> 52 << 52);
  }

  KEEL_HD void move_ceiling(State& state) const {
    if (state.unseen > 0) {
      state.ceiling = state.unseen / 2;
      state.unseen = 0;
      state.clean_steps = 0;
    } else if (++state.clean_steps >= window) {
      state.ceiling = detail::least(2 * state.ceiling, cap);
      state.clean_steps = 0;
    }
  }
};

static_assert(ScalePolicy<HeadroomScale>);

}  // namespace keel

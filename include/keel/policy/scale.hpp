#pragma once

#include <cstdint>
#include <string_view>

#include <keel/core/report.hpp>
#include <keel/math/scalar.hpp>
#include <keel/policy/facts.hpp>

namespace keel {

/// Chooses the next loss scale. `observe` runs after every step's verdict. Whatever `scale` returns
/// is held within [2^-126, 2^126], where a float and its reciprocal are both normal.
template <class P>
concept ScalePolicy = detail::Stateful<P> &&
                      requires(P const policy, typename P::State state, StepFacts const facts) {
                        { policy.scale(state) } -> std::convertible_to<double>;
                        policy.observe(state, facts, Cause::none);
                      };

namespace detail {

inline constexpr double min_scale = 0x1p-126;
inline constexpr double max_scale = 0x1p126;

inline void check_scale(std::string_view name, double value) {
  check_setting(name, value, value >= min_scale && value <= max_scale, "between 2^-126 and 2^126");
}

}  // namespace detail

/// The loss is not scaled: for bf16 and fp32.
struct NoScale {
  using State = detail::NoState;

  [[nodiscard]] static State start() { return {}; }
  [[nodiscard]] KEEL_HD static double scale(State /*state*/) { return 1; }
  KEEL_HD static void observe(State& /*state*/, StepFacts const& /*facts*/, Cause /*cause*/) {}
};

/// One scale for the whole run.
struct StaticScale {
  double value = 1;

  using State = detail::NoState;

  void validate() const { detail::check_scale("StaticScale.value", value); }
  [[nodiscard]] static State start() { return {}; }
  [[nodiscard]] KEEL_HD double scale(State /*state*/) const { return value; }
  KEEL_HD static void observe(State& /*state*/, StepFacts const& /*facts*/, Cause /*cause*/) {}
};

/// Lowers the scale when gradients overflow, and raises it after a window of applied steps. A step
/// skipped for any other cause, such as a NaN loss, counts neither way.
struct DynamicScale {
  double initial = 65536;
  std::int64_t window = 2000;   ///< Applied steps with no overflow between them before each rise.
  std::int64_t hysteresis = 1;  ///< The scale falls from this overflow on, counted since a rise.
  double floor = 1;             ///< May be below 1.
  double cap = 0x1p64;
  double growth = 2;
  double backoff = 0.5;

  struct State {
    double scale;
    std::int64_t clean_steps;
    std::int64_t overflows;
  };

  void validate() const {
    using detail::check_setting;
    detail::check_scale("DynamicScale.floor", floor);
    detail::check_scale("DynamicScale.cap", cap);
    check_setting("DynamicScale.initial", initial, initial >= floor && initial <= cap,
                  detail::concat("between its floor (", floor, ") and its cap (", cap, ")"));
    detail::check_at_least("DynamicScale.window", window, 1);
    detail::check_at_least("DynamicScale.hysteresis", hysteresis, 1);
    check_setting("DynamicScale.growth", growth, growth > 1, "above 1");
    check_setting("DynamicScale.backoff", backoff, backoff > 0 && backoff < 1, "between 0 and 1");
  }

  [[nodiscard]] State start() const { return {initial, 0, 0}; }
  [[nodiscard]] KEEL_HD static double scale(State const& state) { return state.scale; }

  KEEL_HD void observe(State& state, StepFacts const& /*facts*/, Cause cause) const {
    if (cause == Cause::non_finite_gradient) {
      state.clean_steps = 0;
      if (++state.overflows >= hysteresis) state.scale = math::max(state.scale * backoff, floor);
    } else if (cause == Cause::none && ++state.clean_steps >= window) {
      state = {math::min(state.scale * growth, cap), 0, 0};
    }
  }
};

static_assert(ScalePolicy<NoScale> && ScalePolicy<StaticScale> && ScalePolicy<DynamicScale>);

}  // namespace keel

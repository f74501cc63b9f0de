#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <keel/policy/detail/describe.hpp>
#include <keel/policy/detail/stepped_scale.hpp>

namespace keel {

/// Chooses the next loss scale. `observe` runs after every verdict, with `Cause::none` if the step
/// is applied. Whatever `scale` returns is held within [2^-126, 2^126], where a float and its
/// reciprocal are both normal. An optional `bool exhausted(state)` ends the run.
template <class P>
concept ScalePolicy = detail::Stateful<P> &&
                      requires(P const policy, typename P::State state, StepFacts const facts) {
                        { policy.scale(state) } -> std::convertible_to<double>;
                        policy.observe(state, facts, Cause::none);
                      };

namespace detail {

inline void check_scale(std::string_view name, double value) {
  check_setting(name, value, value >= min_scale && value <= max_scale, "between 2^-126 and 2^126");
}

inline void check_scale_range(std::string_view type, double initial, double floor, double cap) {
  check_scale(concat(type, ".floor"), floor);
  check_scale(concat(type, ".cap"), cap);
  check_setting(concat(type, ".initial"), initial, initial >= floor && initial <= cap,
                concat("between its floor (", floor, ") and its cap (", cap, ")"));
}

/// The settings that every stepped policy has, under the names of `DynamicScale`.
inline void check_stepped(std::string_view type, double initial, SteppedScale const& rule) {
  check_scale_range(type, initial, rule.floor, rule.cap);
  check_at_least(concat(type, ".window"), rule.window, 1);
  check_at_least(concat(type, ".hysteresis"), rule.hysteresis, 1);
  check_setting(concat(type, ".growth"), rule.growth, rule.growth > 1, "above 1");
  check_setting(concat(type, ".backoff"), rule.backoff,
                rule.backoff > 0 && rule.backoff < rule.divisor, "between 0 and 1");
}

KEEL_DETAIL_ANY_SPACE
template <ScalePolicy P>
KEEL_HD bool exhausted(P const& policy, typename P::State const& state) {
  if constexpr (requires(P copy, typename P::State now) { copy.exhausted(now); }) {
    P copy = policy;
    typename P::State now = state;
    return copy.exhausted(now);
  } else {
    static_assert(
        !requires {
          { &P::exhausted } -> NamesFunction;
        }, "keel: a scale policy's `exhausted` must take its State.");
    return false;
  }
}

}  // namespace detail

/// The loss is not scaled: for bf16 and fp32.
struct NoScale {
  using State = detail::NoState;

  [[nodiscard]] static char const* name() { return "NoScale"; }
  [[nodiscard]] static State start() { return {}; }
  [[nodiscard]] KEEL_HD static double scale(State /*state*/) { return 1; }
  KEEL_HD static void observe(State& /*state*/, StepFacts const& /*facts*/, Cause /*cause*/) {}
};

/// One scale for the whole run.
struct StaticScale {
  double value = 1;

  using State = detail::NoState;

  [[nodiscard]] static char const* name() { return "StaticScale"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"value", value}});
  }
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
  double cap = 0x1p64;          ///< The highest scale.
  double growth = 2;            ///< What a rise multiplies the scale by.
  double backoff = 0.5;         ///< What a fall multiplies it by.

  using State = detail::SteppedScale::State;

  [[nodiscard]] static char const* name() { return "DynamicScale"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"initial", initial},
                                      {"window", window},
                                      {"hysteresis", hysteresis},
                                      {"floor", floor},
                                      {"cap", cap},
                                      {"growth", growth},
                                      {"backoff", backoff}});
  }
  void validate() const { detail::check_stepped(name(), initial, rule()); }
  [[nodiscard]] State start() const { return rule().start(initial); }
  [[nodiscard]] KEEL_HD double scale(State const& state) const { return rule().scale(state); }
  KEEL_HD void observe(State& state, StepFacts const& /*facts*/, Cause cause) const {
    rule().observe(state, cause);
  }

 private:
  friend class AnyScale;

  [[nodiscard]] KEEL_HD detail::SteppedScale rule() const {
    return {.floor = floor,
            .cap = cap,
            .growth = growth,
            .backoff = backoff,
            .window = window,
            .hysteresis = hysteresis};
  }
};

static_assert(ScalePolicy<NoScale> && ScalePolicy<StaticScale> && ScalePolicy<DynamicScale>);

}  // namespace keel

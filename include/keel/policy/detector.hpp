#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

#include <keel/core/cause.hpp>
#include <keel/math/scalar.hpp>
#include <keel/policy/detail/counters.hpp>

namespace keel {

/// A detector's answer. A bare `Cause` converts to it.
struct Finding {
  Cause cause = Cause::none;
  double usual = 0;               ///< The level that the step departs from.
  bool adopted = false;           ///< The detector has taken this step's level as the usual one.
  std::int64_t rising_since = 0;  ///< The step at which a climb that still lasts began, or 0.

  Finding() = default;
  KEEL_HD Finding(Cause found, double level = 0) : cause(found), usual(level) {}
};

/// Says whether a step is safe, and why not. Any cause but `none`, `divergence` and the two
/// underflows skips the step. `NonFinite` always runs first, so a detector sees only steps that
/// would otherwise be applied, and none can let a non-finite gradient through.
template <class P>
concept OverflowDetector = detail::Stateful<P> && requires(P const policy, typename P::State state,
                                                           StepFacts const facts) {
  { policy.inspect(state, facts) } -> std::convertible_to<Finding>;
};

/// Skips a step whose loss or gradients are not finite.
struct NonFinite {
  using State = detail::NoState;

  [[nodiscard]] static char const* name() { return "NonFinite"; }
  [[nodiscard]] static State start() { return {}; }

  [[nodiscard]] KEEL_HD static Cause inspect(State /*state*/, StepFacts const& facts) {
    // A failed forward pass spoils the gradients too, so it takes the blame.
    if (facts.has_loss && !math::is_finite(facts.loss)) return Cause::non_finite_loss;
    if (facts.non_finite == 0) return Cause::none;
    return facts.loss_scale > 1 ? Cause::scale_too_high : Cause::non_finite_gradient;
  }
};

/// Several detectors as one: `AnyOf{SpikeGuard{}, DivergenceGuard{}}`. The first that skips a step
/// names the cause, and that step leaves no trace in the others.
template <OverflowDetector First, OverflowDetector... Rest>
struct AnyOf;

namespace detail {

template <OverflowDetector... Ds>
struct Remaining : std::type_identity<NonFinite> {};
template <OverflowDetector D, OverflowDetector... Ds>
struct Remaining<D, Ds...> : std::type_identity<AnyOf<D, Ds...>> {};

}  // namespace detail

template <OverflowDetector First, OverflowDetector... Rest>
struct AnyOf {
  using Others = typename detail::Remaining<Rest...>::type;

  First first{};
  Others others{};

  AnyOf() = default;
  explicit AnyOf(First const& head, Rest const&... tail) : first(head), others{tail...} {}

  /// Each detector's own state.
  struct State {
    typename First::State first;
    typename Others::State others;

    void fields(FieldVisitor auto&& field) {
      detail::visit_fields(first, field);
      detail::visit_fields(others, detail::within("next.", field));
    }
  };

  [[nodiscard]] std::string name() const {
    return detail::kind_name(first) + (sizeof...(Rest) > 0 ? "+" + detail::kind_name(others) : "");
  }
  [[nodiscard]] std::string describe() const {
    return detail::describe(first) + (sizeof...(Rest) > 0 ? detail::describe(others) : "");
  }
  void validate() const {
    detail::validate(first);
    detail::validate(others);
  }
  [[nodiscard]] State start() const { return {first.start(), others.start()}; }

  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD Finding inspect(State& state, StepFacts const& facts) const {
    auto const before = state.first;
    Finding const own = first.inspect(state.first, facts);
    if (!detail::lets_through(own.cause)) return own;
    Finding const later = others.inspect(state.others, facts);
    if (!detail::lets_through(later.cause)) {
      state.first = before;
      return later;
    }
    Finding both = own.cause != Cause::none ? own : later;
    both.adopted = own.adopted || later.adopted;
    both.rising_since = own.rising_since > 0 ? own.rising_since : later.rising_since;
    return both;
  }
};

static_assert(OverflowDetector<NonFinite> && OverflowDetector<AnyOf<NonFinite, NonFinite>>);

}  // namespace keel

#pragma once

#include <concepts>

#include <keel/core/report.hpp>
#include <keel/math/scalar.hpp>
#include <keel/policy/facts.hpp>

namespace keel {

/// Says whether a step is safe (`Cause::none`), and why not. `NonFinite` always runs first, so a
/// detector sees only finite steps and none can let a non-finite gradient through.
template <class P>
concept OverflowDetector = detail::Stateful<P> && requires(P const policy, typename P::State state,
                                                           StepFacts const facts) {
  { policy.inspect(state, facts) } -> std::same_as<Cause>;
};

/// Skips a step whose loss or gradients are not finite.
struct NonFinite {
  using State = detail::NoState;

  [[nodiscard]] static State start() { return {}; }

  [[nodiscard]] KEEL_HD static Cause inspect(State /*state*/, StepFacts const& facts) {
    // A failed forward pass spoils the gradients too, so it takes the blame.
    if (facts.has_loss && !math::is_finite(facts.loss)) return Cause::non_finite_loss;
    return facts.non_finite > 0 ? Cause::non_finite_gradient : Cause::none;
  }
};

static_assert(OverflowDetector<NonFinite>);

}  // namespace keel

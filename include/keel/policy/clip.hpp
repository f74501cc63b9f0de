#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include <keel/math/elementary.hpp>
#include <keel/math/scalar.hpp>
#include <keel/policy/detail/describe.hpp>
#include <keel/policy/facts.hpp>

namespace keel {
namespace detail {

template <class P>
concept StatefulClip =
    Stateful<P> && requires(P const policy, typename P::State state, StepFacts const facts) {
      { policy.clip_factor(state, facts) } -> std::convertible_to<double>;
    };

}  // namespace detail

/// Gives the factor by which a finite step's gradients are multiplied.
///
/// One that remembers has a `State`, `start()` and `clip_factor(state&, facts)`. What that call
/// writes is kept only if the step is applied.
template <class P>
concept ClipPolicy = detail::StatefulClip<P> || (std::is_trivially_copyable_v<P> &&
                                                 requires(P const policy, StepFacts const facts) {
                                                   {
                                                     policy.clip_factor(facts)
                                                   } -> std::convertible_to<double>;
                                                 });

namespace detail {

template <ClipPolicy P>
auto start_clip([[maybe_unused]] P const& policy) {
  if constexpr (StatefulClip<P>) {
    return policy.start();
  } else {
    return NoState{};
  }
}

template <ClipPolicy P>
using ClipState = decltype(start_clip(std::declval<P const&>()));

}  // namespace detail

/// Leaves gradients as they are. The default.
struct NoClip {
  [[nodiscard]] static char const* name() { return "NoClip"; }
  [[nodiscard]] KEEL_HD static double clip_factor(StepFacts const& /*facts*/) { return 1; }
};

/// Clips the norm of all gradients together, by PyTorch's formula.
struct ClipNorm {
  double max_norm = 1;

  [[nodiscard]] std::string describe() const {
    return describe_settings("ClipNorm", {{"max_norm", max_norm}});
  }
  // Zero means no clipping in some trainers and zero gradients in others, so it is refused.
  void validate() const {
    detail::check_setting("ClipNorm.max_norm", max_norm, max_norm > 0,
                          "finite and above 0 (leave ClipNorm out for no clipping)");
  }

  [[nodiscard]] KEEL_HD double clip_factor(StepFacts const& facts) const {
    return detail::least(1.0, max_norm / (facts.grad_norm + 1e-6));
  }
};

/// Clips a norm that stands out from its own history, by the formula of bluorion-com/ZClip. The
/// further out it lies, the closer to the mean it is brought.
struct ZClip {
  double max_norm = 1;       ///< A fixed clip on top, which the history does not see.
  double threshold = 2.5;    ///< In standard deviations above the mean.
  double smoothing = 0.97;   ///< The share of the history that a step keeps.
  std::int64_t warmup = 25;  ///< The norms that start the history. Only `max_norm` clips them.

  /// The history.
  struct State {
    double mean;
    double variance;
    std::int64_t count;

    void fields(FieldVisitor auto&& field) {
      field("mean", mean);
      field("variance", variance);
      field("count", count);
    }
  };

  [[nodiscard]] static char const* name() { return "ZClip"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings("ZClip", {{"max_norm", max_norm},
                                       {"threshold", threshold},
                                       {"smoothing", smoothing},
                                       {"warmup", warmup}});
  }
  void validate() const {
    detail::check_setting("ZClip.max_norm", max_norm, max_norm > 0,
                          "finite and above 0 (give a large one for no fixed clip)");
    detail::check_setting("ZClip.threshold", threshold, threshold > 0, "finite and above 0");
    detail::check_setting("ZClip.smoothing", smoothing, smoothing > 0 && smoothing < 1,
                          "above 0 and below 1");
    detail::check_at_least("ZClip.warmup", warmup, 2);  // One norm has no spread.
  }

  [[nodiscard]] KEEL_HD static State start() { return {}; }

  [[nodiscard]] KEEL_HD double clip_factor(State& state, StepFacts const& facts) const {
    double const norm = facts.grad_norm;
    double const usual = state.count < warmup ? gather(state, norm) : follow(state, norm);
    double const limit = detail::least(usual, max_norm);
    return norm > limit ? limit / (norm + 1e-6) : 1;
  }

 private:
  // Each of these two takes a norm into the history, and returns what it is to be clipped to.

  KEEL_HD static double gather(State& state, double norm) {
    // A history of nothing but zeros would clip every later gradient to zero.
    if (norm == 0 && state.count == 0) return norm;
    auto const count = static_cast<double>(++state.count);
    double const distance = norm - state.mean;
    state.mean += distance / count;
    state.variance += math::fma(distance, norm - state.mean, -state.variance) / count;
    return norm;
  }

  KEEL_HD double follow(State& state, double norm) const {
    double const deviation = math::sqrt(state.variance);
    double const z = (norm - state.mean) / (deviation + 1e-6);
    if (z > threshold) norm = state.mean + threshold * threshold * deviation / z;
    state.mean = math::fma(smoothing, state.mean, (1 - smoothing) * norm);
    double const distance = norm - state.mean;
    state.variance = math::fma(smoothing, state.variance, (1 - smoothing) * (distance * distance));
    ++state.count;
    return norm;
  }
};

static_assert(ClipPolicy<NoClip> && ClipPolicy<ClipNorm> && ClipPolicy<ZClip>);

}  // namespace keel

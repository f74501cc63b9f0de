#pragma once

#include <keel/math/update.hpp>
#include <keel/policy/detail/decide.hpp>

// Shared code turns nvcc's execution-space check off, and a policy without KEEL_HD would then
// compile to an empty kernel. These functions make each policy call from device-only code, where it
// is an error. They are instantiated, never run.
namespace keel::detail {

template <UpdateRule Rule>
__device__ void this_rule_needs_KEEL_HD(Rule const& rule, Lanes<Scalar>& value) {
  auto coefficients = rule.prepare(RuleStep{});
  if constexpr (TensorRule<Rule>) value = Rule::direction(coefficients, value, value, &value);
  if constexpr (Adapts<Rule>) coefficients = Rule::adapt(coefficients, DirectionNorms{});
  if constexpr (Transforms<Rule>) {
    Rule::apply(coefficients, value, value, &value, value);
  } else {
    Rule::apply(coefficients, value, value, &value);
  }
}

template <StatePolicy State, Element W>
__device__ void this_state_policy_needs_KEEL_HD(Access<Scalar> io, W* weights,
                                                typename State::template Master<W>* master,
                                                typename State::Slot* slot) {
  auto const value = State::load_weight(io, weights, master)();
  State::store_weight(io, weights, master, value, value, RoundingRng{});
  if constexpr (MovesSlots<State>)
    State::store_slot(io, slot, State::load_slot(io, slot)(), RoundingRng{});
}

template <OverflowDetector D>
__device__ Cause this_detector_needs_KEEL_HD(D const& detector, typename D::State& state,
                                             StepFacts const& facts) {
  if constexpr (requires { typename D::Others; }) {
    this_detector_needs_KEEL_HD(detector.first, state.first, facts);
    this_detector_needs_KEEL_HD(detector.others, state.others, facts);
  }
  return Finding(detector.inspect(state, facts)).cause;
}

template <Schedule S>
__device__ double this_schedule_needs_KEEL_HD(S const& schedule, std::int64_t count) {
  if constexpr (DecaysOnCall<S>) {
    if (count > 0) return schedule.decaying_from(count).rate_factor(count);
  }
  return schedule.rate_factor(count);
}

template <Schedule S>
__device__ double this_schedule_needs_KEEL_HD(Counted<S> const& counted, std::int64_t count) {
  return this_schedule_needs_KEEL_HD(counted.schedule, count);
}

template <DecisionSet D>
__device__ double this_policy_needs_KEEL_HD(D const& policies, PolicyProgress<D>& state,
                                            StepFacts const& facts) {
  policies.scale.observe(state.scale, facts,
                         this_detector_needs_KEEL_HD(policies.detector, state.detector, facts));
  if constexpr (requires { policies.scale.exhausted(state.scale); }) {
    if (policies.scale.exhausted(state.scale)) return 0;
  }
  double const others = policies.scale.scale(state.scale) *
                        this_schedule_needs_KEEL_HD(policies.schedule, facts.updates);
  if constexpr (StatefulClip<typename D::Clip>) {
    return others * policies.clip.clip_factor(state.clip, facts);
  } else {
    return others * policies.clip.clip_factor(facts);
  }
}

/// Kernels call this with their operation or task.
template <class Work>
  requires std::is_trivially_copyable_v<Work>
__device__ KEEL_INLINE void require_device_policies(Work const& /*work*/) {
  if constexpr (requires { typename Work::rule_type; }) {
    static_cast<void>(&this_rule_needs_KEEL_HD<typename Work::rule_type>);
  }
  if constexpr (requires { typename Work::state_type; }) {
    using State = typename Work::state_type;
    static_cast<void>(&this_state_policy_needs_KEEL_HD<State, typename Work::weight_type>);
    static_cast<void>(&this_state_policy_needs_KEEL_HD<State, float>);
  }
  if constexpr (requires { typename Work::policies_type; }) {
    static_cast<void>(&this_policy_needs_KEEL_HD<typename Work::policies_type>);
  }
}

}  // namespace keel::detail

#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/core/backend.hpp>
#include <keel/math/stats.hpp>
#include <keel/policy/resolve.hpp>

namespace keel {

/// A number given by value, or by a pointer into the back end's memory. A pointer is read when the
/// step runs, which needs no synchronisation and lets a captured graph see new values.
struct Number {
  double value = 0;
  float const* address = nullptr;
  bool given = false;

  Number() = default;
  template <std::convertible_to<double> T>
  Number(T number) : value(static_cast<double>(number)), given(true) {}
  Number(float const* pointer) : address(pointer), given(true) {
    if (pointer == nullptr) detail::refuse("null pointer given for a loss or a learning rate");
  }

  [[nodiscard]] KEEL_HD double read() const { return address != nullptr ? *address : value; }

  /// Refuses a pointer that a back end cannot read. A short `name` needs no allocation.
  template <Backend B>
  void check(detail::Device<B> const& device, char const* name) const {
    if (address != nullptr) device.check({name, address, 1, DType::f32});
  }
};

namespace detail {

/// What lasts from step to step, besides per-tensor state.
template <PolicySet P>
struct Progress {
  Outcome outcome;  ///< Of the last step. It holds the counters and the next loss scale.
  Fault fault;      ///< The last step's first non-finite gradient.
  std::int32_t peak_tensor;
  Tally tally;  ///< Of the last update.
  typename P::Scale::State scale;
  typename P::Detector::State detector;

  [[nodiscard]] KEEL_HD bool halted() const { return outcome.fatal || tally.rejected > 0; }
};

/// All that a step keeps in the back end's memory, besides per-tensor state.
template <PolicySet P>
struct Control {
  Progress<P> progress;
  Number user_rate;
  GradRecord record;  ///< Empty between steps.
  Decision decision;
  double base_rate;    ///< The rate of tensors in no group, before the schedule.
  double rate_factor;  ///< The schedule's.
};

/// A policy's scale as the float that the user multiplies by.
KEEL_HD inline float usable_scale(double scale) {
  if (!math::is_finite(scale)) return static_cast<float>(max_scale);
  return static_cast<float>(math::min(math::max(scale, double{min_scale}), double{max_scale}));
}

KEEL_HD inline bool usable_rate(double rate) {
  return math::is_finite(rate) && rate >= 0 && rate <= max_coefficient;
}

/// What is known of a step besides its gradients.
struct Evidence {
  double loss = 0;
  bool has_loss = false;
  double weight = 1;          ///< What the gradients are to be divided by, besides the loss scale.
  Cause cause = Cause::none;  ///< A verdict that is already settled.
};

/// Reaches a step's verdict and advances the policies. It is a function of its arguments alone.
KEEL_DETAIL_ANY_SPACE
template <PolicySet P>
KEEL_HD KEEL_INLINE void decide(typename P::JudgeSet const& judges, std::int64_t skip_budget,
                                GradRecord const& record, Evidence evidence, Control<P>& control) {
  Progress<P>& progress = control.progress;
  Outcome& outcome = progress.outcome;

  StepFacts facts;
  facts.loss = evidence.loss;
  facts.has_loss = evidence.has_loss;
  facts.loss_scale = outcome.next_loss_scale;
  double const divisor = facts.loss_scale * evidence.weight;
  facts.grad_norm = norm_of(record) / divisor;
  facts.max_grad = record.max_abs() / divisor;
  facts.non_finite = static_cast<std::int64_t>(record.non_finite);
  facts.updates = outcome.updates;

  control.rate_factor = judges.schedule.rate_factor(facts.updates);
  double const rate = control.base_rate * control.rate_factor;
  Cause cause = evidence.cause;
  if (cause == Cause::none)
    cause = usable_rate(rate) && usable_rate(control.rate_factor) ? NonFinite::inspect({}, facts)
                                                                  : Cause::invalid_rate;
  if (cause == Cause::none) cause = judges.detector.inspect(progress.detector, facts);
  double clip = cause == Cause::none ? judges.clip.clip_factor(facts) : 1.0;
  if (clip < 0) clip = 0;  // A negative factor would climb the loss.
  if (cause == Cause::none &&
      (!math::is_finite(clip) || facts.max_grad * clip > max_gradient<typename P::Rule>())) {
    cause = Cause::gradient_too_large;
  }
  judges.scale.observe(progress.scale, facts, cause);

  bool const apply = cause == Cause::none;
  control.decision = {Multiplier::of(clip / divisor), apply};
  progress.fault = record.first_fault;
  progress.peak_tensor = record.peak_tensor();
  progress.tally = {};

  outcome.cause = cause;
  outcome.updated = apply;
  outcome.attempts += 1;
  outcome.updates += apply ? 1 : 0;
  outcome.skips += apply ? 0 : 1;
  outcome.skips_in_a_row = apply ? 0 : outcome.skips_in_a_row + 1;
  outcome.fatal = cause == Cause::invalid_rate || cause == Cause::non_finite_update ||
                  cause == Cause::replicas_differ || outcome.skips_in_a_row >= skip_budget;
  outcome.has_loss = facts.has_loss;
  outcome.loss = facts.loss;
  outcome.non_finite = facts.non_finite;
  outcome.zero_gradients = facts.non_finite == 0 && facts.max_grad == 0;
  outcome.underflow = facts.non_finite == 0 && record.underflows(evidence.weight);
  outcome.grad_norm = facts.grad_norm;
  outcome.max_grad = facts.max_grad;
  outcome.clip_factor = clip;
  outcome.lr = rate;
  outcome.loss_scale = outcome.next_loss_scale;
  outcome.next_loss_scale = usable_scale(judges.scale.scale(progress.scale));
}

/// The middle of a step, as a task for a back end: the verdict, then each tensor's coefficients.
template <PolicySet P>
struct DecideTask {
  using policies_type = P;
  using Rule = typename P::Rule;

  typename P::JudgeSet judges;
  std::int64_t skip_budget;
  Number loss;
  Control<P>* control;
  Rule const* groups;  ///< The first is for tensors in no group.
  TensorSettings* tensors;
  std::int64_t* steps;
  typename Rule::Coefficients* coefficients;

  KEEL_HD KEEL_INLINE void once() const {
    if (control->progress.halted()) {
      // The failing step's report stays, for the host to raise however late it looks.
      control->decision.apply = false;
    } else {
      judge(control->record, {loss.read(), loss.given});
    }
    control->record = {};
  }

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE void each(std::int64_t tensor) const {
    TensorSettings const settings = tensors[tensor];
    if (!control->decision.apply || !settings.active) return;
    Rule const& rule = groups[settings.group];
    coefficients[tensor] =
        rule.prepare({group_rate(rule.lr) * control->rate_factor, ++steps[tensor], settings.decay});
  }

 protected:
  KEEL_HD KEEL_INLINE void judge(GradRecord const& record, Evidence evidence) const {
    control->base_rate = control->user_rate.given ? control->user_rate.read() : groups[0].lr;
    decide<P>(judges, skip_budget, record, evidence, *control);
  }

 private:
  /// A rate that the user sets moves every group's in proportion.
  [[nodiscard]] KEEL_HD double group_rate(double own) const {
    if (own == groups[0].lr) return control->base_rate;
    return control->user_rate.given ? own / groups[0].lr * control->base_rate : own;
  }
};

}  // namespace detail
}  // namespace keel

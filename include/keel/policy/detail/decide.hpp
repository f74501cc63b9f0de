#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/core/number.hpp>
#include <keel/math/detail/step/stats.hpp>
#include <keel/math/detail/step/update.hpp>
#include <keel/policy/detail/resolve.hpp>

namespace keel::detail {

/// What a step's gradients were made from, over all ranks. A count of 0 is not known.
struct BatchCounts {
  std::int64_t samples;
  std::int64_t tokens;
};

/// What a step's passes hand to each other in the back end's memory.
struct Control {
  Number user_rate;
  BatchCounts batch;
  GradRecord record;  ///< Empty between steps.
  ProbeFault probe;   ///< Of the coming step.
  CastFinding casts;  ///< Likewise.
  std::uint32_t
      first_amax;  ///< The largest of the tensors that were flushed for want of a history.
  Decision decision;
  double base_rate;    ///< The rate of tensors in no group, before the schedule.
  double rate_factor;  ///< The schedule's.
  bool has_groups;
};

KEEL_HD inline bool usable_rate(double rate) {
  return math::is_finite(rate) && rate >= 0 && rate <= max_coefficient;
}

/// What is known of a step besides its gradients' record.
struct Evidence {
  double loss = 0;
  bool has_loss = false;
  ProbeFault const* probe = nullptr;
  double weight = 1;          ///< What the gradients are to be divided by, besides the loss scale.
  double max_stored = 0;      ///< Of the gradients as the model left them.
  Cause cause = Cause::none;  ///< A verdict that is already settled.
};

struct Limits {
  std::int64_t skip_budget;
  double gradient;  ///< The largest that the rules can take.
};

KEEL_DETAIL_ANY_SPACE
template <Schedule S>
KEEL_HD double rate_factor_of(S const& schedule, Progress& progress) {
  ScheduleUnit const unit = schedule_unit(schedule);
  if constexpr (DecaysOnCall<S>) {
    progress.place_decay(unit);
    if (std::int64_t const start = progress.outcome.decay_start; start >= 0)
      return schedule.decaying_from(start).rate_factor(progress.scheduled(unit));
  }
  return schedule.rate_factor(progress.scheduled(unit));
}

KEEL_DETAIL_ANY_SPACE
template <ClipPolicy C>
KEEL_HD double clip_factor_of(C const& clip, [[maybe_unused]] ClipState<C>& state,
                              StepFacts const& facts) {
  if constexpr (StatefulClip<C>) {
    return clip.clip_factor(state, facts);
  } else {
    return clip.clip_factor(facts);
  }
}

/// A total that has missed a step stays unknown.
KEEL_HD inline void count_batch(Outcome& outcome, BatchCounts batch) {
  outcome.samples = batch.samples;
  outcome.tokens = batch.tokens;
  if (!outcome.updated) return;
  auto const add = [](std::int64_t& total, std::int64_t count) {
    total = total >= 0 && count > 0 ? total + count : -1;
  };
  add(outcome.total_samples, batch.samples);
  add(outcome.total_tokens, batch.tokens);
}

/// Writes a verdict and its facts into the outcome, and advances the counters.
KEEL_HD inline void conclude(Outcome& outcome, StepFacts const& facts, Finding const& finding) {
  bool const apply = lets_through(finding.cause);
  if (outcome.skips_in_a_row == 0 && outcome.action != Action::retry)
    outcome.first_loss_scale = outcome.next_loss_scale;
  outcome.tries = outcome.action == Action::retry ? outcome.tries + 1 : 1;
  outcome.action = outcome.dropped_action = Action::none;
  outcome.cause = finding.cause;
  outcome.updated = apply;
  outcome.attempts = facts.step;
  outcome.updates += apply ? 1 : 0;
  outcome.skips += apply ? 0 : 1;
  outcome.skips_in_a_row = apply ? 0 : outcome.skips_in_a_row + 1;
  outcome.has_loss = facts.has_loss;
  outcome.loss = facts.loss;
  outcome.non_finite = facts.non_finite;
  outcome.zero_gradients = facts.non_finite == 0 && facts.max_grad == 0;
  outcome.grad_norm = facts.grad_norm;
  outcome.max_grad = facts.max_grad;
  outcome.loss_scale = outcome.next_loss_scale;
  outcome.usual = finding.usual;
  outcome.adopted = finding.adopted;
  if (apply) outcome.rising_since = finding.rising_since;
  if (finding.cause == Cause::divergence)
    outcome.diverged_at = finding.rising_since > 0 ? finding.rising_since : facts.step;
}

/// Reaches a step's verdict and advances the policies. It is a function of its arguments alone.
KEEL_DETAIL_ANY_SPACE
template <DecisionSet D>
KEEL_HD KEEL_INLINE void decide(D const& policies, Limits limits, GradRecord const& record,
                                Evidence evidence, Control& control, PolicyProgress<D>& states) {
  Progress& progress = states.run;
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
  facts.step = progress.finished() + 1;
  facts.max_stored = evidence.max_stored;

  std::int64_t const scheduled = progress.scheduled(ScheduleUnit::updates);
  control.rate_factor = rate_factor_of(policies.schedule, progress) * outcome.rate_cut;
  double const rate = control.base_rate * control.rate_factor;
  Cause cause = evidence.cause;
  if (cause == Cause::none)
    cause = usable_rate(rate) && usable_rate(control.rate_factor) ? NonFinite::inspect({}, facts)
                                                                  : Cause::invalid_rate;
  if (cause == Cause::none && evidence.probe->batch) {
    // A gradient that reaches no weight can overflow alone, and would do so again at this scale.
    bool const magnified = evidence.probe->scaled != 0 && facts.loss_scale > 1;
    cause = magnified ? Cause::scale_too_high : Cause::non_finite_probe;
  }
  Cause const cast_cause = control.casts.cause();
  if (cause == Cause::none && !lets_through(cast_cause)) cause = cast_cause;
  auto clip_state = states.clip;  // A copy, since the step may yet be skipped.
  double clip = cause == Cause::none ? clip_factor_of(policies.clip, clip_state, facts) : 1.0;
  if (clip < 0) clip = 0;  // A negative factor would climb the loss.
  if (cause == Cause::none && (!math::is_finite(clip) || facts.max_grad * clip > limits.gradient)) {
    cause = Cause::gradient_too_large;
  }
  // Last, so that the detector learns only from steps which nothing else would skip.
  Finding finding = cause;
  if (cause == Cause::none) finding = policies.detector.inspect(states.detector, facts);
  outcome.underflow = facts.non_finite == 0 && record.underflows(evidence.weight);
  if (finding.cause == Cause::none && outcome.underflow) finding.cause = Cause::underflow;
  if (finding.cause == Cause::none) finding.cause = cast_cause;

  bool const apply = lets_through(finding.cause);
  if (apply) states.clip = clip_state;
  policies.scale.observe(states.scale, facts, apply ? Cause::none : finding.cause);
  control.decision = {Multiplier::of(clip / divisor), apply, suspects_weights(finding.cause),
                      apply || was_misscaled(finding.cause), facts.updates + 1};
  progress.fault = record.first_fault;
  progress.peak_tensor = record.peak_tensor();
  progress.summary = {};
  progress.probe = *evidence.probe;
  bool const shows_casts = apply || blames_cast(finding.cause);
  progress.cast_scale = shows_casts ? control.casts.scale() : -1;
  outcome.fp8_share = shows_casts ? control.casts.share() : 0;

  conclude(outcome, facts, finding);
  count_batch(outcome, control.batch);
  outcome.fatal = is_fatal(finding.cause) || outcome.skips_in_a_row >= limits.skip_budget ||
                  exhausted(policies.scale, states.scale);
  outcome.clip_factor = clip;
  // Some warm-ups give their first two updates a rate of 0.
  bool const groups_may_train =
      control.has_groups && !control.user_rate.given && control.rate_factor > 0;
  outcome.zero_rate = rate == 0 && outcome.lr == 0 && scheduled >= 2 && !groups_may_train;
  outcome.lr = rate;
  states.follow_scale(policies);
  progress.history.add(outcome);
}

/// The arrays of one type of rule.
struct RuleArrays {
  void* settings;      ///< By group. The first type's first is for tensors in no group.
  void* coefficients;  ///< By tensor.
};

/// The arrays of a verdict that have the same type under any policies.
struct DecideArrays {
  Control* control;
  Progress* progress;  ///< The start of a `PolicyProgress`.
  TensorSettings* tensors;
  std::int64_t* steps;
};

/// The middle of a step, as a task for a back end: the verdict, then each tensor's coefficients.
template <DecisionSet D, UpdateRule First, UpdateRule... Others>
struct DecideTask : DecideArrays {
  using policies_type = D;

  D policies;
  std::int64_t skip_budget;
  Number loss;
  RuleArrays rules[1 + sizeof...(Others)];

  KEEL_HD KEEL_INLINE void once() const {
    if (progress->halted()) {
      // The failing step's report stays, for the host to raise however late it looks.
      control->decision = {};
    } else {
      reach_verdict(control->record,
                    {loss.read(), loss.given, &control->probe, 1, control->record.max_abs()});
    }
    control->record = {};
    control->probe = {};
  }

  KEEL_HD KEEL_INLINE void each(std::int64_t tensor) const {
    if (!control->decision.apply || !tensors[tensor].active) return;
    prepare<First>(tensor);
    (prepare<Others>(tensor), ...);
  }

 protected:
  KEEL_HD KEEL_INLINE void reach_verdict(GradRecord const& record, Evidence evidence) const {
    control->base_rate = control->user_rate.given ? control->user_rate.read() : own_rate();
    decide(policies, {skip_budget, Rules::gradient_limit()}, record, evidence, *control,
           *PolicyProgress<D>::around(progress));
  }

 private:
  using Rules = RuleList<First, Others...>;

  KEEL_DETAIL_ANY_SPACE
  template <UpdateRule Rule>
  KEEL_HD KEEL_INLINE void prepare(std::int64_t tensor) const {
    constexpr int index = Rules::template index_of<Rule>;
    TensorSettings const settings = tensors[tensor];
    if (settings.rule != index) return;
    Rule const& rule = static_cast<Rule const*>(rules[index].settings)[settings.group];
    static_cast<typename Rule::Coefficients*>(rules[index].coefficients)[tensor] =
        rule.prepare({group_rate(rule.lr) * control->rate_factor, ++steps[tensor], settings.decay});
  }

  [[nodiscard]] KEEL_HD double own_rate() const {
    return static_cast<First const*>(rules[0].settings)->lr;
  }

  /// A rate that the user sets moves every group's in proportion.
  [[nodiscard]] KEEL_HD double group_rate(double rate) const {
    if (rate == own_rate()) return control->base_rate;
    return control->user_rate.given ? rate / own_rate() * control->base_rate : rate;
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/core/detail/step_record.hpp>
#include <keel/policy/detail/decide.hpp>

namespace keel::detail {

/// What a verdict that ranks share is reached on.
struct SharedFacts {
  MergedRecord const* merged;
  /// For an engine, whose gradients are sums weighted by tokens: above 0 for each tensor that has a
  /// gradient on some rank. Null for an optimizer.
  float const* usage;
  std::int64_t position = 0;  ///< Of an engine's window.
  std::int64_t samples = 0;   ///< That the window has.
};

/// A `DecideTask` on the merged record of all ranks, each of which therefore reaches the same
/// verdict.
template <DecisionTask Local>
struct SharedDecideTask : Local, SharedFacts {
  KEEL_HD KEEL_INLINE void once() const {
    Progress& run = *this->progress;
    if (merged->total.decay != 0) run.decay_asked = true;
    if (run.outcome.fatal) {
      this->control->decision = {};
      return;
    }
    StepRecord const& total = merged->total;
    Evidence evidence{total.loss.mean(), total.loss.tokens > 0, &total.probe, 1,
                      total.grads.max_abs()};
    if (usage != nullptr) {
      evidence.weight = total.loss.tokens > 0 ? total.loss.weight.value() : 1;
      evidence.max_stored = magnitude_value(total.pieces.peak.key());
      this->control->batch = {static_cast<std::int64_t>(total.loss.samples),
                              static_cast<std::int64_t>(total.loss.tokens)};
      if (total.loss.tokens == 0) evidence.cause = Cause::empty_batch;
      if (total.abandoned) evidence.cause = Cause::abandoned;
    }
    if (merged->drifted_rank >= 0) evidence.cause = Cause::replicas_differ;
    if (merged->rejected_rank >= 0) evidence.cause = run.rejection_cause();
    if (merged->cast_rank >= 0) this->control->casts = total.casts;
    this->reach_verdict(total.grads, evidence);

    Outcome& outcome = run.outcome;
    outcome.stop = outcome.stop || total.stop != 0;
    if (usage != nullptr) {
      outcome.weight = total.loss.tokens > 0 ? evidence.weight : 0;
      outcome.missing_samples = samples - outcome.samples;
      outcome.position = position;
    }
    blame(run);
  }

  KEEL_HD KEEL_INLINE void each(std::int64_t tensor) const {
    if (usage != nullptr) this->tensors[tensor].active = usage[tensor] > 0;
    Local::each(tensor);
  }

 private:
  KEEL_HD void blame(Progress& run) const {
    Outcome& outcome = run.outcome;
    outcome.micro_batch = -1;
    if (merged->rejected_rank >= 0) {
      outcome.non_finite = static_cast<std::int64_t>(merged->total.last_update.rejected);
      run.fault = merged->total.last_update.first_rejected;
      outcome.rank = merged->rejected_rank;
    } else if (outcome.cause == Cause::replicas_differ) {
      outcome.rank = merged->drifted_rank;
    } else if (usage == nullptr) {
      outcome.rank = rank_at_fault(outcome.cause);
    } else {
      // The rank that owns an element need not be the one that spoiled it.
      outcome.micro_batch = batch_at_fault(outcome.cause);
      outcome.rank = static_cast<std::int32_t>(
          outcome.micro_batch < 0 ? -1 : outcome.micro_batch % merged->world);
    }
  }

  /// Optimizers give their rank as the micro-batch of their loss.
  [[nodiscard]] KEEL_HD std::int32_t rank_at_fault(Cause cause) const {
    if (overflowed(cause) && merged->fault_rank >= 0) return merged->fault_rank;
    if (blames_peak(cause)) return merged->peak_rank;
    if (blames_cast(cause)) return merged->cast_rank;
    if (suspects_weights(cause) && merged->probe_rank >= 0) return merged->probe_rank;
    return static_cast<std::int32_t>(batch_at_fault(cause));
  }

  [[nodiscard]] KEEL_HD std::int64_t batch_at_fault(Cause cause) const {
    StepRecord const& total = merged->total;
    if (cause == Cause::abandoned) return total.abandoned.position();
    if (cause == Cause::non_finite_loss || cause == Cause::loss_spike)
      return total.loss.highest.batch();
    if (suspects_weights(cause) && total.probe.batch) return total.probe.batch.position();
    if (overflowed(cause) && total.pieces.first_rejected)
      return total.pieces.first_rejected.position();
    // Finite pieces can still overflow their sum.
    return overflowed(cause) || blames_peak(cause) ? total.pieces.peak.batch() : -1;
  }
};

}  // namespace keel::detail

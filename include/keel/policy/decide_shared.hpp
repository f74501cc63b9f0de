#pragma once

#include <cstdint>

#include <keel/core/step_record.hpp>
#include <keel/policy/decide.hpp>

namespace keel::detail {

/// `DecideTask` on the merged record of all ranks, each of which therefore reaches the same
/// verdict.
template <PolicySet P>
struct SharedDecideTask : DecideTask<P> {
  MergedRecord const* merged;
  /// For an engine, whose gradients are sums weighted by tokens: above 0 for each tensor that has a
  /// gradient on some rank. Null for an optimizer.
  float const* usage;

  KEEL_HD KEEL_INLINE void once() const {
    Progress<P>& progress = this->control->progress;
    if (progress.outcome.fatal) {
      this->control->decision.apply = false;
      return;
    }
    StepRecord const& total = merged->total;
    Evidence evidence{total.loss.mean(), total.loss.tokens > 0};
    if (usage != nullptr) {
      evidence.weight = static_cast<double>(greatest<std::uint64_t>(total.loss.tokens, 1));
      if (total.loss.tokens == 0) evidence.cause = Cause::empty_batch;
    }
    if (merged->drifted_rank >= 0) evidence.cause = Cause::replicas_differ;
    if (merged->rejected_rank >= 0) evidence.cause = Cause::non_finite_update;
    this->judge(total.grads, evidence);

    Outcome& outcome = progress.outcome;
    outcome.stop = outcome.stop || total.stop != 0;
    outcome.rank =
        outcome.cause == Cause::gradient_too_large ? merged->peak_rank : merged->fault_rank;
    if (outcome.cause == Cause::non_finite_update) {
      outcome.non_finite = static_cast<std::int64_t>(total.last_update.rejected);
      progress.fault = total.last_update.first_rejected;
      outcome.rank = merged->rejected_rank;
    }
    if (usage != nullptr) {
      outcome.tokens = static_cast<std::int64_t>(total.loss.tokens);
      outcome.samples = static_cast<std::int64_t>(total.loss.samples);
      // The rank that owns an element need not be the one that spoiled it.
      outcome.rank = outcome.cause == Cause::replicas_differ ? merged->drifted_rank : -1;
    }
  }

  KEEL_HD KEEL_INLINE void each(std::int64_t tensor) const {
    if (usage != nullptr) this->tensors[tensor].active = usage[tensor] > 0;
    DecideTask<P>::each(tensor);
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>
#include <string>

#include <keel/policy/any.hpp>
#include <keel/policy/detail/decide_shared.hpp>
#include <keel/policy/guards.hpp>

#include "rule.hpp"

// The small jobs of a step, each of which is one launch.
namespace keel::python {

/// A detector that may be off.
template <OverflowDetector D>
struct Optional {
  using State = typename D::State;

  bool on = false;
  D detector = {};

  [[nodiscard]] std::string name() const { return on ? D::name() : NonFinite::name(); }
  [[nodiscard]] std::string describe() const { return on ? detector.describe() : ""; }
  [[nodiscard]] State start() const { return detector.start(); }
  [[nodiscard]] KEEL_HD Finding inspect(State& state, StepFacts const& facts) const {
    return on ? detector.inspect(state, facts) : Finding{};
  }
};

using Guards = AnyOf<Optional<SpikeGuard>, Optional<DivergenceGuard>>;
using Policies = detail::DecisionPolicies<AnyScale, Guards, AnyClip, ConstantRate>;

/// Writes new addresses into some rows of a step's table. They travel as kernel arguments, so
/// nothing waits.
struct MoveArrays {
  static constexpr int most = 500;

  detail::Segment* rows;
  /// Each row's copy in the table that updates it, or null. Null if there is only one table.
  detail::Segment* const* copies;
  detail::TensorSettings* tensors;  ///< Null if the arrays are weights, not gradients.
  void* addresses[most];

  KEEL_HD static void once() {}
  KEEL_HD void each(std::int64_t i) const {
    write(rows[i], addresses[i]);
    if (copies != nullptr && copies[i] != nullptr) write(*copies[i], addresses[i]);
    if (tensors != nullptr) tensors[rows[i].tensor].active = addresses[i] != nullptr;
  }

 private:
  KEEL_HD void write(detail::Segment& row, void* address) const {
    (tensors == nullptr ? row.weights : row.grads) = address;
  }
};

/// Where `watch` first saw a value that is not finite: twice the module's number, plus 1 in the
/// backward pass, or -1 for nowhere.
struct Watched {
  std::int64_t const* place = nullptr;

  /// Of the ranks' faults, one in the forward pass comes first.
  KEEL_HD void write(detail::ProbeFault& fault) const {
    if (place == nullptr || *place < 0) return;
    fault.index = *place / 2;
    fault.scaled = *place % 2;
    fault.batch = detail::Fault::at(fault.scaled, false);
  }
};

/// Completes this rank's record, before the ranks exchange theirs.
struct FillRecord {
  detail::StepRecord* record;
  detail::Progress const* progress;
  Number loss;
  Watched watched;
  int rank;

  KEEL_HD void once() const {
    if (loss.given) record->loss.add(loss.read(), 1, 0, rank);
    record->last_update = progress->summary;
    watched.write(record->probe);
  }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

/// keel's verdict, in which a watched module explains a failure but causes none: a model may make
/// infinities and deal with them.
struct Verdict : detail::DecideTask<Policies, AnyRule, MuonRule> {
  Watched watched;

  KEEL_HD KEEL_INLINE void once() const {
    if (progress->halted()) {
      control->decision = {};
    } else {
      watched.write(control->probe);
      reach_verdict(control->record,
                    {loss.read(), loss.given, &control->probe, 1, control->record.max_abs()});
    }
    control->record = {};
    control->probe = {};
  }

 protected:
  KEEL_HD KEEL_INLINE void reach_verdict(detail::GradRecord const& record,
                                         detail::Evidence evidence) const {
    bool bad_loss = evidence.has_loss && !math::is_finite(evidence.loss);
    // A scaler's losses may be another optimizer's, or those of gradients that were discarded.
    bool const scaler = static_cast<AnyRule const*>(rules[0].settings)->kind == RuleKind::unscale;
    if (scaler && bad_loss && record.non_finite == 0) evidence.has_loss = bad_loss = false;
    bool const bad_grads = !bad_loss && record.non_finite > 0;
    bool const forward = evidence.probe->batch && evidence.probe->scaled == 0;
    if (!bad_grads && !(bad_loss && forward)) {
      control->probe = {};
      evidence.probe = &control->probe;
    }
    // No lower scale would mend that.
    if (bad_grads && forward && evidence.cause == Cause::none)
      evidence.cause = Cause::non_finite_probe;
    DecideTask::reach_verdict(record, evidence);
  }
};

/// The same on the records of all ranks.
struct SharedVerdict : detail::SharedDecideTask<Verdict> {
  detail::StepRecord const* records;

  KEEL_HD KEEL_INLINE void once() const {
    bool const over = progress->outcome.fatal;
    SharedDecideTask::once();
    detail::Outcome& outcome = progress->outcome;
    if (over || !detail::suspects_weights(outcome.cause)) return;
    // PyTorch has summed the ranks' gradients, so a fault that all of them hold blames none.
    if (progress->probe.batch) {
      outcome.rank = merged->probe_rank;
    } else if (outcome.cause == Cause::non_finite_loss) {
      outcome.rank = static_cast<std::int32_t>(merged->total.loss.highest.batch());
    } else if (all_failed()) {
      outcome.rank = -1;
    }
  }

 private:
  [[nodiscard]] KEEL_HD bool all_failed() const {
    for (int rank = 0; rank < merged->world; ++rank)
      if (records[rank].grads.non_finite == 0) return false;
    return true;
  }
};

}  // namespace keel::python

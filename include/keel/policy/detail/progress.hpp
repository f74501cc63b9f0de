#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <keel/core/detail/step_record.hpp>
#include <keel/policy/detail/counters.hpp>
#include <keel/policy/detail/resolve.hpp>

namespace keel::detail {

/// The last few tries. All-zero bytes are empty.
struct History {
  static constexpr int length = 16;

  PastStep ring[length];
  std::int64_t count;
  std::int64_t batches;
  std::uint64_t skipped;  ///< A bit for each of the last 64 batches.
  std::int64_t skips;     ///< How many of those bits are set.

  /// Also sets the outcome's skip rate.
  KEEL_HD void add(Outcome& outcome) {
    ring[count++ % length] = {outcome.attempts, static_cast<float>(outcome.loss),
                              static_cast<float>(outcome.grad_norm), outcome.loss_scale,
                              outcome.cause};
    std::uint64_t const bit = outcome.updated ? 0 : 1;
    // A batch that is retried counts once, as its last try ends.
    bool const again = outcome.tries > 1;
    skips += static_cast<std::int64_t>(bit - (again ? skipped & 1 : skipped >> 63));
    skipped = (again ? skipped >> 1 : skipped) << 1 | bit;
    batches += again ? 0 : 1;
    outcome.skip_rate =
        static_cast<double>(skips) / static_cast<double>(least<std::int64_t>(batches, 64));
    outcome.high_skip_rate = batches >= 20 && outcome.skip_rate >= 0.25;
  }

  [[nodiscard]] std::vector<PastStep> list() const {
    std::vector<PastStep> steps(static_cast<std::size_t>(least<std::int64_t>(count, length)));
    for (std::int64_t at = count - std::ssize(steps); PastStep & step : steps)
      step = ring[at++ % length];
    return steps;
  }
};

/// A policy's scale as the float that the user multiplies by.
KEEL_HD inline float usable_scale(double scale) {
  if (!math::is_finite(scale)) return static_cast<float>(max_scale);
  return static_cast<float>(math::min(math::max(scale, double{min_scale}), double{max_scale}));
}

/// What lasts from step to step, besides per-tensor state.
template <PolicySet P>
struct Progress {
  using DecisionPolicies = typename P::DecisionSet;

  Outcome outcome;  ///< Of the last step. It holds the counters and the next loss scale.
  Fault fault;      ///< The last step's first element at fault.
  std::int32_t peak_tensor;
  ElementSummary summary;  ///< Of the last update, or after a skip, of the look at the weights.
  ProbeFault probe;
  History history;
  typename P::Scale::State scale;
  typename P::Detector::State detector;

  static Progress start(DecisionPolicies const& judges) {
    Progress progress{};
    progress.scale = judges.scale.start();
    progress.detector = judges.detector.start();
    progress.outcome.loss_scale = progress.follow_scale(judges);
    return progress;
  }

  [[nodiscard]] KEEL_HD bool halted() const { return outcome.fatal || summary.rejected > 0; }

  /// Steps that are over: a batch that is to be retried does not count yet.
  [[nodiscard]] KEEL_HD std::int64_t finished() const {
    return outcome.attempts - (outcome.action == Action::retry ? 1 : 0);
  }

  /// What non-finite elements in the last summary mean.
  [[nodiscard]] KEEL_HD Cause rejection_cause() const {
    return outcome.updated ? Cause::non_finite_update : Cause::corrupt_weights;
  }

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD float follow_scale(DecisionPolicies const& judges) {
    return outcome.next_loss_scale = usable_scale(judges.scale.scale(scale));
  }

  /// For a step with no peers to tell, makes what its summary found the verdict.
  void settle() {
    if (summary.rejected == 0) return;
    outcome.cause = rejection_cause();
    outcome.fatal = true;
    outcome.non_finite = static_cast<std::int64_t>(summary.rejected);
    fault = summary.first_rejected;
  }

  [[nodiscard]] Counters save(DecisionPolicies const& judges) const {
    Progress kept = *this;
    kept.outcome.attempts = finished();
    if (halted()) kept.outcome.skips_in_a_row = 0;
    Counters counters{{"scale.kind", kind_name(judges.scale)},
                      {"detector.kind", kind_name(judges.detector)},
                      {"run.diverged_at", concat(outcome.diverged_at > 0 ? outcome.diverged_at
                                                                         : outcome.rising_since)}};
    kept.run_fields(WriteFields{counters, "run."});
    visit_fields(kept.scale, WriteFields{counters, "scale."});
    visit_fields(kept.detector, WriteFields{counters, "detector."});
    return counters;
  }

  /// Adds a note for each policy that starts fresh.
  static Progress load(DecisionPolicies const& judges, Counters const& saved,
                       std::vector<std::string>& notes) {
    Progress progress = start(judges);
    Outcome const& run = progress.outcome;
    progress.run_fields(ReadFields{saved, "run."});
    for (std::int64_t const count :
         {run.attempts, run.updates, run.skips, run.skips_in_a_row, run.retries, run.rollbacks})
      check_counter("a count of steps", count);
    check_setting("the saved cut of the rate", run.rate_cut, run.rate_cut > 0, "above 0");
    auto const take = [&](std::string const& role, std::string const& kind, auto& state) {
      auto const found = saved.find(role + ".kind");
      if (found == saved.end()) return;
      if (found->second == kind) return visit_fields(state, ReadFields{saved, role + '.'});
      notes.push_back(concat("the ", role, " policy was ", found->second, " and is now ", kind,
                             ", so it starts fresh"));
    };
    take("scale", kind_name(judges.scale), progress.scale);
    take("detector", kind_name(judges.detector), progress.detector);
    progress.outcome.loss_scale = progress.follow_scale(judges);
    return progress;
  }

 private:
  void run_fields(FieldVisitor auto&& field) {
    field("attempts", outcome.attempts);
    field("updates", outcome.updates);
    field("skips", outcome.skips);
    field("skips_in_a_row", outcome.skips_in_a_row);
    field("rising_since", outcome.rising_since);
    field("flagged_at", outcome.diverged_at);
    field("retries", outcome.retries);
    field("rollbacks", outcome.rollbacks);
    field("rate_cut", outcome.rate_cut);
  }
};

}  // namespace keel::detail

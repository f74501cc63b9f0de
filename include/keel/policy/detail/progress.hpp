#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <keel/core/detail/step_record.hpp>
#include <keel/core/report.hpp>
#include <keel/policy/clip.hpp>
#include <keel/policy/detector.hpp>
#include <keel/policy/scale.hpp>
#include <keel/policy/schedule.hpp>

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
  return static_cast<float>(least(greatest(scale, double{min_scale}), double{max_scale}));
}

/// What lasts from step to step, whatever the policies, besides per-tensor state.
struct Progress {
  Outcome outcome;  ///< Of the last step. It holds the counters and the next loss scale.
  Fault fault;      ///< The last step's first element at fault.
  std::int32_t peak_tensor;
  std::int32_t cast_scale;  ///< The delayed scale of the tensor at fault, or -1.
  ElementSummary summary;   ///< Of the last update, or after a skip, of the look at the weights.
  ProbeFault probe;
  History history;
  bool decay_asked;  ///< `start_decay` has been called.

  [[nodiscard]] KEEL_HD bool halted() const { return outcome.fatal || summary.rejected > 0; }

  /// Steps that are over: a batch that is to be retried does not count yet.
  [[nodiscard]] KEEL_HD std::int64_t finished() const {
    return outcome.attempts - (outcome.action == Action::retry ? 1 : 0);
  }

  /// How far a schedule that counts `unit` has come, or -1 if that is not known.
  [[nodiscard]] KEEL_HD std::int64_t scheduled(ScheduleUnit unit) const {
    if (unit == ScheduleUnit::samples) return outcome.total_samples;
    if (unit == ScheduleUnit::tokens) return outcome.total_tokens;
    return outcome.updates - outcome.schedule_start;
  }

  /// The host can ask for a decay without waiting, but does not know the count at which it does.
  KEEL_HD void place_decay(ScheduleUnit unit) {
    if (decay_asked && outcome.decay_start < 0) outcome.decay_start = scheduled(unit);
  }

  /// What non-finite elements in the last summary mean.
  [[nodiscard]] KEEL_HD Cause rejection_cause() const {
    return outcome.updated ? Cause::non_finite_update : Cause::corrupt_weights;
  }

  /// For a step with no other rank to tell, makes what its summary found the verdict.
  void settle() {
    if (summary.rejected == 0) return;
    outcome.cause = rejection_cause();
    outcome.fatal = true;
    outcome.non_finite = static_cast<std::int64_t>(summary.rejected);
    fault = summary.first_rejected;
  }
};

/// The policies that `decide` consults for the step as a whole.
template <ScalePolicy S, OverflowDetector D, ClipPolicy C, Schedule L>
struct DecisionPolicies {
  using Scale = S;
  using Detector = D;
  using Clip = C;

  S scale;
  D detector;
  C clip;
  L schedule;
};

template <class D>
concept DecisionSet = requires {
  typename D::Scale;
  typename D::Detector;
  typename D::Clip;
};

/// `Progress` and the states of those policies. Code that knows no policy reads only the former.
template <DecisionSet D>
struct PolicyProgress {
  Progress run;
  typename D::Scale::State scale;
  typename D::Detector::State detector;
  ClipState<typename D::Clip> clip;

  static PolicyProgress start(D const& policies) {
    PolicyProgress progress{};
    progress.scale = policies.scale.start();
    progress.detector = policies.detector.start();
    progress.clip = start_clip(policies.clip);
    progress.run.outcome.loss_scale = progress.follow_scale(policies);
    return progress;
  }

  /// The whole of which `run` is the first member.
  KEEL_HD static PolicyProgress* around(Progress* run) {
    return reinterpret_cast<PolicyProgress*>(run);
  }

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD float follow_scale(D const& policies) {
    return run.outcome.next_loss_scale = usable_scale(policies.scale.scale(scale));
  }
};

}  // namespace keel::detail

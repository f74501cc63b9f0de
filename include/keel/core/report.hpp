#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <keel/core/cause.hpp>
#include <keel/core/meeting.hpp>

namespace keel {

/// Statistics of gradients as they are stored, loss scale included.
struct GradStats {
  double norm = 0;                     ///< The L2 norm; not finite if any element is not.
  double max_abs = 0;                  ///< The largest finite magnitude.
  std::int64_t non_finite = 0;         ///< How many elements are infinite or NaN.
  std::int64_t first_non_finite = -1;  ///< The index of the first of them, or -1.
};

/// Statistics of several tensors. Indices in `total` run through the tensors in order.
struct ListStats {
  GradStats total;                 ///< Of all tensors together.
  std::vector<GradStats> tensors;  ///< Of each, in the order given.
};

/// What a `RecoveryPolicy` did about a step.
enum class Action : std::uint8_t {
  none,
  retry,          ///< The same batch is to be run again, at a lower scale.
  roll_back,      ///< The state is a snapshot's again, and the rate is lower.
  out_of_budget,  ///< It would have acted, but its budget is spent.
};

/// The enumerator's name.
constexpr char const* name_of(Action action) {
  if (action == Action::retry) return "retry";
  if (action == Action::roll_back) return "roll_back";
  return action == Action::out_of_budget ? "out_of_budget" : "none";
}

/// One of the steps that led up to a report.
struct PastStep {
  std::int64_t step;  ///< As `StepReport::attempts` counts.
  float loss;         ///< 0 if the step was given none.
  float grad_norm;
  float loss_scale;
  Cause cause;
};

namespace detail {

/// The part of a report that `decide` writes.
struct Outcome {
  Cause cause = Cause::none;
  Action action = Action::none;
  bool updated = false;         ///< See `StepReport::applied`.
  bool stop = false;            ///< Some rank has asked for the run to stop.
  bool fatal = false;           ///< The run cannot go on: this report travels in a `TrainingError`.
  bool has_loss = false;        ///< Whether the step was given a loss.
  bool zero_gradients = false;  ///< Every gradient was zero.
  bool underflow = false;       ///< Even the largest gradient of one format was subnormal.
  bool adopted = false;         ///< A detector has taken this step's level as the usual one.
  bool high_skip_rate = false;  ///< `skip_rate` is a quarter or more, over 20 steps at least.
  std::int64_t attempts = 0;    ///< Steps so far, this one included. A retry keeps its number.
  std::int64_t updates = 0;     ///< Steps applied so far.
  std::int64_t skips = 0;       ///< Steps skipped so far.
  std::int64_t skips_in_a_row = 0;
  double skip_rate = 0;  ///< Over the last 64 steps.

  std::int64_t samples = 0;       ///< In an engine's step, over all ranks; or `set_batch`'s.
  std::int64_t tokens = 0;        ///< The valid tokens in those samples, with fractions rounded up.
  std::int64_t position = 0;      ///< Of the first of those samples.
  std::int64_t micro_batch = -1;  ///< The one at fault, where the cause tells; otherwise -1.
  std::int32_t rank = -1;         ///< The same for the rank.

  std::int64_t non_finite = 0;  ///< Non-finite gradient elements, weights, or results.
  std::int64_t saturated = 0;   ///< This rank's weights that were held at their largest value.
  std::int64_t rejected = 0;    ///< This rank's weights or results that were not finite.
  double loss = 0;              ///< Unscaled. Meaningful if `has_loss`.
  double grad_norm = 0;         ///< Unscaled, before clipping.
  double max_grad = 0;          ///< The largest finite magnitude, unscaled, before clipping.
  double clip_factor = 1;       ///< What clipping multiplied the gradients by.
  double lr = 0;              ///< The rate of tensors in no group, schedule and rollbacks included.
  float loss_scale = 1;       ///< The one that this step's gradients carried.
  float next_loss_scale = 1;  ///< The one for the next backward pass.
  float first_loss_scale = 1;  ///< Of the first try since the last applied step.

  double usual = 0;               ///< The loss or norm that a spike or a divergence departs from.
  std::int64_t rising_since = 0;  ///< The step since which the loss has been above its best, or 0.
  std::int64_t diverged_at = 0;   ///< The step at which the last flagged divergence began, or 0.

  std::int64_t tries = 0;                ///< Of this batch, this one included.
  std::int64_t retries = 0;              ///< In the run so far.
  std::int64_t rollbacks = 0;            ///< In the run so far.
  std::int64_t restored_step = 0;        ///< After a rollback, the step whose state is back.
  double rate_cut = 1;                   ///< What rollbacks have multiplied the rate by.
  Action dropped_action = Action::none;  ///< One that was asked for, but could not be taken.

  bool zero_rate = false;           ///< `lr` is 0 and was before, past any start of a warm-up.
  std::int64_t schedule_start = 0;  ///< The count of updates at which the schedule last began.
  double weight = 0;  ///< In an engine's step, the sum of what `begin` was given, with fractions.
  std::int64_t missing_samples = 0;  ///< Of that step's batch, those that no pass ran.
  double fp8_share = 0;  ///< Of `tensor`, what fp8 saturated or flushed, if that was too much.

  /// In the steps applied since the schedule began; -1 if some were not counted, as an optimizer's
  /// are not without `set_batch`.
  std::int64_t total_samples = 0;
  std::int64_t total_tokens = 0;  ///< Likewise.
  std::int64_t decay_start = -1;  ///< The schedule's count when `start_decay` took effect, or -1.
};

}  // namespace detail

/// What one step saw and did.
struct StepReport : detail::Outcome {
  std::string tensor = {};        ///< The tensor at fault, if the cause has one.
  std::int64_t index = -1;        ///< Its first element at fault, or -1.
  std::string probe = {};         ///< The first probe, in program order, that was not finite.
  std::int64_t probe_index = -1;  ///< That probe's first element at fault, or -1.
  /// The data set's indices of the samples of `micro_batch`.
  std::vector<std::int64_t> suspect_samples = {};
  /// If the step has a cause: up to 16 tries, oldest first, that end with this one.
  std::vector<PastStep> history = {};
  /// Under `LocalSteps`, the meeting that followed this step, if one did. All else is then of one
  /// rank's own step.
  std::optional<Meeting> meeting = {};

  /// Whether the weights were updated. False before the first step.
  [[nodiscard]] bool applied() const { return updated; }

  /// Whether the same batch is to be run again.
  [[nodiscard]] bool retry() const { return action == Action::retry; }
};

}  // namespace keel

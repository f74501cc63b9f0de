#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <keel/comm/detail/process_group.hpp>
#include <keel/train/detail/recovery/snapshot.hpp>
#include <keel/train/detail/step/step.hpp>

namespace keel::detail {

template <class F>
concept StateSource = std::same_as<std::invoke_result_t<F>, std::unique_ptr<RunState>>;

/// Carries out a recovery policy's answers. All that it does follows from the report, so ranks act
/// alike.
template <Backend B, DecisionSet D, RecoveryPolicy Policy>
class RecoveryRunner {
 public:
  RecoveryRunner(Device<B> const& device, Step& step, D const& decisions, std::int64_t skip_budget,
                 Policy policy, std::size_t bytes_each)
      : step_(step),
        decisions_(decisions),
        skip_budget_(skip_budget),
        policy_(std::move(policy)),
        plan_(snapshot_plan(policy_)),
        bytes_each_(bytes_each),
        memory_(device, static_cast<std::size_t>(plan_.keep) * bytes_each, Lifetime::pinned) {}

  [[nodiscard]] bool enabled() const { return is_enabled(policy_); }
  [[nodiscard]] std::string describe() const { return detail::describe(policy_); }

  /// Collective. For ranks that may set their weights alone: if one has, all drop their snapshots.
  void agree_on_loads(ProcessGroup<B>& comm) const {
    if (plan_.keep == 0) return;
    if ((std::ranges::max)(comm.host_all_gather(step_.loads() - loads_)) > 0) step_.note_load();
  }

  /// Snapshots from before the user last set the state would undo that, so they are dropped.
  void before_step(StateSource auto state) {
    if (plan_.keep == 0 || (loads_ == step_.loads() && !taken_.empty())) return;
    loads_ = step_.loads();
    taken_.clear();
    take(*state(), fetch(step_.memory(), stored()));
  }

  /// `settled` is the progress of the step that `report` describes, and is amended.
  void after_step(Progress& settled, StepReport report, StateSource auto state) {
    bool const snapshot_due =
        report.applied() && !report.fatal && !taken_.empty() &&
        report.updates - taken_.back().progress.run.outcome.updates >= plan_.every;
    if (report.cause == Cause::none && !snapshot_due) return;
    PolicyProgress<D> now = fetch(step_.memory(), stored());
    now.run = settled;
    Outcome& outcome = now.run.outcome;

    if (report.tries == 1) unretried_ = now.scale;
    // A batch that overflows to its last try must cost the run no more scale than one skip does.
    bool const unmended = report.tries > 1 && overflowed(report.cause) && unretried_.has_value();
    if (unmended && report.fatal)
      outcome.fatal = report.fatal = report.skips_in_a_row >= skip_budget_;

    Action const asked = report.cause != Cause::none ? policy_.respond(report) : Action::none;
    Action action = asked;
    if (action == Action::retry && (report.applied() || report.fatal || !lower_scale(now, report)))
      action = Action::none;
    if (action == Action::roll_back && !has_way_back(report)) action = Action::none;

    if (action == Action::retry) {
      outcome.retries += 1;
      outcome.skips -= 1;
      outcome.skips_in_a_row -= 1;
    } else if (action == Action::roll_back) {
      roll_back(*state(), now);
      loads_ = step_.loads();
    } else if (unmended) {
      now.scale = *unretried_;
      now.follow_scale(decisions_);
    } else if (snapshot_due) {
      take(*state(), now);
    }
    if (asked == Action::none && !unmended) return;
    if (action != asked) outcome.dropped_action = asked;
    outcome.action = action;
    settled = now.run;
    step_.memory().upload(stored(), &now, sizeof now);
  }

 private:
  struct Snapshot {
    std::byte* arrays;
    std::vector<std::int64_t> steps;
    PolicyProgress<D> progress;
    Counters scale_histories;
  };

  [[nodiscard]] PolicyProgress<D>* stored() const {
    return PolicyProgress<D>::around(step_.layout().progress);
  }

  /// The batch would overflow again at the same scale, so a policy with hysteresis is told so
  /// without the passes being run.
  bool lower_scale(PolicyProgress<D>& now, StepReport const& report) const {
    if (!overflowed(report.cause)) return true;
    StepFacts const facts{report.loss,     report.has_loss,   report.grad_norm,
                          report.max_grad, report.non_finite, report.loss_scale,
                          report.updates,  report.attempts,   report.max_grad * report.loss_scale};
    PolicyProgress<D> tried = now;
    for (int repeats = 0; tried.follow_scale(decisions_) >= report.loss_scale; ++repeats) {
      if (repeats == 64) return false;
      decisions_.scale.observe(tried.scale, facts, report.cause);
    }
    now = tried;
    return true;
  }

  /// Weights that are written in every step leave only a snapshot of the divergence itself.
  [[nodiscard]] bool has_way_back(StepReport const& report) const {
    if (taken_.empty()) return false;
    return report.cause != Cause::divergence ||
           taken_.front().progress.run.finished() + 1 < report.attempts;
  }

  /// The newest snapshot from before a step, or else the oldest.
  [[nodiscard]] std::size_t before(std::int64_t step) const {
    std::size_t index = taken_.size() - 1;
    while (index > 0 && taken_[index].progress.run.finished() >= step) --index;
    return index;
  }

  void take(RunState& state, PolicyProgress<D> const& now) {
    if (std::ssize(taken_) == plan_.keep) {
      // A slow climb must not push out the last snapshot from before it.
      bool const needed =
          now.run.outcome.rising_since > 0 && before(now.run.outcome.rising_since) == 0;
      taken_.erase(taken_.begin() + (needed ? 1 : 0));
    }
    auto* arrays = static_cast<std::byte*>(memory_.data());
    while (bytes_each_ > 0 && std::ranges::find(taken_, arrays, &Snapshot::arrays) != taken_.end())
      arrays += bytes_each_;
    move_snapshot(state, arrays, false);
    taken_.push_back({arrays, state.steps(), now, state.scale_histories()});
  }

  void roll_back(RunState& state, PolicyProgress<D>& now) {
    Outcome& outcome = now.run.outcome;
    // The last update before a run of skips may be what did the damage.
    std::int64_t began = outcome.attempts - outcome.skips_in_a_row;
    bool const after_climb = outcome.cause == Cause::divergence ||
                             outcome.cause == Cause::non_finite_loss || overflowed(outcome.cause);
    if (after_climb && outcome.rising_since > 0) began = least(began, outcome.rising_since);
    taken_.resize(before(began) + 1);
    Snapshot const& snapshot = taken_.back();
    move_snapshot(state, snapshot.arrays, true);
    state.replicate_owned(state.trained_slices(), [](TensorSlice const&) { return true; });
    state.set_steps(snapshot.steps);
    state.finish_load(false);
    state.set_scale_histories(snapshot.scale_histories);

    Outcome const& then = snapshot.progress.run.outcome;
    now.scale = snapshot.progress.scale;
    now.detector = snapshot.progress.detector;
    now.clip = snapshot.progress.clip;
    now.run.summary = {};
    outcome.updated = outcome.fatal = false;
    outcome.updates = then.updates;
    outcome.total_samples = then.total_samples;
    outcome.total_tokens = then.total_tokens;
    outcome.skips_in_a_row = 0;
    outcome.next_loss_scale = then.next_loss_scale;
    outcome.rising_since = then.rising_since;
    outcome.restored_step = snapshot.progress.run.finished();
    outcome.rollbacks += 1;
    outcome.rate_cut *= plan_.lr_factor;
  }

  Step& step_;
  D decisions_;
  std::int64_t skip_budget_;
  Policy policy_;
  SnapshotPlan plan_;
  std::size_t bytes_each_;
  Buffer<B> memory_;
  std::vector<Snapshot> taken_;  ///< Oldest first.
  std::int64_t loads_ = 0;
  std::optional<typename D::Scale::State> unretried_;  ///< As this batch's first try left it.
};

}  // namespace keel::detail

#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <keel/train/detail/state/step_state.hpp>

namespace keel::detail {

/// The host bytes of one snapshot of a step's segments. With `everywhere`, all ranks have them.
template <Element T, PolicySet P>
std::size_t snapshot_bytes(std::span<Segment const> segments, TensorList const& tensors,
                           GroupTable<typename P::Rule> const& groups, bool everywhere, int rank,
                           int world) {
  std::vector<TensorSlice> held(segments.size());
  for (std::size_t i = 0; i < held.size(); ++i) {
    held[i].tensor = static_cast<std::size_t>(segments[i].tensor);
    held[i].count = segments[i].count;
    held[i].everywhere = everywhere;
  }
  std::int64_t bytes = 0;
  for (TensorSlice const& slice : owned_slices(held, rank, world)) {
    DType const type = tensors.all()[slice.tensor].weight_type;
    bytes +=
        slice.count * (size_of(type) + StepLayout<T, P>::master_bytes(type) +
                       groups.slots_of(slice.tensor) * size_of(dtype_of<typename P::State::Slot>));
  }
  return static_cast<std::size_t>(bytes);
}

/// Copies this rank's part of the arrays to `bytes`, or back from there.
inline void move_snapshot(RunState& state, std::byte* bytes, bool restore) {
  for (TensorSlice slice : owned_slices(state.trained_slices(), state.rank(), state.world())) {
    slice.for_each_array([&](TypedArray array) {
      auto const size = static_cast<std::size_t>(slice.count * size_of(array.type));
      restore ? state.upload(slice, array.data, bytes, size)
              : state.download(slice, bytes, array.data, size);
      bytes += size;
    });
  }
}

template <class F>
concept StateSource = std::same_as<std::invoke_result_t<F>, std::unique_ptr<RunState>>;

/// Carries out a recovery policy's answers. All that it does follows from the report, so ranks act
/// alike.
template <Backend B, PolicySet P, RecoveryPolicy Policy>
class RecoveryRunner {
 public:
  RecoveryRunner(Device<B> const& device, Policy policy, std::size_t bytes_each)
      : policy_(std::move(policy)),
        plan_(snapshot_plan(policy_)),
        bytes_each_(bytes_each),
        memory_(device, static_cast<std::size_t>(plan_.keep) * bytes_each, Lifetime::pinned) {}

  [[nodiscard]] bool enabled() const {
    if constexpr (requires { policy_.enabled(); }) {
      return policy_.enabled();
    } else {
      return true;
    }
  }

  /// Collective. For ranks that may set their weights alone: if one has, all drop their snapshots.
  template <Element T>
  void agree_on_loads(Step<B, T, P>& step, ProcessGroup<B>& comm) const {
    if (plan_.keep == 0) return;
    if (std::ranges::max(comm.host_all_gather(step.loads() - loads_)) > 0) step.note_load();
  }

  /// Snapshots from before the user last set the state would undo that, so they are dropped.
  template <Backend Holder, Element T>
  void before_step(Step<Holder, T, P>& step, StateSource auto state) {
    if (plan_.keep == 0 || (loads_ == step.loads() && !taken_.empty())) return;
    loads_ = step.loads();
    taken_.clear();
    take(*state(), step.progress());
  }

  /// `now` is the settled progress of the step that `report` describes, and is amended.
  template <Backend Holder, Element T>
  void after_step(Step<Holder, T, P>& step, Progress<P>& now, StepReport report,
                  StateSource auto state) {
    if (report.tries == 1) unretried_ = now.scale;
    // A batch that overflows to its last try must cost the run no more scale than one skip does.
    bool const unmended = report.tries > 1 && overflowed(report.cause) && unretried_.has_value();
    if (unmended && report.fatal)
      now.outcome.fatal = report.fatal =
          report.skips_in_a_row >= step.policies().options.skip_budget;

    Action action = report.cause != Cause::none ? policy_.respond(report) : Action::none;
    if (action == Action::retry &&
        (report.applied() || report.fatal || !lower_scale(step.judges(), now, report)))
      action = Action::none;
    if (action == Action::roll_back && taken_.empty()) action = Action::none;

    if (action == Action::retry) {
      now.outcome.retries += 1;
      now.outcome.skips -= 1;
      now.outcome.skips_in_a_row -= 1;
    } else if (action == Action::roll_back) {
      roll_back(*state(), now);
      loads_ = step.loads();
    } else if (unmended) {
      now.scale = *unretried_;
      now.follow_scale(step.judges());
    } else if (report.applied() && !report.fatal && !taken_.empty() &&
               report.updates - taken_.back().progress.outcome.updates >= plan_.every) {
      take(*state(), now);
    }
    if (action == Action::none && !unmended) return;
    now.outcome.action = action;
    step.set_progress(now);
  }

 private:
  struct Snapshot {
    std::byte* arrays;
    std::vector<std::int64_t> steps;
    Progress<P> progress;
  };

  /// The batch would overflow again at the same scale, so a policy with hysteresis is told so
  /// without the passes being run.
  static bool lower_scale(typename P::DecisionSet const& judges, Progress<P>& now,
                          StepReport const& report) {
    if (!overflowed(report.cause)) return true;
    StepFacts const facts{report.loss,     report.has_loss,   report.grad_norm,
                          report.max_grad, report.non_finite, report.loss_scale,
                          report.updates,  report.attempts,   report.max_grad * report.loss_scale};
    Progress<P> tried = now;
    for (int repeats = 0; tried.follow_scale(judges) >= report.loss_scale; ++repeats) {
      if (repeats == 64) return false;
      judges.scale.observe(tried.scale, facts, report.cause);
    }
    now = tried;
    return true;
  }

  /// The newest snapshot from before a step, or else the oldest.
  [[nodiscard]] std::size_t before(std::int64_t step) const {
    std::size_t index = taken_.size() - 1;
    while (index > 0 && taken_[index].progress.finished() >= step) --index;
    return index;
  }

  void take(RunState& state, Progress<P> const& now) {
    if (std::ssize(taken_) == plan_.keep) {
      // A slow climb must not push out the last snapshot from before it.
      bool const needed = now.outcome.rising_since > 0 && before(now.outcome.rising_since) == 0;
      taken_.erase(taken_.begin() + (needed ? 1 : 0));
    }
    auto* arrays = static_cast<std::byte*>(memory_.data());
    while (bytes_each_ > 0 && std::ranges::find(taken_, arrays, &Snapshot::arrays) != taken_.end())
      arrays += bytes_each_;
    move_snapshot(state, arrays, false);
    taken_.push_back({arrays, state.steps(), now});
  }

  void roll_back(RunState& state, Progress<P>& now) {
    Outcome& outcome = now.outcome;
    // The last update before a run of skips may be what did the damage.
    std::int64_t began = outcome.attempts - outcome.skips_in_a_row;
    bool const after_climb = outcome.cause == Cause::divergence ||
                             outcome.cause == Cause::non_finite_loss || overflowed(outcome.cause);
    if (after_climb && outcome.rising_since > 0) began = least(began, outcome.rising_since);
    taken_.resize(before(began) + 1);
    Snapshot const& snapshot = taken_.back();
    move_snapshot(state, snapshot.arrays, true);
    state.spread(state.trained_slices(), [](TensorSlice const&) { return true; });
    state.set_steps(snapshot.steps);
    state.finish_load(false);

    Outcome const& then = snapshot.progress.outcome;
    now.scale = snapshot.progress.scale;
    now.detector = snapshot.progress.detector;
    now.summary = {};
    outcome.updated = outcome.fatal = false;
    outcome.updates = then.updates;
    outcome.skips_in_a_row = 0;
    outcome.next_loss_scale = then.next_loss_scale;
    outcome.rising_since = then.rising_since;
    outcome.restored_step = snapshot.progress.finished();
    outcome.rollbacks += 1;
    outcome.rate_cut *= plan_.lr_factor;
  }

  Policy policy_;
  SnapshotPlan plan_;
  std::size_t bytes_each_;
  Buffer<B> memory_;
  std::vector<Snapshot> taken_;  ///< Oldest first.
  std::int64_t loads_ = 0;
  std::optional<typename P::Scale::State> unretried_;  ///< As this batch's first try left it.
};

}  // namespace keel::detail

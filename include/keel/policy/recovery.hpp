#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include <keel/core/report.hpp>
#include <keel/policy/detail/describe.hpp>

namespace keel {

/// The snapshots that a policy which rolls back asks for, in its `snapshots()`.
struct SnapshotPlan {
  std::int64_t every = 50;  ///< Updates between them.
  std::int64_t keep = 0;    ///< 0 for none, or else at least 2.
  double lr_factor = 1;     ///< What each rollback multiplies the rate by.
};

/// Says what follows a step that has a cause. It runs on the host, which therefore waits for every
/// step, and it must answer alike on all ranks. An action that cannot be taken is reported as
/// `dropped_action`: a retry when the scale cannot fall, or a rollback with no snapshots. If an
/// optional `enabled()` is false, it is not asked and nothing waits.
template <class P>
concept RecoveryPolicy = std::copyable<P> && requires(P const policy, StepReport const report) {
  { policy.respond(report) } -> std::same_as<Action>;
};

/// Has a batch that overflowed run again at a lower scale, so that no data is lost.
struct Retry {
  std::int64_t tries = 20;     ///< The most for one batch, the first included.
  std::int64_t budget = 1000;  ///< The most retries in the run; 0 turns them off.

  [[nodiscard]] std::string describe() const {
    return describe_settings("Retry", {{"tries", tries}, {"budget", budget}});
  }
  void validate() const {
    detail::check_at_least("Retry.tries", tries, 2);
    detail::check_at_least("Retry.budget", budget, 0);
  }
  [[nodiscard]] bool enabled() const { return budget > 0; }

  [[nodiscard]] Action respond(StepReport const& report) const {
    // Gradients that are merely large overflow at a scale of 1 too.
    bool const may_help = report.cause == Cause::scale_too_high ||
                          detail::was_misscaled(report.cause) ||
                          (overflowed(report.cause) && report.next_loss_scale < report.loss_scale);
    if (budget == 0 || !may_help || report.fatal) return Action::none;
    return report.tries < tries && report.retries < budget ? Action::retry : Action::out_of_budget;
  }
};

/// Goes back to a snapshot from before a divergence or a dead end began, leaves out the samples
/// since, and lowers the rate.
struct Rollback {
  std::int64_t every = 50;  ///< Updates between snapshots.
  std::int64_t keep = 2;    ///< Snapshots held at a time, from 2 to 64.
  std::int64_t budget = 3;  ///< The most rollbacks in the run; 0 turns them off.
  double lr_factor = 0.5;   ///< What each rollback multiplies the rate by.
  std::int64_t skips = 20;  ///< So many in a row are a dead end, unless the scale is to blame.

  [[nodiscard]] std::string describe() const {
    return describe_settings("Rollback", {{"every", every},
                                          {"keep", keep},
                                          {"budget", budget},
                                          {"lr_factor", lr_factor},
                                          {"skips", skips}});
  }
  void validate() const {
    detail::check_at_least("Rollback.every", every, 1);
    detail::check_at_least("Rollback.keep", keep, 2);
    detail::check_at_least("Rollback.budget", budget, 0);
    detail::check_setting("Rollback.lr_factor", lr_factor, lr_factor > 0 && lr_factor <= 1,
                          "above 0 and at most 1");
    detail::check_at_least("Rollback.skips", skips, 1);
  }

  [[nodiscard]] bool enabled() const { return budget > 0; }
  [[nodiscard]] SnapshotPlan snapshots() const { return {every, budget > 0 ? keep : 0, lr_factor}; }

  [[nodiscard]] Action respond(StepReport const& report) const {
    Cause const cause = report.cause;
    // Older weights mend none of these.
    if (budget == 0 || cause == Cause::invalid_rate || cause == Cause::empty_batch ||
        cause == Cause::abandoned)
      return Action::none;
    bool const stuck = report.skips_in_a_row >= skips && cause != Cause::scale_too_high;
    if (cause != Cause::divergence && !report.fatal && !stuck) return Action::none;
    return report.rollbacks < budget ? Action::roll_back : Action::out_of_budget;
  }
};

/// A `Retry` and a `Rollback` as one policy. The rollback is asked first.
struct Recovery {
  Retry retry = {};
  Rollback rollback = {};

  [[nodiscard]] std::string describe() const { return retry.describe() + rollback.describe(); }
  void validate() const {
    retry.validate();
    rollback.validate();
  }
  [[nodiscard]] bool enabled() const { return retry.enabled() || rollback.enabled(); }
  [[nodiscard]] SnapshotPlan snapshots() const { return rollback.snapshots(); }

  [[nodiscard]] Action respond(StepReport const& report) const {
    Action const action = rollback.respond(report);
    return action != Action::none ? action : retry.respond(report);
  }
};

namespace detail {

/// Stands for the lack of a policy.
struct NoRecovery {
  [[nodiscard]] static Action respond(StepReport const& /*report*/) { return Action::none; }
  [[nodiscard]] static std::string describe() { return "no recovery policy"; }
};

template <RecoveryPolicy P>
bool is_enabled(P const& policy) {
  if constexpr (requires { policy.enabled(); }) {
    return policy.enabled();
  } else if constexpr (requires(P copy) { copy.enabled(); }) {
    P copy = policy;
    return copy.enabled();
  } else if constexpr (requires {
                         { policy.enabled } -> std::convertible_to<bool>;
                       }) {
    return policy.enabled;
  } else {
    static_assert(
        !requires { &P::enabled; }, "keel: a recovery policy's `enabled` must take no argument.");
    return true;
  }
}

template <RecoveryPolicy P>
SnapshotPlan snapshot_plan([[maybe_unused]] P policy) {
  SnapshotPlan plan;
  if constexpr (requires { policy.snapshots(); }) {
    plan = policy.snapshots();
  } else if constexpr (requires { plan = policy.snapshots; }) {
    plan = policy.snapshots;
  } else {
    static_assert(
        !requires {
          { &P::snapshots } -> NamesFunction;
        }, "keel: a recovery policy's `snapshots` must take no argument.");
  }
  check_at_least("SnapshotPlan.every", plan.every, 1);
  check_setting("SnapshotPlan.lr_factor", plan.lr_factor, plan.lr_factor > 0, "above 0");
  if (plan.keep != 0 && (plan.keep < 2 || plan.keep > 64))
    refuse("the snapshots to keep must be between 2 and 64, but are ", plan.keep);
  return plan;
}

}  // namespace detail

static_assert(RecoveryPolicy<Retry> && RecoveryPolicy<Rollback> && RecoveryPolicy<Recovery>);

}  // namespace keel

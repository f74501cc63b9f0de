#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <keel/comm/detail/agreement.hpp>
#include <keel/ops/probes.hpp>
#include <keel/policy/detail/saved_progress.hpp>
#include <keel/train/detail/recovery/recovery_runner.hpp>
#include <keel/train/detail/step/cross_check.hpp>
#include <keel/train/detail/step/norms.hpp>
#include <keel/train/detail/step/tensor_parts.hpp>

// NOLINTBEGIN(bugprone-unchecked-optional-access): members are set once, during construction.
namespace keel::detail {

/// Owns a `Step` and brings it its gradients. It knows no policy.
template <class C>
concept StepOwner = Backend<typename C::backend_type> && requires {
  { C::kind } -> std::convertible_to<StepKind>;
};

/// What `Optimizer` and `Engine` share, and all of them that knows their policies: building,
/// probes, recovery, the cross-check and norms.
template <StepOwner Core, Element T, class... Policies>
class FrontEnd {
  using B = typename Core::backend_type;
  using Resolution = Resolve<T, Policies...>;
  using Recovery = typename Resolution::Recovery;
  static constexpr bool probing = Resolution::probing;
  static constexpr bool recovers = !std::same_as<Recovery, NoRecovery>;

 public:
  using Resolved = typename Resolution::type;

  /// With other ranks, a fault on any, from a bad setting to a lack of memory, is raised on all,
  /// and so is a difference between their settings.
  template <class... Settings>
  FrontEnd(B backend, TensorList const& tensors, Settings const&... settings)
      : core_(backend, settings...) {
    if constexpr (Core::kind == StepKind::local) {
      build(tensors, settings...);
    } else {
      std::string lines;
      succeed_together(core_.comm(), [&] {
        Recovery const recovery = build(tensors, settings...);
        lines =
            core_.step().describe_policies() + core_.describe() + describe(recovery) +
            describe_settings("UpdateRule", {{"max_gradient", Resolved::Rules::gradient_limit()}});
      });
      require_agreement(core_.comm(), without_digests(lines));
    }
    core_.refresh_masters();
    core_.step().note_masters_set();
  }

  [[nodiscard]] Core& core() { return core_; }
  [[nodiscard]] Resolved const& policies() const { return *policies_; }
  [[nodiscard]] bool tracks_norms() const { return norms_ != nullptr; }

  [[nodiscard]] bool is_recovering() const {
    if constexpr (recovers) return recovery_->enabled();
    return false;
  }

  [[nodiscard]] auto& probes() {
    if constexpr (probing) {
      return *probes_;
    } else {
      return probes_;
    }
  }

  void set_micro_batch([[maybe_unused]] std::int64_t batch) {
    if constexpr (probing) ProbeAccess<B>::set_micro_batch(*probes_, batch);
  }

  /// Calls `take(wait)`, which starts a step and, if it is to wait, returns that step's progress.
  /// Returns the same, with any recovery carried out and noted.
  template <std::invocable<bool> Take>
  std::optional<Progress> step(Take take) {
    core_.step().require_own_weights("step");
    if constexpr (recovers) {
      if (recovery_->enabled() && core_.will_step()) {
        auto const source = [&] { return state(); };
        if constexpr (Core::kind == StepKind::shared) recovery_->agree_on_loads(core_.comm());
        recovery_->before_step(source);
        std::optional<Progress> now = take(true);
        if (now) recovery_->after_step(*now, core_.report_of(*now), source);
        return now;
      }
    }
    return take(false);
  }

  template <std::invocable TakeStep>
  [[nodiscard]] std::vector<Difference> cross_check(TakeStep take_step) {
    CrossCheck<Core::kind> check(core_.step(), *policies_);
    take_step();
    return std::move(check.found);
  }

  void track_norms(bool on) {
    if (!on) norms_.reset();
    if (!on || norms_) return;
    core_.on_state_device([&]<Backend Holder>(Device<Holder> const& device) {
      norms_ = std::make_unique<NormTrackerOn<Holder, typename Resolved::State, Native<T>>>(
          device, core_.step());
    });
  }

  [[nodiscard]] std::vector<TensorNorms> norms() {
    if (!norms_) refuse("norms needs track_norms(true) before the step");
    std::vector<GradRecord> records = static_cast<NormTracker&>(*norms_).records();
    core_.merge_shards(records);
    std::vector<TensorNorms> list;
    for (std::size_t i = 0; Tensor const& tensor : core_.step().tensors().all()) {
      if (!tensor.options.frozen)
        list.push_back({tensor.name, norm_of(records[i]), norm_of(records[i + 1])});
      i += 2;
    }
    return list;
  }

  [[nodiscard]] std::unique_ptr<RunState> state() {
    core_.step().require_own_weights("saving, loading, exporting or with_average");
    std::unique_ptr<RunState> made = core_.state(ProgressCodec(policies_->decisions));
    if constexpr (recovers) made->owner_settings = with_prefix("recovery: ", recovery_->describe());
    if constexpr (probing)
      made->owner_settings += describe_settings("Probing", {{"active", probes_->active()}});
    return made;
  }

 private:
  template <class... Settings>
  [[gnu::cold]] Recovery build(TensorList const& tensors, Settings const&... settings) {
    Resolved const& policies = policies_.emplace(settings...);
    auto const recovery = pick<Kind::recovery>(settings..., Recovery{});
    static_assert(std::same_as<decltype(recovery), Recovery const> &&
                      (probing || count_kind<Kind::probing, Settings...> == 0),
                  "keel: a recovery policy or keel::Probing is not one that the type names. Add it "
                  "to the template arguments, or let them be deduced.");
    validate(recovery);

    core_.prepare(settings...);
    core_.on_state_device([&]<Backend Holder>(Device<Holder> const& device) {
      StepParts parts = make_parts<Core::kind>(device, policies);
      add_tensor_parts<Core::kind, !std::same_as<Holder, B>>(parts, device, policies);
      core_.start(std::move(parts), policies.settings, tensors);
    });
    if constexpr (probing) {
      probes_.emplace(ProbeAccess<B>::make(core_.device(),
                                           pick<Kind::probing>(settings..., Probing{}).capacity,
                                           core_.probe_fault(), core_.loss_scale_ptr()));
    }
    if constexpr (recovers) {
      recovery_.emplace(core_.device(), core_.step(), policies.decisions,
                        policies.settings.options.skip_budget, recovery, core_.snapshot_bytes());
    }
    return recovery;
  }

  using Runner = RecoveryRunner<B, typename Resolved::Decisions, Recovery>;

  std::optional<Resolved> policies_;
  std::conditional_t<probing, std::optional<Probes<B>>, NoProbes> probes_;
  std::conditional_t<recovers, std::optional<Runner>, NoState> recovery_;
  Core core_;  // After those, so that it has stopped its queues before their memory goes.
  std::unique_ptr<StepPart> norms_;  ///< A `NormTracker`, if any.
};

}  // namespace keel::detail
// NOLINTEND(bugprone-unchecked-optional-access)

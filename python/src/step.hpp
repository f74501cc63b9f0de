#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <keel/train/detail/recovery/recovery_runner.hpp>
#include <keel/train/detail/state/step_state.hpp>
#include <keel/train/detail/step/make_parts.hpp>

#include "model.hpp"

namespace keel::python {

using Addresses = std::vector<std::optional<std::uintptr_t>>;

/// A report, and the place that `watch` gave for it, or -1.
using Result = std::pair<StepReport, std::int64_t>;

/// A `detail::Step` over arrays that PyTorch owns. It has two halves, between which ranks exchange
/// their records through PyTorch.
class Step {
 public:
  /// Every group but the first must have a tensor. `kernels` must outlive the step.
  Step(Kernels& kernels, Allocator const& allocate, Settings const& settings,
       std::vector<AnyRule> rules, std::vector<Tensor> const& tensors,
       std::vector<Shard> const& shards, int rank, int world)
      : kernels_(kernels),
        device_({&kernels, &allocate}),
        settings_(settings),
        policies_(settings.policies()),
        rules_(std::move(rules)),
        rank_(rank),
        world_(world),
        records_(device_, world > 1 ? records_bytes() : 0, detail::Lifetime::state),
        step_(make_step(tensors, shards)),
        recovery_(device_, *step_, policies_, settings.skip_budget,
                  settings.rollback.value_or(Rollback{.budget = 0}),
                  detail::bytes_of_snapshot(step_->segments(), step_->groups(), step_->format(),
                                            false, 0, 1)) {
    device_.zero(records_.data(), records_.bytes());
  }
  Step(Step const&) = delete;
  Step& operator=(Step const&) = delete;
  ~Step() = default;

  void set_rule(std::size_t group, AnyRule const& rule) {
    step_->set_group(detail::GroupSettings::of(group_name(group), 0, rule));
    rules_.at(group) = rule;
  }

  /// Takes an address for each shard, and gives the back end those that have changed.
  void move_weights(Addresses const& addresses) { move(&detail::Segment::weights, addresses); }

  /// The first half. A shard with no gradient takes no part. `loss` and `watched` are the addresses
  /// of a float and of a `Watched` place, or 0.
  void measure(Addresses const& grads, std::uintptr_t loss, std::uintptr_t watched) {
    move(&detail::Segment::grads, grads);
    loss_ = loss != 0 ? Number(static_cast<float const*>(at_address(loss))) : Number{};
    watched_ = {static_cast<std::int64_t const*>(at_address(watched))};
    if (world_ == 1) return step_->measure(&step_->control()->record);
    device_.zero(&records()->own, sizeof(detail::StepRecord));
    step_->measure(&records()->own.grads);
    kernels_.run(FillRecord{&records()->own, step_->layout().progress, loss_, watched_, rank_});
  }

  /// The second half. Returns whether the run is known to have ended, and its known skips.
  std::pair<bool, std::int64_t> finish() {
    auto const state = [this] { return run_state(); };
    bool const recovers = recovery_.enabled() && !settled(step_->progress()).outcome.fatal;
    if (recovers) recovery_.before_step(state);
    step_->decide(loss_);
    step_->update();
    if (recovers) {
      detail::Progress now = settled(step_->progress());
      recovery_.after_step(now, step_->describe(now), state);
      return {now.outcome.fatal, now.outcome.skips};
    }
    detail::Progress const* const known = kernels_.poll(step_->layout().progress, world_ > 1);
    if (known == nullptr) return {false, 0};
    return {settled(*known).outcome.fatal, known->outcome.skips};
  }

  /// Waits.
  [[nodiscard]] Result result() const {
    detail::Progress const now = settled(step_->progress());
    StepReport report = step_->describe(now);
    report.probe_index = -1;
    if (unscales()) report.zero_rate = false;
    return {report, now.probe.batch ? 2 * now.probe.index + now.probe.scaled : -1};
  }

  void clear_error() const { step_->clear_error(); }

  /// Goes on from a step with the same settings and other tensors.
  void continue_from(Step const& earlier) const {
    step_->set_policy_progress(earlier.step_->policy_progress());
  }

  [[nodiscard]] detail::Counters counters() const { return codec().save(step_->policy_progress()); }

  /// Returns a note for each thing that does not go on as it was.
  std::vector<std::string> load(detail::Counters const& saved) {
    std::vector<std::string> notes;
    step_->set_policy_progress(codec().load(saved, notes));
    step_->note_load();
    return notes;
  }

  /// Takes only the loss scale's state.
  void load_scale(detail::Counters const& saved) const {
    step_->set_policy_progress(codec().with_scale(step_->policy_progress(), saved));
  }

  /// The settings that all ranks must share.
  [[nodiscard]] std::string describe() const {
    return step_->describe_policies() + recovery_.describe();
  }

  // Addresses in the back end's memory.

  [[nodiscard]] float const* loss_scale() const { return step_->loss_scale_ptr(); }
  /// Each tensor's count of updates.
  [[nodiscard]] std::int64_t const* steps() const { return step_->layout().steps; }
  [[nodiscard]] double const* rate(std::size_t group) const {
    return &static_cast<AnyRule const*>(step_->layout().rules[0].arrays.settings)[group].lr;
  }
  [[nodiscard]] detail::StepRecord const* own_record() const { return &records()->own; }
  [[nodiscard]] detail::StepRecord const* all_records() const {
    return reinterpret_cast<detail::StepRecord const*>(records() + 1);
  }

 private:
  struct Records {
    detail::StepRecord own;
    detail::MergedRecord merged;
  };

  /// The typed parts of the `detail::Step`, all of which forward to the kernels.
  class Passes final : public detail::Statistics, public detail::Decider, public detail::Updater {
   public:
    explicit Passes(Step const& owner) : owner_(owner) {}

    void measure(detail::StepLayout const& layout, detail::GradRecord* record) const override {
      owner_.kernels_.measure(layout.segments.table, record);
    }

    void decide(detail::StepLayout const& layout, std::int64_t tensors, Number loss,
                detail::SharedFacts const* /*facts*/) const override {
      Kernels const& kernels = owner_.kernels_;
      Verdict const verdict{
          {layout, owner_.policies_, owner_.settings_.skip_budget, loss, {layout.rules[0].arrays}},
          owner_.watched_};
      if (owner_.world_ == 1) return kernels.run(verdict, tensors);
      detail::MergedRecord* const merged = &owner_.records()->merged;
      kernels.run(detail::MergeTask{owner_.all_records(), owner_.world_, merged});
      kernels.run(SharedVerdict{{verdict, {merged, nullptr}}, owner_.all_records()}, tensors);
    }

    void update(detail::StepLayout const& layout, Kernels::Table const& table,
                void const* coefficients) const override {
      detail::Decision const* const decision = &layout.control->decision;
      if (owner_.unscales()) return owner_.kernels_.unscale(table, {decision});
      bool const all_adamw = std::ranges::all_of(
          owner_.rules_, [](AnyRule const& rule) { return rule.kind == RuleKind::adamw; });
      owner_.kernels_.update(table, owner_.settings_.state, all_adamw,
                             {decision, static_cast<AnyRule::Coefficients const*>(coefficients),
                              layout.tensors, detail::rng_seed(owner_.settings_.stochastic())},
                             &layout.progress->summary);
    }

   private:
    Step const& owner_;
  };

  [[nodiscard]] std::unique_ptr<detail::Step> make_step(std::vector<Tensor> const& tensors,
                                                        std::vector<Shard> const& shards) const {
    detail::check_at_least("skip_budget", settings_.skip_budget, 1);
    detail::validate(policies_.scale);
    detail::validate(policies_.clip);
    detail::StepSettings settings;
    for (AnyRule const& rule : rules_)
      settings.groups.push_back(
          detail::GroupSettings::of(group_name(settings.groups.size()), 0, rule));
    settings.format = format_of(shards, tensors, settings_);
    settings.borrows_state = true;
    settings.first_progress =
        detail::object_bytes(detail::PolicyProgress<Policies>::start(policies_));
    settings.description = policies_.scale.describe() + policies_.detector.describe() +
                           policies_.clip.describe() +
                           describe_settings("Options", {{"skip_budget", settings_.skip_budget}});

    detail::StepParts parts;
    parts.memory = parts.make<detail::MemoryOn<Borrowed>>(device_);
    parts.statistics = &passes_;
    parts.decider = &passes_;
    parts.updaters = {&passes_};
    Parameters<float> const declared = declare(tensors);
    detail::TensorList const& list = tensors_of(declared);
    return std::make_unique<detail::Step>(std::move(parts), settings, list,
                                          segments_of(shards, tensors, list, rules_, settings_),
                                          -1);
  }

  void move(void* detail::Segment::* array, Addresses const& addresses) {
    std::size_t const count = addresses.size();
    auto const rows = step_->host_segments();
    if (count != rows.size())
      detail::refuse(count, " addresses were given for ", rows.size(), " shards");
    for (std::size_t i = 0; i < count; ++i) {
      if (addresses[i] != 0U || rows[i].count == 0) continue;
      detail::refuse(
          "'", step_->tensors().all()[static_cast<std::size_t>(rows[i].tensor)].name,
          "' or its gradient has no memory: it was freed, or is a kind of tensor that has none");
    }
    detail::StepLayout const& layout = step_->layout();
    for (std::size_t first = 0; first < count; first += MoveArrays::most) {
      auto const some = detail::least<std::size_t>(count - first, MoveArrays::most);
      MoveArrays task{layout.segments.storage.rows + first,
                      array == &detail::Segment::grads ? layout.tensors : nullptr,
                      {}};
      bool changed = false;
      for (std::size_t i = 0; i < some; ++i) {
        std::optional<std::uintptr_t> const address = addresses[first + i];
        // An empty shard has no address, but counts its tensor's steps as the other ranks do.
        if (address) task.addresses[i] = *address != 0 ? at_address(*address) : step_->control();
        changed |= std::exchange(rows[first + i].*array, task.addresses[i]) != task.addresses[i];
      }
      if (changed) kernels_.run(task, static_cast<std::int64_t>(some));
    }
  }

  /// A rank's own findings are fatal only once all ranks know of them.
  [[nodiscard]] detail::Progress settled(detail::Progress progress) const {
    if (world_ == 1) progress.settle();
    return progress;
  }

  [[nodiscard]] bool unscales() const { return rules_.at(0).kind == RuleKind::unscale; }
  [[nodiscard]] detail::ProgressCodec codec() const { return detail::ProgressCodec(policies_); }
  [[nodiscard]] std::unique_ptr<detail::RunState> run_state() const {
    return std::make_unique<detail::StepState<Borrowed>>(device_, *step_, codec());
  }
  [[nodiscard]] Records* records() const { return static_cast<Records*>(records_.data()); }
  [[nodiscard]] std::size_t records_bytes() const {
    return sizeof(Records) + static_cast<std::size_t>(world_) * sizeof(detail::StepRecord);
  }

  Kernels& kernels_;
  detail::Device<Borrowed> device_;
  Settings settings_;
  Policies policies_;
  std::vector<AnyRule> rules_;
  int rank_;
  int world_;
  detail::Buffer<Borrowed> records_;
  Passes passes_{*this};
  std::unique_ptr<detail::Step> step_;
  detail::RecoveryRunner<Borrowed, Policies, Rollback> recovery_;
  Number loss_;
  Watched watched_;
};

}  // namespace keel::python

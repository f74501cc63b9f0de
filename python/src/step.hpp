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
#include "tensor_pass.hpp"

namespace keel::python {

using Addresses = std::vector<std::optional<std::uintptr_t>>;

/// A report, and the place that `watch` gave for it, or -1.
using Result = std::pair<StepReport, std::int64_t>;

/// A `detail::Step` over arrays that PyTorch owns. It has two halves, between which ranks exchange
/// their records through PyTorch.
class Step {
 public:
  /// Every group but the first must have a tensor, and the first is not Muon's. `kernels` must
  /// outlive the step. `peers` are the ranks of `library`'s collectives, which only LAMB and Muon
  /// need.
  Step(Kernels& kernels, Allocator const& allocate, Settings const& settings,
       std::vector<GroupRule> rules, std::vector<Tensor> const& tensors,
       std::vector<Shard> const& shards, int rank, int world, detail::Peers const& peers,
       Library library)
      : kernels_(kernels),
        device_({&kernels, &allocate}),
        settings_(settings),
        policies_(settings.policies()),
        rules_(std::move(rules)),
        rank_(rank),
        world_(world),
        records_(device_, world > 1 ? records_bytes() : 0, detail::Lifetime::state),
        tensor_pass_(kernels, settings.state, std::move(library)),
        step_(make_step(tensors, shards, peers)),
        copies_(device_, has(RuleKind::muon) ? shards.size() * sizeof(void*) : 0,
                detail::Lifetime::state),
        recovery_(device_, *step_, policies_, settings.skip_budget,
                  settings.rollback.value_or(Rollback{.budget = 0}),
                  detail::bytes_of_snapshot(step_->segments(), step_->groups(), step_->format(),
                                            false, 0, 1)) {
    device_.zero(records_.data(), records_.bytes());
    if (copies_.bytes() > 0) find_copies();
  }
  Step(Step const&) = delete;
  Step& operator=(Step const&) = delete;
  ~Step() = default;

  void set_rule(std::size_t group, GroupRule const& rule) {
    step_->set_group(settings_of(group, rule));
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
    GroupRule const& rule = rules_.at(group);
    void const* const all = step_->layout().rules[rule.index()].arrays.settings;
    if (kind_of(rule) == RuleKind::muon) return &static_cast<MuonRule const*>(all)[group].lr;
    return &static_cast<AnyRule const*>(all)[group].lr;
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
      Verdict const verdict{{layout,
                             owner_.policies_,
                             owner_.settings_.skip_budget,
                             loss,
                             {layout.rules.front().arrays, layout.rules.back().arrays}},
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
      Settings const& settings = owner_.settings_;
      bool const plain_adamw =
          !settings.average && coefficients == layout.rules[0].arrays.coefficients &&
          std::ranges::all_of(owner_.rules_, [](GroupRule const& rule) {
            return kind_of(rule) == RuleKind::adamw || kind_of(rule) == RuleKind::muon;
          });
      auto const share = static_cast<float>(1 - settings.average.value_or(WeightAverage{}).decay);
      owner_.kernels_.update(table, settings.state, plain_adamw,
                             {decision, static_cast<AnyRule::Coefficients const*>(coefficients),
                              layout.tensors, detail::rng_seed(settings.stochastic()), share},
                             &layout.progress->summary);
    }

   private:
    Step const& owner_;
  };

  [[nodiscard]] std::unique_ptr<detail::Step> make_step(std::vector<Tensor> const& tensors,
                                                        std::vector<Shard> const& shards,
                                                        detail::Peers const& peers) const {
    if (kind_of(rules_.at(0)) == RuleKind::muon) detail::refuse("the first group cannot be Muon's");
    detail::check_at_least("skip_budget", settings_.skip_budget, 1);
    detail::validate(policies_.scale);
    detail::validate(policies_.clip);
    detail::StepSettings settings;
    for (GroupRule const& rule : rules_)
      settings.groups.push_back(settings_of(settings.groups.size(), rule));
    settings.rule_types = has(RuleKind::muon) ? 2 : 1;
    settings.peers = peers;
    settings.format = format_of(shards, tensors, settings_);
    settings.borrows_state = true;
    settings.first_progress =
        detail::object_bytes(detail::PolicyProgress<Policies>::start(policies_));
    settings.description = policies_.scale.describe() + policies_.detector.describe() +
                           policies_.clip.describe() +
                           describe_settings("Options", {{"skip_budget", settings_.skip_budget}});
    if (settings_.average) settings.description += settings_.average->describe();

    detail::StepParts parts;
    parts.memory = parts.make<detail::MemoryOn<Borrowed>>(device_);
    parts.statistics = &passes_;
    parts.decider = &passes_;
    parts.updaters = {&passes_, &passes_};
    parts.peers = &tensor_pass_;
    if (has(RuleKind::lamb)) parts.adapters[0] = &tensor_pass_;
    if (has(RuleKind::muon)) parts.transformers[1] = &tensor_pass_;
    Parameters<float> const declared = declare(tensors, shards);
    detail::TensorList const& list = tensors_of(declared);
    return std::make_unique<detail::Step>(std::move(parts), settings, list,
                                          segments_of(shards, tensors, list, rules_, settings_),
                                          -1);
  }

  /// With Muon, AdamW's rows are updated from a table of their own, and each matrix from its own.
  void find_copies() const {
    detail::StepLayout const& layout = step_->layout();
    std::vector<detail::Segment*> copies(step_->segments().size());
    auto const note = [&](detail::PlannedTable<detail::Segment> const& table) {
      for (std::size_t i = 0; i < table.rows.size(); ++i) {
        auto const* const row = step_->find_segment(static_cast<std::size_t>(table.rows[i].tensor));
        copies[static_cast<std::size_t>(row - step_->segments().data())] = table.storage.rows + i;
      }
    };
    note(layout.rules[0].segments);
    for (detail::TransformPlan::Round const& round : layout.transforms.rounds)
      for (detail::TransformPlan::Job const& job : round.jobs) note(job.segments);
    device_.upload(copies_.data(), static_cast<void const*>(copies.data()), copies_.bytes());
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
    auto const* const copies = static_cast<detail::Segment* const*>(copies_.data());
    for (std::size_t first = 0; first < count; first += MoveArrays::most) {
      auto const some = detail::least<std::size_t>(count - first, MoveArrays::most);
      MoveArrays task{layout.segments.storage.rows + first,
                      copies != nullptr ? copies + first : nullptr,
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

  [[nodiscard]] bool unscales() const { return kind_of(rules_.at(0)) == RuleKind::unscale; }
  [[nodiscard]] bool has(RuleKind kind) const {
    return std::ranges::find(rules_, kind, kind_of) != rules_.end();
  }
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
  std::vector<GroupRule> rules_;
  int rank_;
  int world_;
  detail::Buffer<Borrowed> records_;
  Passes passes_{*this};
  TensorPass tensor_pass_;
  std::unique_ptr<detail::Step> step_;
  detail::Buffer<Borrowed> copies_;  ///< For `MoveArrays`.
  detail::RecoveryRunner<Borrowed, Policies, Rollback> recovery_;
  Number loss_;
  Watched watched_;
};

}  // namespace keel::python

#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/train/detail/state/tensor_slice.hpp>
#include <keel/train/detail/step/parts.hpp>
#include <keel/train/detail/step/run_history.hpp>
#include <keel/train/detail/step/run_transforms.hpp>
#include <keel/train/detail/step/saved_scales.hpp>
#include <keel/train/step.hpp>

namespace keel::detail {

class Step;

/// Is called around the verdict and the update of each step, for as long as it lives.
class StepObserver : public StepPart {
 public:
  explicit StepObserver(Step& step);
  ~StepObserver() override;

  /// The arguments are the verdict's, and point into the memory of the step's state.
  virtual void before_verdict(Number loss, SharedFacts const* facts) = 0;
  virtual void after_update() = 0;

 protected:
  [[nodiscard]] Step const& step() const { return step_; }

 private:
  friend Step;

  Step& step_;
  StepObserver* next_;
};

/// Statistics, verdict and update over a table of segments, and the state that they need.
class Step {
 public:
  /// Tensors take part if their segments have a gradient. `rank` is given where each rank has a
  /// model of its own, and is otherwise -1.
  [[gnu::cold]] Step(StepParts parts, StepSettings const& settings, TensorList const& tensors,
                     std::vector<Segment> const& segments, int rank)
      : parts_(std::move(parts)),
        settings_(settings),
        tensors_(tensors),
        groups_(tensors, std::move(settings_.groups)),
        rank_(rank),
        bytes_(StepLayout::bytes(settings_, groups_, tensors, segments)),
        base_(parts_.memory->allocate(bytes_)),
        layout_(lay_out(segments)) {
    set_policy_progress(settings.first_progress);
    bool const has_groups = groups_.all().size() > 1;
    memory().upload(&layout_.control->has_groups, &has_groups, sizeof has_groups);
    for (std::size_t group = 0; group < groups_.all().size(); ++group) {
      std::string const& rule = groups_.all()[group].bytes;
      memory().upload(rule_of_group(group), rule.data(), rule.size());
    }
    upload_tables();
    load_histories(memory(), layout_.fp8, tensors_, {});
  }
  Step(Step const&) = delete;
  Step& operator=(Step const&) = delete;
  ~Step() = default;

  // The passes, in order. Each only enqueues.

  void measure(GradRecord* record) const { parts_.statistics->measure(layout_, record); }

  /// On the record in `control()`, or given `facts`, on that of all ranks.
  void decide(Number loss, SharedFacts const* facts = nullptr) const {
    for (StepObserver* at = observers_; at != nullptr; at = at->next_)
      at->before_verdict(loss, facts);
    review_casts();
    parts_.decider->decide(layout_, std::ssize(tensors_.all()), loss, facts);
    if (layout_.fp8.size > 0) parts_.scales->run({layout_.fp8, layout_.control}, layout_.fp8.size);
    for (auto const& [rule, adapter] : parts_.adapters) {
      adapter->adapt(layout_, rule, std::ssize(tensors_.all()),
                     settings_.peers.sharded ? parts_.peers : nullptr);
    }
  }

  /// Leaves its finding in `control()`. `decide` begins with it.
  void review_casts() const {
    if (parts_.scales != nullptr) parts_.scales->run(ReviewCasts{layout_.fp8, layout_.control});
  }

  void update() const {
    for (std::size_t rule = 0; rule < layout_.rules.size(); ++rule)
      update(rule, layout_.table_of_rule(rule));
    if (!parts_.transformers.empty()) {
      TransformRunner const runner{parts_, layout_, settings_.peers, groups_, tensors_};
      for (TransformPlan::Round const& round : layout_.transforms.rounds) runner.run(round);
    }
    end_update();
  }

  /// Updates some of the segments. Only a host back end can read such a passing table.
  void update(std::span<Segment const> some) const {
    for (int rule = 0; rule < settings_.rule_types; ++rule) {
      std::vector<Segment> rows = StepLayout::with_rule(some, groups_, rule);
      Table<Segment> table = number_rows(std::span(rows));
      table.rows = rows.data();
      update(static_cast<std::size_t>(rule), table);
    }
  }

  /// Must follow an update that was made piece by piece.
  void end_update() const {
    for (StepObserver* at = observers_; at != nullptr; at = at->next_) at->after_update();
  }

  // Results. Each waits for the back end.

  [[nodiscard]] Progress progress() const { return fetch(memory(), layout_.progress); }

  /// The bytes of the `PolicyProgress`.
  [[nodiscard]] std::string policy_progress() const {
    std::string all = settings_.first_progress;
    memory().download(all.data(), layout_.progress, all.size());
    return all;
  }

  [[nodiscard]] StepReport describe(Progress const& progress) const {
    StepReport report{progress.outcome};
    report.saturated = static_cast<std::int64_t>(progress.summary.saturated);
    report.rejected = static_cast<std::int64_t>(progress.summary.rejected);
    if (report.cause != Cause::none) add_blame(progress, report);
    return report;
  }

  /// The rate of tensors in no group, before the schedule.
  [[nodiscard]] double base_rate() const {
    if (!user_rate_.given) return groups_.all()[0].lr;
    return user_rate_.address != nullptr ? fetch(memory(), user_rate_.address) : user_rate_.value;
  }

  [[nodiscard]] std::vector<std::int64_t> steps() const {
    return fetch(memory(), layout_.steps, std::ssize(tensors_.all()));
  }

  /// The last step's statistics of a segment.
  [[nodiscard]] GradRecord record_of(Segment const& segment) const {
    return fetch_record(memory(), segment, layout_.chunks);
  }

  // Changes between steps, in order with the steps.

  void set_rate(Number rate) {
    if (!rate.given) refuse("set_lr needs a rate");
    check_coefficient("the learning rate", rate.value);
    for (GroupSettings const& group : groups_.all()) groups_.check_proportion(group);
    store(&layout_.control->user_rate, rate);
    user_rate_ = rate;
  }

  void set_group(GroupSettings const& group) {
    if (group.transforms()) check_workspaces(group);
    memory().store(rule_of_group(groups_.replace(group, user_rate_.given)), group.bytes.data(),
                   group.bytes.size());
  }

  void start_decay() const {
    if (!settings_.can_start_decay)
      refuse(
          "start_decay needs a WarmupStableDecay with a decay above 0, or a schedule with "
          "decaying_from");
    store(&layout_.progress->decay_asked, true);
  }

  void set_batch(BatchCounts batch) {
    for (auto const& [name, count] :
         {std::pair{"samples", batch.samples}, {"tokens", batch.tokens}})
      if (count < 0 || count > std::int64_t{1} << 40)
        refuse("set_batch's ", name, " must be between 0 and 2^40, but is ", count);
    store(&layout_.control->batch, batch);
    batch_ = batch;
  }

  /// For an owner that counts no batch itself.
  void require_batch() const {
    ScheduleUnit const unit = settings_.schedule_unit;
    if (unit == ScheduleUnit::updates) return;
    if ((unit == ScheduleUnit::samples ? batch_.samples : batch_.tokens) > 0) return;
    refuse("the schedule counts ", name_of(unit),
           ", which an Optimizer cannot see; give their number to set_batch(samples, tokens) "
           "before the step. It has ",
           batch_.samples, " samples and ", batch_.tokens, " tokens");
  }

  void clear_error() const {
    Progress cleared = progress();
    if (!cleared.halted()) return;
    cleared.outcome.fatal = false;
    cleared.outcome.skips_in_a_row = 0;
    cleared.summary = {};
    memory().upload(layout_.progress, &cleared, sizeof cleared);
  }

  /// Takes a list of the same model at other addresses, and segments that differ from the present
  /// ones only in their weights and gradients.
  void rebind(TensorList const& tensors, std::vector<Segment> const& segments) {
    tensors_ = tensors;
    layout_ = lay_out(segments);
    upload_tables();
  }

  /// Gives a tensor's only segment another gradient, or none, without waiting.
  void set_gradient(Segment const& segment, void* grads) {
    if (segment.grads == grads) return;
    store(&layout_.tensors[segment.tensor].active, grads != nullptr);
    auto const rule = static_cast<std::size_t>(groups_.of(segment).rule);
    auto const set_in = [&](PlannedTable<Segment>& table) {
      std::size_t const row = first_row(table.rows, segment.tensor);
      if (row == table.rows.size()) return;
      table.rows[row].grads = grads;
      store(&table.storage.rows[row].grads, grads);
    };
    set_in(layout_.segments);
    set_in(layout_.rules[rule].segments);
    layout_.transforms.for_each_job([&](TransformPlan::Job& job) { set_in(job.segments); });
  }

  /// The host's copy of the table, for an owner that writes new addresses into the back end's.
  [[nodiscard]] std::span<Segment> host_segments() { return layout_.segments.rows; }

  /// Until `note_masters_set`, these set every master. After it, only those of edited weights.
  void refresh_masters() { refresh(layout_.segments.table); }
  void refresh_master(Segment const& segment) { refresh(table_of(segment)); }
  void note_masters_set() { has_masters_ = true; }

  /// Follows a change to the weights: gives them fresh scales, and writes their fp8 copies.
  /// `merge()` is to make the weights' counts those of the whole tensors.
  template <std::invocable Merge>
  void refresh_copies(Merge merge) const {
    if (parts_.scales == nullptr) return;
    AdvanceScales const restart{layout_.fp8, nullptr};
    if (layout_.fp8.weights > 0) {
      parts_.scales->run(restart, layout_.fp8.weights);  // Drops the old weights' counts.
      parts_.scales->write_copies(layout_);
      merge();
      parts_.scales->run(restart, layout_.fp8.weights);
    }
    parts_.scales->write_copies(layout_);
  }

  /// Also writes the copies under the scales that follow.
  void set_scale_histories(Counters const& saved) const {
    if (layout_.fp8.size == 0) return;
    load_histories(memory(), layout_.fp8, tensors_, saved);
    parts_.scales->write_copies(layout_);
  }

  void set_policy_progress(std::string const& all) const {
    memory().upload(layout_.progress, all.data(), all.size());
  }

  void set_steps(std::span<std::int64_t const> steps) const {
    if (steps.size() != tensors_.all().size())
      refuse(steps.size(), " step counts were given for ", tensors_.all().size(), " tensors");
    memory().upload(layout_.steps, steps.data(), steps.size_bytes());
  }

  /// Takes all state from a step that was built alike, into memory of the host's.
  void copy_from(Step const& other) {
    other.memory().download(base_, other.base_, bytes_);
    upload_tables();
  }

  /// Takes what the tensor pass of such a step has made of the coefficients.
  void copy_coefficients_from(Step const& other) const {
    for (auto const& [rule, adapter] : other.parts_.adapters) {
      auto const group = std::ranges::find(groups_.all(), rule, &GroupSettings::rule);
      auto const index = static_cast<std::size_t>(rule);
      other.memory().download(layout_.rules[index].arrays.coefficients,
                              other.layout_.rules[index].arrays.coefficients,
                              tensors_.all().size() * group->coefficient_bytes);
    }
  }

  /// Counts the times that state has been set from outside.
  void note_load() { loads_ += history_.lends_average ? 0 : 1; }
  [[nodiscard]] std::int64_t loads() const { return loads_; }

  void require_own_weights(char const* call) const {
    if (history_.lends_average)
      refuse(call,
             " was called inside with_average, where the weights are not the run's own; call it "
             "outside");
  }

  // What it holds.

  template <std::invocable<StateArray const&> Visitor>
  void visit_state(Visitor visit) const {
    visit(StateArray{{}, "progress", layout_.progress, std::ssize(settings_.first_progress), 0});
    visit(StateArray{{}, "steps", layout_.steps, std::ssize(tensors_.all()) * 8, 0});
    auto const show = [&](std::string_view tensor, char const* field, auto* data,
                          std::int64_t count) {
      if (data != nullptr)
        visit(StateArray{tensor, field, data, count * std::int64_t{sizeof *data}, 0});
    };
    ScaleTable const& fp8 = layout_.fp8;
    show({}, "fp8_scales", fp8.scales, fp8.size);
    show({}, "fp8_counts", fp8.counts, fp8.size);
    show({}, "fp8_histories", fp8.histories, fp8.size * fp8.policy.history);
    for (Segment segment : segments()) {
      Tensor const& tensor = tensors_.all()[static_cast<std::size_t>(segment.tensor)];
      show(tensor.name, "fp8", segment.copy.codes, segment.count);
      show(tensor.name, "fp8_block_scales", segment.copy.block_scales, segment.count / block_size);
      format().for_each_field(
          segment.weight_type, groups_.of(segment).slots, [&](StateField field) {
            if (segment.count == 0) return;
            visit(StateArray{tensor.name, field.name(), field.array_of(segment),
                             field.bytes(segment.count), segment.origin - tensor.origin});
          });
    }
  }

  [[nodiscard]] TensorSlice slice(Segment const& segment) const {
    return slice_of(segment, tensors_, format(), groups_.of(segment).second_moments);
  }

  /// A tensor's first segment, or null if it has none. Segments must be in order of tensor.
  [[nodiscard]] Segment const* find_segment(std::size_t tensor) const {
    std::size_t const row = first_row(segments(), static_cast<std::int32_t>(tensor));
    return row < segments().size() ? &segments()[row] : nullptr;
  }

  /// With the groups as they are now.
  [[nodiscard]] StepSettings settings() const {
    StepSettings now = settings_;
    now.groups = groups_.all();
    return now;
  }

  /// A line for each setting but the named groups'.
  [[nodiscard]] std::string describe_policies() const {
    return groups_.all()[0].description + settings_.description;
  }

  /// A line for each setting that ranks need not agree on.
  [[nodiscard]] std::string describe_own_settings() const {
    std::string const rate = user_rate_.address != nullptr ? "a pointer" : concat(user_rate_.value);
    return concat("set_lr's rate = ", user_rate_.given ? rate : "none", "\n") +
           describe_settings("Options", {{"zero_grads", settings_.options.zero_grads}});
  }

  [[nodiscard]] bool has_fp8() const { return parts_.scales != nullptr; }
  [[nodiscard]] RunHistory& history() { return history_; }
  [[nodiscard]] StateMemory const& memory() const { return *parts_.memory; }
  [[nodiscard]] StateFormat const& format() const { return settings_.format; }
  [[nodiscard]] StepLayout const& layout() const { return layout_; }
  [[nodiscard]] std::span<Segment const> segments() const { return layout_.segments.rows; }
  [[nodiscard]] TensorList const& tensors() const { return tensors_; }
  [[nodiscard]] GroupTable const& groups() const { return groups_; }
  [[nodiscard]] Control* control() const { return layout_.control; }
  [[nodiscard]] float const* loss_scale_ptr() const {
    return &layout_.progress->outcome.next_loss_scale;
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  friend StepObserver;

  [[nodiscard]] StepLayout lay_out(std::vector<Segment> const& segments) const {
    Arena arena(base_);
    return {arena, settings_, groups_, tensors_, segments};
  }

  [[gnu::cold]] void upload_tables() {
    std::vector<TensorSettings> all(tensors_.all().size());
    for (std::size_t i = 0; Tensor const& tensor : tensors_.all()) {
      // By name, because a replica's place in the list may differ from rank to rank.
      auto key = static_cast<std::uint64_t>(tensor.options.replicated ? 0 : rank_ + 1);
      for (char const letter : tensor.name) key = mix(key, static_cast<unsigned char>(letter));
      all[i] = {static_cast<std::int32_t>(groups_.number_of(i)),
                tensor.options.decay,
                false,
                static_cast<std::int16_t>(groups_.of(i).rule),
                key,
                tensor.origin};
      ++i;
    }
    for (Segment const& segment : segments())
      all[static_cast<std::size_t>(segment.tensor)].active = segment.grads != nullptr;
    memory().upload(layout_.tensors, all.data(), all.size() * sizeof(TensorSettings));
    layout_.segments.upload(memory());
    for (StepLayout::ByRule& rule : layout_.rules) rule.segments.upload(memory());
    layout_.transforms.upload(memory());
  }

  /// Refuses new settings of a transform that its tensors, or the scratch for them, do not suit.
  void check_workspaces(GroupSettings const& group) {
    layout_.transforms.for_each_job([&](TransformPlan::Job const& job) {
      GroupSettings const& was = groups_.of(job.tensor);
      if (was.name != group.name || was.rule != group.rule) return;
      Tensor const& tensor = tensors_.all()[job.tensor];
      if (workspace_for(group, tensor) <= workspace_for(was, tensor)) return;
      refuse("the new settings of group '", group.name, "' need a workspace of ",
             workspace_for(group, tensor), " for '", tensor.name, "', but the present ones ",
             workspace_for(was, tensor));
    });
  }

  [[nodiscard]] void* rule_of_group(std::size_t number) const {
    GroupSettings const& group = groups_.all()[number];
    void* const first = layout_.rules[static_cast<std::size_t>(group.rule)].arrays.settings;
    return static_cast<std::byte*>(first) + number * group.bytes.size();
  }

  /// The size of `rows` if the tensor has none.
  static std::size_t first_row(std::span<Segment const> rows, std::int32_t tensor) {
    auto const found =
        std::ranges::partition_point(rows, [&](Segment const& row) { return row.tensor < tensor; });
    bool const has = found != rows.end() && found->tensor == tensor;
    return has ? static_cast<std::size_t>(found - rows.begin()) : rows.size();
  }

  template <std::copyable T>
  void store(T* to, T const& value) const {
    memory().store(static_cast<void*>(to), static_cast<void const*>(&value), sizeof value);
  }

  void update(std::size_t rule, Table<Segment> const& table) const {
    if (table.size > 0 && !layout_.rules[rule].transforms)
      parts_.updaters[rule]->update(layout_, table, layout_.rules[rule].arrays.coefficients);
  }

  void refresh(Table<Segment> const& table) {
    require_own_weights("refresh_masters");
    note_load();
    if (parts_.masters != nullptr) parts_.masters->refresh(table, has_masters_);
    if (parts_.averages != nullptr) parts_.averages->start(layout_, table);
  }

  [[gnu::cold]] void add_blame(Progress const& progress, StepReport& report) const {
    report.history = progress.history.list();
    if (progress.probe.batch) {
      report.probe = progress.probe.name.text;
      report.probe_index = progress.probe.index;
    }
    // After a failed forward pass, the first bad gradient is only a symptom. And only a rank itself
    // knows the names in a model of its own.
    if (report.cause == Cause::non_finite_loss || report.cause == Cause::abandoned) return;
    if (rank_ >= 0 && rank_ != report.rank) return;
    if (progress.fault) {
      Tensor const& tensor = tensors_.at_position(progress.fault.position());
      report.tensor = tensor.name;
      report.index = progress.fault.position() - tensor.origin;
    } else if (progress.cast_scale >= 0) {
      report.tensor = tensors_.scaled(progress.cast_scale).name;
    } else if (blames_peak(report.cause) && progress.peak_tensor >= 0) {
      report.tensor = tensors_.all()[static_cast<std::size_t>(progress.peak_tensor)].name;
    }
  }

  StepParts parts_;
  StepSettings settings_;  ///< Its groups have moved to `groups_`.
  TensorList tensors_;
  GroupTable groups_;
  int rank_;
  std::size_t bytes_;
  void* base_;
  StepLayout layout_;
  StepObserver* observers_ = nullptr;
  Number user_rate_;
  BatchCounts batch_{};
  RunHistory history_;
  bool has_masters_ = false;
  std::int64_t loads_ = 0;
};

inline StepObserver::StepObserver(Step& step)
    : step_(step), next_(std::exchange(step.observers_, this)) {}

inline StepObserver::~StepObserver() {
  StepObserver** link = &step_.observers_;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

}  // namespace keel::detail

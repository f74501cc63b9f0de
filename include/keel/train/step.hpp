#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/core/explain.hpp>
#include <keel/policy/detail/decide_shared.hpp>
#include <keel/train/detail/state/slice_values.hpp>
#include <keel/train/detail/step/masters.hpp>
#include <keel/train/detail/step/signature.hpp>
#include <keel/train/detail/step/step_layout.hpp>

namespace keel {

/// One array of an optimizer's state, in the back end's memory.
struct StateArray {
  std::string_view tensor;  ///< Empty for state of the whole run.
  std::string_view field;   ///< "master", "slot0" to "slot3"; or "steps", "progress".
  void* data;
  std::int64_t bytes;
  std::int64_t offset;  ///< The index within the tensor of its first element.
};

namespace detail {

/// What an engine's step is decided on. See `SharedDecideTask`.
struct SharedFacts {
  MergedRecord const* merged;
  float const* usage;
  std::int64_t position;
};

/// Statistics, verdict and update over a table of segments, and the state that they need.
template <Backend B, Element T, PolicySet P>
class Step {
 public:
  using Rule = typename P::Rule;
  using Layout = StepLayout<T, P>;

  /// Every tensor starts without a gradient.
  Step(Device<B> const& device, TensorList tensors, std::vector<Segment> segments,
       P const& policies)
      : device_(device),
        tensors_(std::move(tensors)),
        segments_(std::move(segments)),
        groups_(tensors_, policies.rule, policies.groups),
        judges_(policies.judges),
        options_(policies.options),
        state_(policies.state),
        memory_(device, Layout::bytes(groups_, segments_), Lifetime::state),
        layout_([&] {
          Arena arena(memory_.data());
          return Layout(arena, groups_, segments_);
        }()) {
    Control<P> control{};
    control.progress = Progress<P>::start(judges_);

    device_.zero(memory_.data(), memory_.bytes());
    device_.upload(layout_.control, &control, sizeof control);
    device_.upload(layout_.rules, groups_.rules().data(), groups_.rules().size() * sizeof(Rule));
    publish(std::vector<bool>(tensors_.all().size()));
  }

  // The three passes, in order. Each only enqueues.

  void measure(GradRecord* record) const {
    auto const phase = device_.phase("keel statistics");
    device_.template stats<T>(layout_.table, layout_.chunks, record);
  }

  void decide(Number loss) const {
    auto const phase = device_.phase("keel decide");
    device_.decide(decide_task(loss), std::ssize(tensors_.all()));
  }

  /// Decides on the record of all ranks.
  void decide(SharedFacts const& facts) const {
    auto const phase = device_.phase("keel decide");
    device_.decide(SharedDecideTask<P>{decide_task({}), facts.merged, facts.usage, facts.position},
                   std::ssize(tensors_.all()));
  }

  /// Gradients are `Grad` or `float`.
  template <Element Grad>
  void update() const {
    update<Grad>(layout_.table);
  }

  /// Updates some of the segments, from fp32 gradients. Only a host back end can read such a
  /// passing table.
  void update(std::size_t first, std::size_t count) const {
    auto const part = std::span(segments_).subspan(first, count);
    std::vector<Segment> rows(part.begin(), part.end());
    Table<Segment> table = number_rows(std::span(rows));
    table.rows = rows.data();
    update<float>(table);
  }

  // Results. Each waits for the back end.

  [[nodiscard]] Progress<P> progress() const { return fetch(device_, &layout_.control->progress); }

  /// Only `rank`, if it is given, knows the names of its tensors.
  [[nodiscard]] StepReport describe(Progress<P> const& progress, int rank = -1) const {
    StepReport report{progress.outcome};
    report.saturated = static_cast<std::int64_t>(progress.summary.saturated);
    report.rejected = static_cast<std::int64_t>(progress.summary.rejected);
    if (report.cause == Cause::none) return report;
    report.history = progress.history.list();
    if (progress.probe.batch) {
      report.probe = progress.probe.name.text;
      report.probe_index = progress.probe.index;
    }
    // After a failed forward pass, the first bad gradient is only a symptom.
    if (report.cause == Cause::non_finite_loss || (rank >= 0 && rank != report.rank)) return report;
    if (progress.fault) {
      locate(progress.fault, report);
    } else if (blames_peak(report.cause) && progress.peak_tensor >= 0) {
      report.tensor = tensors_.all()[static_cast<std::size_t>(progress.peak_tensor)].name;
    }
    return report;
  }

  [[nodiscard]] std::vector<std::int64_t> steps() const {
    return fetch(device_, layout_.steps, std::ssize(tensors_.all()));
  }

  /// The last step's statistics of a segment.
  [[nodiscard]] GradRecord record_of(Segment segment) const {
    auto const chunks =
        fetch(device_, layout_.chunks + segment.first_chunk, ceil_div(segment.count, chunk_size));
    segment.first_chunk = 0;
    return segment_record(segment, chunks);
  }

  // Changes between steps, in order with the steps.

  void set_rate(Number rate) {
    if (!rate.given) refuse("set_lr needs a rate");
    check_coefficient("the learning rate", rate.value);
    groups_.check_proportions(groups_.rules());
    device_.store(&layout_.control->user_rate, rate);
    has_user_rate_ = true;
  }

  void set_group(std::string_view name, Rule const& rule) {
    device_.store(layout_.rules + groups_.replace(name, rule, has_user_rate_), rule);
  }

  void clear_error() const {
    Progress<P> cleared = progress();
    if (!cleared.halted()) return;
    cleared.outcome.fatal = false;
    cleared.outcome.skips_in_a_row = 0;
    cleared.summary = {};
    set_progress(cleared);
  }

  /// Gives the back end all segments as they are now, and says which tensors have gradients. `rank`
  /// is given where each rank has a model of its own.
  void publish(std::vector<bool> const& active, int rank = -1) {
    std::vector<TensorSettings> settings = groups_.tensors();
    for (std::size_t i = 0; Tensor const& tensor : tensors_.all()) {
      // By name, because a replica's place in the list may differ from rank to rank.
      auto key = static_cast<std::uint64_t>(tensor.options.replicated ? 0 : rank + 1);
      for (char const letter : tensor.name) key = mix(key, static_cast<unsigned char>(letter));
      settings[i].key = key;
      settings[i].origin = tensor.origin;
      settings[i].active = active[i];
      ++i;
    }
    device_.upload(layout_.settings, settings.data(), settings.size() * sizeof(TensorSettings));
    layout_.storage.fill(device_, std::span<Segment const>(segments_), layout_.table);
  }

  /// The same, where the tensors with gradients are those whose segments have a buffer.
  void publish_bound(int rank = -1) {
    std::vector<bool> active(tensors_.all().size());
    for (Segment const& segment : segments_)
      active[static_cast<std::size_t>(segment.tensor)] = segment.grads != nullptr;
    publish(active, rank);
  }

  /// Takes a list of the same model at other addresses, and segments that differ from the present
  /// ones only in their weights and gradients. `publish` must follow.
  void rebind(TensorList tensors, std::span<Segment const> moved) {
    tensors_ = std::move(tensors);
    for (std::size_t i = 0; Segment & segment : segments_) {
      Segment const& now = moved[i++];
      segment.weights = now.weights;
      segment.grads = now.grads;
      segment.grad_type = now.grad_type;
      segment.source_type = now.source_type;
    }
  }

  /// Gives a tensor's only segment another gradient, or none, without waiting.
  void set_gradient(Segment const& segment, void* grads) {
    if (segment.grads == grads) return;
    auto const row = static_cast<std::size_t>(&segment - segments_.data());
    segments_[row].grads = grads;
    device_.store(&layout_.storage.rows[row].grads, grads);
    device_.store(&layout_.settings[segment.tensor].active, grads != nullptr);
  }

  void refresh_masters() { refresh(layout_.table); }

  void refresh_master(Segment const& segment) { refresh(table_of(segment)); }

  void set_progress(Progress<P> const& progress) const {
    device_.upload(&layout_.control->progress, &progress, sizeof progress);
  }

  void set_steps(std::span<std::int64_t const> steps) const {
    if (steps.size() != tensors_.all().size())
      refuse(steps.size(), " step counts were given for ", tensors_.all().size(), " tensors");
    device_.upload(layout_.steps, steps.data(), steps.size_bytes());
  }

  /// Counts the times that state has been set from outside.
  void note_load() { ++loads_; }
  [[nodiscard]] std::int64_t loads() const { return loads_; }

  template <std::invocable<StateArray const&> Visitor>
  void visit_state(Visitor visit) const {
    constexpr std::array<char const*, max_slots> slot_names{"slot0", "slot1", "slot2", "slot3"};
    constexpr std::int64_t slot_bytes = sizeof(typename Layout::Slot);
    visit(StateArray{{}, "progress", &layout_.control->progress, sizeof(Progress<P>), 0});
    visit(StateArray{{}, "steps", layout_.steps, std::ssize(tensors_.all()) * 8, 0});
    for (Segment const& segment : segments_) {
      Tensor const& tensor = tensors_.all()[static_cast<std::size_t>(segment.tensor)];
      auto const offer = [&](char const* field, void* data, std::int64_t size) {
        if (data == nullptr) return;
        visit(StateArray{tensor.name, field, data, segment.count * size,
                         segment.origin - tensor.origin});
      };
      offer("master", segment.master, Layout::master_bytes(segment.weight_type));
      for (std::size_t i = 0; i < max_slots; ++i)
        offer(slot_names[i], segment.slots[i], slot_bytes);
    }
  }

  [[nodiscard]] TensorSlice slice(Segment const& segment) const {
    return slice_of<P>(segment, tensors_);
  }

  /// A tensor's first segment, or null if it has none. Segments must be in order of tensor.
  [[nodiscard]] Segment const* find_segment(std::size_t tensor) const {
    auto const index = static_cast<std::int32_t>(tensor);
    auto const found = std::ranges::lower_bound(segments_, index, {}, &Segment::tensor);
    return found != segments_.end() && found->tensor == index ? &*found : nullptr;
  }

  /// As they are now.
  [[nodiscard]] P policies() const {
    return {groups_.rules()[0], judges_, options_, groups_.named(), state_};
  }
  [[nodiscard]] std::string settings() const {
    return signature(policies()) + signature(groups_.named());
  }

  [[nodiscard]] typename P::DecisionSet const& judges() const { return judges_; }
  [[nodiscard]] std::span<Segment const> segments() const { return segments_; }
  [[nodiscard]] TensorList const& tensors() const { return tensors_; }
  [[nodiscard]] GroupTable<Rule> const& groups() const { return groups_; }
  [[nodiscard]] Device<B> const& device() const { return device_; }
  [[nodiscard]] Control<P>* control() const { return layout_.control; }
  [[nodiscard]] float const* loss_scale_ptr() const {
    return &layout_.control->progress.outcome.next_loss_scale;
  }
  [[nodiscard]] std::size_t bytes() const { return memory_.bytes(); }

 private:
  [[nodiscard]] DecideTask<P> decide_task(Number loss) const {
    return {judges_,       options_.skip_budget, loss,          layout_.control,
            layout_.rules, layout_.settings,     layout_.steps, layout_.coefficients};
  }

  template <Element Grad>
  void update(Table<Segment> const& table) const {
    auto const phase = device_.phase("keel update");
    DecidedUpdate<Rule, typename P::State, T, Grad> const op{&layout_.control->decision,
                                                             layout_.coefficients, layout_.settings,
                                                             rng_seed(state_), options_.zero_grads};
    device_.elementwise(table, op, &layout_.control->progress.summary);
  }

  void refresh(Table<Segment> const& table) {
    note_load();
    if constexpr (Layout::master_bytes(dtype_of<T>) > 0) {
      device_.elementwise(table, RefreshMasters<typename P::State, T>{}, nullptr);
    }
  }

  void locate(Fault fault, StepReport& report) const {
    Tensor const& tensor = tensors_.at_position(fault.position());
    report.tensor = tensor.name;
    report.index = fault.position() - tensor.origin;
  }

  Device<B> device_;
  TensorList tensors_;
  std::vector<Segment> segments_;
  GroupTable<Rule> groups_;
  typename P::DecisionSet judges_;
  Options options_;
  typename P::State state_;
  bool has_user_rate_ = false;
  std::int64_t loads_ = 0;
  Buffer<B> memory_;
  Layout layout_;
};

}  // namespace detail
}  // namespace keel

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <keel/math/detail/step/average.hpp>
#include <keel/train/detail/step/masters.hpp>
#include <keel/train/detail/step/parts.hpp>

// The typed parts of a step. Each wraps one kernel.
namespace keel::detail {

enum class StepKind : std::uint8_t {
  local,   ///< An optimizer's, on the model's own gradients.
  shared,  ///< The same, with one verdict for all ranks.
  summed,  ///< An engine's, on fp32 sums that were measured as they were made.
};

/// The type of a step's gradients that are not fp32.
template <StepKind Kind, Element T>
using GradOf = std::conditional_t<Kind == StepKind::summed, float, T>;

template <Backend B>
class MemoryOn final : public StateMemory {
 public:
  explicit MemoryOn(Device<B> const& device)
      : device_(device), buffer_(device, 0, Lifetime::state) {}

  void* allocate(std::size_t bytes) override {
    buffer_ = Buffer<B>(device_, bytes, Lifetime::state);
    device_.zero(buffer_.data(), bytes);
    return buffer_.data();
  }
  void upload(void* to, void const* from, std::size_t bytes) const override {
    device_.upload(to, from, bytes);
  }
  void download(void* to, void const* from, std::size_t bytes) const override {
    device_.download(to, from, bytes);
  }
  void store(void* to, void const* from, std::size_t bytes) const override {
    device_.store_bytes(to, from, bytes);
  }

 private:
  Device<B> device_;
  Buffer<B> buffer_;
};

template <Backend B, Element T>
class StatisticsOn final : public Statistics {
 public:
  explicit StatisticsOn(Device<B> const& device) : device_(device) {}

  void measure(StepLayout const& layout, GradRecord* record) const override {
    auto const phase = device_.phase("keel statistics");
    device_.template stats<T>(layout.segments.table, layout.chunks, record);
  }

 private:
  Device<B> device_;
};

template <Backend B, bool Shared, DecisionSet D, UpdateRule... Rules>
class DeciderOn final : public Decider {
 public:
  DeciderOn(Device<B> const& device, D const& policies, std::int64_t skip_budget)
      : device_(device), policies_(policies), skip_budget_(skip_budget) {}

  void decide(StepLayout const& layout, std::int64_t tensors, Number loss,
              [[maybe_unused]] SharedFacts const* facts) const override {
    auto const phase = device_.phase("keel decide");
    using Task = DecideTask<D, Rules...>;
    Task task{layout, policies_, skip_budget_, loss, {}};
    for (std::size_t i = 0; i < sizeof...(Rules); ++i) task.rules[i] = layout.rules[i].arrays;
    if constexpr (Shared) {
      device_.decide(SharedDecideTask<Task>{task, *facts}, tensors);
    } else {
      device_.decide(task, tensors);
    }
  }

 private:
  Device<B> device_;
  D policies_;
  std::int64_t skip_budget_;
};

/// Gradients are `Grad` or `float`.
template <Backend B, UpdateRule Rule, StatePolicy State, Element T, Element Grad, Outputs Writes>
class UpdaterOn final : public Updater {
 public:
  UpdaterOn(Device<B> const& device, RngSeed seed, bool zero_grads, WeightAverage average)
      : device_(device),
        seed_(seed),
        zero_grads_(zero_grads),
        average_rate_(static_cast<float>(1 - average.decay)) {}

  void update(StepLayout const& layout, Table<Segment> const& table,
              void const* coefficients) const override {
    auto const phase = device_.phase("keel update");
    DecidedUpdate<Rule, State, T, Grad> const op{
        &layout.control->decision, static_cast<typename Rule::Coefficients const*>(coefficients),
        layout.tensors, seed_, zero_grads_};
    device_.elementwise(table, with_copies(with_average(op), layout), &layout.progress->summary);
  }

 private:
  template <RowOp Op>
  [[nodiscard]] auto with_average(Op const& op) const {
    if constexpr (Writes.average) {
      return AveragingUpdate<Op>{op, average_rate_};
    } else {
      return op;
    }
  }

  template <RowOp Op>
  static auto with_copies(Op const& op, [[maybe_unused]] StepLayout const& layout) {
    if constexpr (Writes.fp8) {
      return CopyingUpdate<Op>{op, layout.fp8};
    } else {
      return op;
    }
  }

  Device<B> device_;
  RngSeed seed_;
  bool zero_grads_;
  float average_rate_;
};

template <Backend B, StatePolicy State, Element T>
class AverageStarterOn final : public AverageStarter {
 public:
  explicit AverageStarterOn(Device<B> const& device) : device_(device) {}

  void start(StepLayout const& layout, Table<Segment> const& table) const override {
    device_.elementwise(table, StartAverages<State, T>{&layout.progress->outcome.updates}, nullptr);
  }

 private:
  Device<B> device_;
};

template <Backend B, StatePolicy State, Element T>
class MasterWriterOn final : public MasterWriter {
 public:
  explicit MasterWriterOn(Device<B> const& device) : device_(device) {}

  void refresh(Table<Segment> const& table, bool only_edited) const override {
    device_.elementwise(table, RefreshMasters<State, T>{only_edited}, nullptr);
  }

 private:
  Device<B> device_;
};

template <Backend B, StatePolicy State, Element T>
class ScaleKeeperOn final : public ScaleKeeper {
 public:
  explicit ScaleKeeperOn(Device<B> const& device) : device_(device) {}

  void run(ReviewCasts const& task) const override { device_.decide(task, task.size); }
  void run(AdvanceScales const& task, std::int32_t scales) const override {
    device_.decide(task, scales);
  }
  void write_copies(StepLayout const& layout) const override {
    device_.elementwise(layout.segments.table, WriteCopies<State, T>{layout.fp8}, nullptr);
  }

 private:
  Device<B> device_;
};

template <StepKind Kind, Backend B, Element T, UpdateRule First, UpdateRule... Rules,
          StatePolicy State, DecisionSet D, Outputs Writes>
[[gnu::cold]] StepParts make_parts(
    Device<B> const& device,
    StepPolicies<T, First, RuleList<Rules...>, State, D, Writes> const& policies) {
  constexpr bool summed = Kind == StepKind::summed;
  Options const& options = policies.settings.options;
  bool const zero_grads = options.zero_grads && !summed;  // A first round overwrites the sums.

  StepParts parts;
  parts.memory = parts.make<MemoryOn<B>>(device);
  if constexpr (!summed) parts.statistics = parts.make<StatisticsOn<B, T>>(device);
  parts.decider = parts.make<DeciderOn<B, Kind != StepKind::local, D, Rules...>>(
      device, policies.decisions, options.skip_budget);
  if constexpr (!std::is_void_v<typename State::template Master<T>>)
    parts.masters = parts.make<MasterWriterOn<B, State, T>>(device);
  if constexpr (Writes.fp8) parts.scales = parts.make<ScaleKeeperOn<B, State, T>>(device);
  if constexpr (Writes.average) parts.averages = parts.make<AverageStarterOn<B, State, T>>(device);
  parts.updaters = {parts.make<UpdaterOn<B, Rules, State, T, GradOf<Kind, T>, Writes>>(
      device, rng_seed(policies.state), zero_grads,
      policies.settings.average.value_or(WeightAverage{}))...};
  return parts;
}

}  // namespace keel::detail

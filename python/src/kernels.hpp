#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <keel/core/backend.hpp>
#include <keel/math/detail/step/directions.hpp>
#include <keel/math/detail/step/tensor_norms.hpp>

#include "tasks.hpp"
#include "update.hpp"

namespace keel::python {

/// A back end with its type erased, so that all above the kernels is compiled once, and CUDA's are
/// a module of their own. Calls mean what `detail::Device`'s do. Each optimizer has one.
class Kernels {
 public:
  using Table = detail::Table<detail::Segment>;

  Kernels() = default;
  Kernels(Kernels const&) = delete;
  Kernels& operator=(Kernels const&) = delete;
  virtual ~Kernels() = default;

  /// Says where the following calls run: on so many threads, or on the stream with that handle.
  virtual void run_on(std::uintptr_t place) = 0;

  [[nodiscard]] virtual void* allocate_pinned(std::size_t bytes) const = 0;
  virtual void free_pinned(void* data, std::size_t bytes) const noexcept = 0;
  virtual void zero(void* data, std::size_t bytes) const = 0;
  virtual void copy(void* to, void const* from, std::size_t bytes) const = 0;
  virtual void upload(void* to, void const* from, std::size_t bytes) const = 0;
  virtual void download(void* to, void const* from, std::size_t bytes) const = 0;
  virtual void store_bytes(void* to, void const* from, std::size_t bytes) const = 0;
  virtual void synchronize() const = 0;

  /// The newest progress that has reached the host, or null. Call it after each step. It waits at
  /// most for the step before, and only if it must be `alike` on all ranks.
  virtual detail::Progress const* poll(detail::Progress const* progress, bool alike) = 0;

  /// False only if the host can see, without waiting, that the step is skipped.
  [[nodiscard]] virtual bool may_apply(detail::Decision const* decision) const = 0;

  virtual void measure(Table const& table, detail::GradRecord* record) const = 0;
  virtual void run(MoveArrays const& task, std::int64_t count) const = 0;
  virtual void run(FillRecord const& task) const = 0;
  virtual void run(detail::MergeTask const& task) const = 0;
  virtual void run(Verdict const& task, std::int64_t tensors) const = 0;
  virtual void run(SharedVerdict const& task, std::int64_t tensors) const = 0;
  virtual void unscale(Table const& table, Unscale const& op) const = 0;
  virtual void update(Table const& table, StateKind state, bool plain_adamw,
                      UpdateOrders const& orders, detail::ElementSummary* summary) const = 0;

  // The tensor pass.

  virtual void add_squares(Table const& table, StateKind state, UpdateOrders const& orders,
                           bool skips_replicas, detail::SquareSums* sums) const = 0;
  virtual void run(detail::PackSums const& task, std::int64_t tensors) const = 0;
  virtual void run(detail::AdaptTask<AnyRule> const& task, std::int64_t tensors) const = 0;
  virtual void write_directions(Table const& table, StateKind state,
                                UpdateOrders const& orders) const = 0;
  virtual void copy_floats(detail::Table<detail::Transfer> const& table) const = 0;
  /// Leaves all of the floats finite, or none.
  virtual void spread_faults(detail::Transfer const& floats,
                             detail::ElementSummary* scratch) const = 0;
};

template <Backend B>
class KernelsOn : public Kernels {
 public:
  explicit KernelsOn(B backend) : device_(backend) {}

  [[nodiscard]] void* allocate_pinned(std::size_t bytes) const override {
    return device_.allocate(bytes, detail::Lifetime::pinned);
  }
  void free_pinned(void* data, std::size_t bytes) const noexcept override {
    device_.deallocate(data, bytes, detail::Lifetime::pinned);
  }
  void zero(void* data, std::size_t bytes) const override { device_.zero(data, bytes); }
  void copy(void* to, void const* from, std::size_t bytes) const override {
    device_.copy(to, from, bytes);
  }
  void upload(void* to, void const* from, std::size_t bytes) const override {
    device_.upload(to, from, bytes);
  }
  void download(void* to, void const* from, std::size_t bytes) const override {
    device_.download(to, from, bytes);
  }
  void store_bytes(void* to, void const* from, std::size_t bytes) const override {
    device_.store_bytes(to, from, bytes);
  }
  void synchronize() const override { device_.synchronize(); }

  void measure(Table const& table, detail::GradRecord* record) const override {
    auto const phase = device_.phase("keel statistics");
    device_.template stats<bfloat16, half>(table, nullptr, record);
  }
  void run(MoveArrays const& task, std::int64_t count) const override {
    device_.decide(task, count);
  }
  void run(FillRecord const& task) const override { device_.decide(task, 0); }
  void run(detail::MergeTask const& task) const override {
    device_.decide(task, detail::MergeTask::parts);
  }
  void run(Verdict const& task, std::int64_t tensors) const override {
    auto const phase = device_.phase("keel decide");
    device_.decide(task, tensors);
  }
  void run(SharedVerdict const& task, std::int64_t tensors) const override {
    auto const phase = device_.phase("keel decide");
    device_.decide(task, tensors);
  }
  void unscale(Table const& table, Unscale const& op) const override {
    device_.elementwise(table, op, nullptr);
  }

  void update(Table const& table, StateKind state, bool plain_adamw, UpdateOrders const& orders,
              detail::ElementSummary* summary) const override {
    auto const phase = device_.phase("keel update");
    with_state(state, [&]<StatePolicy State>(State /*policy*/) {
      plain_adamw ? device_.elementwise(table, Update<AdamW, State>{orders}, summary)
                  : device_.elementwise(table, Update<EveryRule, State>{orders}, summary);
    });
  }

  void add_squares(Table const& table, StateKind state, UpdateOrders const& orders,
                   bool skips_replicas, detail::SquareSums* sums) const override {
    auto const phase = device_.phase("keel tensor pass");
    with_state(state, [&]<StatePolicy State>(State /*policy*/) {
      device_.add_squares(table, ReadDirections<AnyRule, State>{orders, skips_replicas}, sums);
    });
  }
  void run(detail::PackSums const& task, std::int64_t tensors) const override {
    device_.decide(task, tensors);
  }
  void run(detail::AdaptTask<AnyRule> const& task, std::int64_t tensors) const override {
    device_.decide(task, tensors);
  }
  void write_directions(Table const& table, StateKind state,
                        UpdateOrders const& orders) const override {
    auto const phase = device_.phase("keel tensor pass");
    with_state(state, [&]<StatePolicy State>(State /*policy*/) {
      using Write = detail::WriteDirections<ReadDirections<MuonRule, State>>;
      device_.elementwise(table, Write{{orders, false}}, nullptr);
    });
  }
  void copy_floats(detail::Table<detail::Transfer> const& table) const override {
    device_.elementwise(table, detail::Cast<float, float>{}, nullptr);
  }
  void spread_faults(detail::Transfer const& floats,
                     detail::ElementSummary* scratch) const override {
    auto const table = detail::table_of(floats);
    device_.zero(scratch, sizeof *scratch);
    device_.elementwise(table, detail::FindFaults{}, scratch);
    device_.elementwise(table, detail::SpreadFaults{scratch}, nullptr);
  }

 protected:
  detail::Device<B> device_;

 private:
  template <std::invocable<EditableMaster> With>
  static void with_state(StateKind state, With with) {
    if (state == StateKind::fp32) with(EditableMaster{});
    if (state == StateKind::remainder) with(RemainderState{});
    if (state == StateKind::stochastic) with(StochasticState{});
    if (state == StateKind::int8 || state == StateKind::stochastic_int8) with(EditableInt8{});
  }
};

}  // namespace keel::python

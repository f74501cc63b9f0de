#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <keel/train/detail/step/adapt.hpp>

#include "library.hpp"

namespace keel::python {

/// LAMB's and Muon's parts of a `detail::Step`, which forward to the kernels and to PyTorch.
class TensorPass final : public detail::Adapter,
                         public detail::Transformer,
                         public detail::PeerExchange {
 public:
  TensorPass(Kernels const& kernels, StateKind state, Library library)
      : kernels_(kernels), state_(state), library_(std::move(library)) {}

  void adapt(detail::StepLayout const& layout, int rule, std::int64_t tensors,
             PeerExchange const* shards) const override {
    auto const index = static_cast<std::size_t>(rule);
    kernels_.add_squares(layout.table_of_rule(index), state_,
                         orders(layout, layout.rules[index].arrays.coefficients), shards != nullptr,
                         layout.squares);
    detail::adapt_to_squares<AnyRule>(layout, rule, tensors, shards,
                                      [&](auto const& task) { kernels_.run(task, tensors); });
  }

  void write_directions(detail::StepLayout const& layout, Kernels::Table const& table,
                        void const* coefficients) const override {
    kernels_.write_directions(table, state_, orders(layout, coefficients));
  }

  void copy(detail::Table<detail::Transfer> const& table) const override {
    kernels_.copy_floats(table);
  }

  void transform(detail::StepLayout const& layout, detail::GroupSettings const& group,
                 std::size_t index, detail::Tensor const& tensor) const override {
    auto const row = std::ranges::lower_bound(layout.segments.rows, static_cast<int>(index), {},
                                              &detail::Segment::tensor);
    if (row->grads == nullptr || !kernels_.may_apply(&layout.control->decision)) return;
    detail::TransformPlan const& plan = layout.transforms;
    detail::Products<Borrowed> products(library_);
    detail::object_from<MuonRule>(group.bytes)
        .transform(products, {tensor.name, tensor.shape, plan.whole, tensor.count, plan.workspace});
    kernels_.spread_faults({{tensor.count}, plan.whole}, plan.faults);
  }

  void all_reduce(float* values, std::int64_t count) const override {
    library_.all_reduce(address_of(values), count);
  }
  void all_to_all(float const* from, float* to, std::int64_t count_each) const override {
    library_.all_to_all(address_of(from), address_of(to), count_each);
  }
  void broadcast(float* values, std::int64_t count, int root) const override {
    library_.broadcast(address_of(values), count, root);
  }

 private:
  static UpdateOrders orders(detail::StepLayout const& layout, void const* coefficients) {
    auto const* const own = static_cast<AnyRule::Coefficients const*>(coefficients);
    return {&layout.control->decision, own, layout.tensors, {}, 0};
  }

  Kernels const& kernels_;
  StateKind state_;
  Library library_;
};

}  // namespace keel::python

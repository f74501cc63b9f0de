#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <keel/cpu/detail/scalar_host.hpp>
#include <keel/math/detail/step/directions.hpp>
#include <keel/train/detail/step/adapt.hpp>
#include <keel/train/detail/step/make_parts.hpp>

// The typed parts of the tensor pass. `Read` is a rule's `ReadDirections`.
namespace keel::detail {

template <RowOp Read>
Read reader_of(StepLayout const& layout, void const* coefficients) {
  return {&layout.control->decision,
          static_cast<typename Read::rule_type::Coefficients const*>(coefficients), layout.tensors};
}

template <Backend B, RowOp Read>
class AdapterOn final : public Adapter {
 public:
  explicit AdapterOn(Device<B> const& device) : device_(device) {}

  void adapt(StepLayout const& layout, int rule, std::int64_t tensors,
             PeerExchange const* shards) const override {
    auto const phase = device_.phase("keel tensor pass");
    auto const index = static_cast<std::size_t>(rule);
    device_.add_squares(layout.table_of_rule(index),
                        reader_of<Read>(layout, layout.rules[index].arrays.coefficients),
                        layout.squares);
    adapt_to_squares<typename Read::rule_type>(
        layout, rule, tensors, shards, [&](auto const& task) { device_.decide(task, tensors); });
  }

 private:
  Device<B> device_;
};

template <Transforms Rule, Backend B>
struct ContextOf : std::type_identity<B> {};
template <Transforms Rule, Backend B>
  requires requires { typename Rule::template Context<B>; }
struct ContextOf<Rule, B> : std::type_identity<typename Rule::template Context<B>> {};

template <Backend B, RowOp Read>
class TransformerOn final : public Transformer {
  using Rule = typename Read::rule_type;
  using Context = typename ContextOf<Rule, B>::type;

  static_assert(
      requires(Rule const rule, Context& context, WholeTensor const& tensor) {
        rule.transform(context, tensor);
      },
      "keel: this rule's `apply` takes a direction, so it needs `void transform(Backend, "
      "WholeTensor const&) const` for this back end.");

 public:
  explicit TransformerOn(Device<B> const& device) : device_(device), context_(device.settings()) {}

  void write_directions(StepLayout const& layout, Table<Segment> const& table,
                        void const* coefficients) const override {
    auto const phase = device_.phase("keel tensor pass");
    device_.elementwise(table, WriteDirections<Read>{reader_of<Read>(layout, coefficients)},
                        nullptr);
  }

  void copy(Table<Transfer> const& table) const override {
    device_.elementwise(table, Cast<float, float>{}, nullptr);
  }

  void transform(StepLayout const& layout, GroupSettings const& group, std::size_t index,
                 Tensor const& tensor) const override {
    // A device's verdict is not known here, so there a skipped step's results are only dropped.
    if constexpr (std::derived_from<Device<B>, HostDevice>) {
      if (!layout.control->decision.apply || !layout.tensors[index].active) return;
    }
    auto const phase = device_.phase("keel tensor pass");
    TransformPlan const& plan = layout.transforms;
    object_from<Rule>(group.bytes)
        .transform(context_, WholeTensor{tensor.name, tensor.shape, plan.whole, tensor.count,
                                         plan.workspace});
    Table<Transfer> const result = table_of(Transfer{{tensor.count}, plan.whole});
    device_.zero(plan.faults, sizeof *plan.faults);
    device_.elementwise(result, FindFaults{}, plan.faults);
    device_.elementwise(result, SpreadFaults{plan.faults}, nullptr);
  }

 private:
  Device<B> device_;
  mutable Context context_;
};

/// Adds the parts for each `TensorRule`. `Offloaded` says that `device` is not the model's.
template <StepKind Kind, bool Offloaded, Backend B, Element T, UpdateRule First,
          UpdateRule... Rules, StatePolicy State, DecisionSet D, Outputs Writes>
[[gnu::cold]] void add_tensor_parts(
    StepParts& parts, Device<B> const& device,
    StepPolicies<T, First, RuleList<Rules...>, State, D, Writes> const& policies) {
  for (GroupSettings const& group : policies.settings.groups) {
    if (!Offloaded || !group.transforms()) continue;
    refuse(group.kind, " transforms whole tensors, which would take the host far longer than the ",
           "rest of the step; turn offload off, or use a higher ZeRO stage");
  }
  auto const add = [&]<UpdateRule Rule>(std::type_identity<Rule> /*type*/) {
    constexpr int index = RuleList<Rules...>::template index_of<Rule>;
    // An empty vector of groups names a rule that no tensor has.
    if (std::ranges::count(policies.settings.groups, index, &GroupSettings::rule) == 0) return;
    if constexpr (Adapts<Rule>) {
      using Read = ReadDirections<Rule, State, T, GradOf<Kind, T>>;
      parts.adapters[index] = parts.make<AdapterOn<B, Read>>(device);
    }
    if constexpr (Transforms<Rule> && !Offloaded) {
      using Read = ReadDirections<Rule, State, T, GradOf<Kind, T>>;
      parts.transformers[index] = parts.make<TransformerOn<B, Read>>(device);
    }
  };
  (add(std::type_identity<Rules>{}), ...);
}

}  // namespace keel::detail

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <keel/policy/recovery.hpp>
#include <keel/train/detail/step/step_layout.hpp>

#include "borrowed.hpp"

// What Python says of a run, and the tables that follow from it.
namespace keel::python {

struct Settings {
  std::variant<std::monostate, double, DynamicScale, HeadroomScale> loss_scale;
  std::optional<double> max_grad_norm;
  std::optional<SpikeGuard> spikes;
  std::optional<DivergenceGuard> divergence;
  std::optional<Rollback> rollback;
  std::int64_t skip_budget;
  StateKind state;
  std::int64_t seed;
  std::optional<ZClip> zclip;  ///< Its `max_norm` is `max_grad_norm`.
  std::optional<WeightAverage> average;

  [[nodiscard]] Policies policies() const {
    Policies all{};
    if (auto const* value = std::get_if<double>(&loss_scale)) all.scale = StaticScale{*value};
    if (auto const* policy = std::get_if<DynamicScale>(&loss_scale)) all.scale = *policy;
    if (auto const* policy = std::get_if<HeadroomScale>(&loss_scale)) all.scale = *policy;
    if (max_grad_norm) all.clip = ClipNorm{*max_grad_norm};
    if (zclip) {
      ZClip capped = *zclip;
      capped.max_norm = max_grad_norm.value_or(std::numeric_limits<double>::max());
      all.clip = capped;
    }
    all.detector = Guards({spikes.has_value(), spikes.value_or(SpikeGuard{})},
                          {divergence.has_value(), divergence.value_or(DivergenceGuard{})});
    return all;
  }

  [[nodiscard]] StochasticState stochastic() const { return {seed, RandomBits::quadratic}; }

  /// For tensors with such 16-bit weights, or with fp32 ones.
  [[nodiscard]] detail::StateFormat format(DType weights) const {
    detail::StateFormat all = policy_format(weights);
    all.has_average = average.has_value();
    return all;
  }

  [[nodiscard]] detail::StateFormat policy_format(DType weights) const {
    using detail::StateFormat;
    bool const int8 = state == StateKind::int8 || state == StateKind::stochastic_int8;
    if (int8 && weights == DType::f16) return StateFormat::of<Int8State, half, true>();
    if (state == StateKind::int8) return StateFormat::of<Int8State, bfloat16, false>();
    if (int8) return StateFormat::of<StochasticInt8State, bfloat16, false>();
    if (state == StateKind::fp32) return StateFormat::of<Fp32State, bfloat16, true>();
    if (state == StateKind::remainder) return StateFormat::of<RemainderState, bfloat16, false>();
    return StateFormat::of<StochasticState, bfloat16, false>();
  }
};

/// A parameter, as all ranks know it.
struct Tensor {
  std::string name;
  std::vector<std::int64_t> shape;
  std::size_t group;
};

/// This rank's part of a parameter that has state.
struct Shard {
  std::size_t tensor;
  DType dtype;
  std::int64_t offset;
  std::int64_t count;
  bool in_norm;  ///< False for a replica that another rank counts.
  std::uintptr_t weights;
  /// The master, each slot and its scales, and the average, of those that it has.
  std::vector<std::uintptr_t> state;
};

inline std::string group_name(std::size_t group) { return group > 0 ? detail::concat(group) : ""; }

inline detail::GroupSettings settings_of(std::size_t group, GroupRule const& rule) {
  auto const of = [&](auto const& own) {
    return detail::GroupSettings::of(group_name(group), static_cast<int>(rule.index()), own);
  };
  detail::GroupSettings settings = std::visit(of, rule);
  settings.adapts = kind_of(rule) == RuleKind::lamb;
  return settings;
}

/// A tensor with no shard is frozen, so that no rank plans to transform it.
inline Parameters<float> declare(std::vector<Tensor> const& tensors,
                                 std::vector<Shard> const& shards) {
  std::vector<bool> held(tensors.size());
  for (Shard const& shard : shards) held.at(shard.tensor) = true;
  Parameters<float> list;
  for (std::size_t i = 0; Tensor const& tensor : tensors)
    list.declare(tensor.name, tensor.shape,
                 {.frozen = !held[i++], .group = group_name(tensor.group)});
  return list;
}

/// The format of a step's snapshots, which know one kind of master.
inline detail::StateFormat format_of(std::vector<Shard> const& shards,
                                     std::vector<Tensor> const& tensors, Settings const& settings) {
  auto const fp16 = std::ranges::find(shards, DType::f16, &Shard::dtype);
  auto const bf16 = std::ranges::find(shards, DType::bf16, &Shard::dtype);
  if (fp16 == shards.end()) return settings.format(DType::bf16);
  detail::StateFormat const format = settings.format(DType::f16);
  if (bf16 != shards.end() && format.int8_slots && settings.rollback)
    detail::refuse("'", tensors.at(fp16->tensor).name, "' is fp16 and '",
                   tensors.at(bf16->tensor).name,
                   "' is bf16, but rollback of 8-bit state takes only one 16-bit type");
  return format;
}

/// Refuses shards that do not fit their tensors or the state, or that share memory.
inline std::vector<detail::Segment> segments_of(std::vector<Shard> const& shards,
                                                std::vector<Tensor> const& tensors,
                                                detail::TensorList const& list,
                                                std::vector<GroupRule> const& rules,
                                                Settings const& settings) {
  using detail::concat, detail::refuse;
  detail::RegionSet written;
  std::vector<detail::Segment> rows;
  for (Shard const& shard : shards) {
    Tensor const& tensor = tensors.at(shard.tensor);
    GroupRule const& rule = rules.at(tensor.group);
    bool const unscales = kind_of(rule) == RuleKind::unscale;
    std::int64_t const whole = list.all()[shard.tensor].count;
    if (shard.offset < 0 || shard.count > whole - shard.offset)
      refuse("'", tensor.name, "' has ", whole, " elements, but its shard ends at ",
             shard.offset + shard.count);
    detail::StateFormat const format = settings.format(shard.dtype);
    if (shard.dtype == DType::f16 &&
        (!format.has_master || format.master != DType::f32 || unscales))
      refuse("'", tensor.name, "' is fp16, which needs an fp32 master");

    detail::Segment& row = rows.emplace_back();
    row.count = shard.count;
    row.origin = list.all()[shard.tensor].origin + shard.offset;
    row.tensor = static_cast<std::int32_t>(shard.tensor);
    row.weight_type = row.grad_type = row.source_type = shard.dtype;
    row.in_norm = shard.in_norm;
    if (unscales) continue;

    auto const claim = [&](char const* what, std::uintptr_t address, std::int64_t count,
                           std::int64_t entry_bytes) {
      detail::Region const region{concat("the ", what, " of '", tensor.name, "'"),
                                  at_address(address),
                                  count,
                                  {},
                                  entry_bytes};
      region.check();
      written.insert(region);
      return at_address(address);
    };
    row.weights = claim("weight array", shard.weights, shard.count, size_of(shard.dtype));
    std::size_t next = 0;
    format.for_each_field(shard.dtype, slots_of(rule), [&](detail::StateField field) {
      field.array_of(row) = claim(field.name(), shard.state.at(next++), field.entries(shard.count),
                                  field.entry_bytes);
    });
  }
  return rows;
}

}  // namespace keel::python

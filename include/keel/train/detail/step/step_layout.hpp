#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/math/detail/step/tensor_norms.hpp>
#include <keel/policy/detail/delayed_scales.hpp>
#include <keel/train/detail/step/groups.hpp>
#include <keel/train/detail/step/transform_plan.hpp>

namespace keel::detail {

/// Where everything that a step owns lies in its one allocation.
struct StepLayout : DecideArrays {
  /// What one type of rule has to itself.
  struct ByRule {
    RuleArrays arrays{};
    PlannedTable<Segment> segments;  ///< Empty if there is only one type.
    bool placed = false;
    bool transforms = false;  ///< Its update then follows the `TransformPlan`.
  };

  PlannedTable<Segment> segments;
  ChunkStats* chunks;
  std::vector<ByRule> rules;
  ScaleTable fp8;
  SquareSums* squares = nullptr;    ///< By tensor, if a rule adapts to its tensors' norms.
  float* packed_squares = nullptr;  ///< The same as ranks add them, if the state is sharded.
  TransformPlan transforms;

  /// Also numbers the segments and points them at their masters and slots.
  [[gnu::cold]] StepLayout(Arena& arena, StepSettings const& settings, GroupTable const& groups,
                           TensorList const& list, std::vector<Segment> rows)
      : DecideArrays{arena.take<Control>(),
                     static_cast<Progress*>(arena.take_bytes(std::ssize(settings.first_progress))),
                     arena.take<TensorSettings>(std::ssize(list.all())),
                     arena.take<std::int64_t>(std::ssize(list.all()))},
        segments(arena, std::move(rows)),
        chunks(arena.take<ChunkStats>(segments.table.chunks)),
        rules(static_cast<std::size_t>(settings.rule_types)) {
    for (Tensor const& tensor : list.all()) {
      if (settings.format.takes_fp32 || tensor.options.frozen || tensor.weight_type != DType::f32)
        continue;
      refuse("'", tensor.name,
             "' is fp32 and so its own master, but the state policy uses another; make its "
             "Master<float> void");
    }
    // Field by field, so that a prefetch past the end of a small tensor serves the next.
    for (int slot = StateField::average; slot < max_slots && !settings.borrows_state; ++slot) {
      std::size_t const start = arena.used();
      for (Segment& row : segments.rows) {
        settings.format.for_each_field(
            row.weight_type, groups.of(row).slots, [&](StateField field) {
              if (field.slot == slot)
                field.array_of(row) = arena.take_bytes(field.bytes(row.count));
            });
      }
      if (arena.used() > start) arena.stagger();
    }
    take_fp8(arena, settings, list);
    for (GroupSettings const& group : groups.all()) {
      ByRule& own = rules[static_cast<std::size_t>(group.rule)];
      if (std::exchange(own.placed, true)) continue;
      own.transforms = group.transforms();
      own.arrays.settings = arena.take_bytes(std::ssize(groups.all()) * std::ssize(group.bytes));
      own.arrays.coefficients =
          arena.take_bytes(static_cast<std::int64_t>(list.all().size() * group.coefficient_bytes));
      if (rules.size() > 1) own.segments = {arena, with_rule(segments.rows, groups, group.rule)};
    }
    if (std::ranges::any_of(groups.all(), &GroupSettings::adapts)) {
      squares = arena.take<SquareSums>(std::ssize(list.all()));
      if (settings.peers.sharded)
        packed_squares = arena.take<float>(std::ssize(list.all()) * SquareSums::floats);
    }
    transforms = TransformPlan(arena, settings.peers, groups, list, segments.rows);
  }

  [[nodiscard]] Table<Segment> const& table_of_rule(std::size_t rule) const {
    return (rules.size() > 1 ? rules[rule].segments : segments).table;
  }

  static std::vector<Segment> with_rule(std::span<Segment const> rows, GroupTable const& groups,
                                        int rule) {
    std::vector<Segment> some;
    for (Segment const& row : rows)
      if (groups.of(row).rule == rule) some.push_back(row);
    return some;
  }

  static std::size_t bytes(StepSettings const& settings, GroupTable const& groups,
                           TensorList const& list, std::vector<Segment> rows) {
    Arena arena;
    static_cast<void>(StepLayout(arena, settings, groups, list, std::move(rows)));
    return arena.used();
  }

 private:
  [[gnu::cold]] void take_fp8(Arena& arena, StepSettings const& settings, TensorList const& list) {
    if (!settings.fp8) {
      for (Tensor const& tensor : list.all()) {
        if (tensor.options.fp8 != Fp8Copy::none)
          refuse("'", tensor.name, "' asks for an fp8 copy, which needs the policy keel::Fp8");
      }
      if (list.scales() == 0) return;
      refuse("the scale '", list.scaled(0).name, "' needs the policy keel::Fp8");
    }
    fp8 = {{arena.take<TensorScale>(list.scales()), arena.take<CastCounts>(list.scales())},
           arena.take<std::uint32_t>(list.scales()),
           arena.take<std::uint32_t>(list.scales() * settings.fp8->history),
           list.scales(),
           list.weight_scales(),
           *settings.fp8};
    for (Segment& row : segments.rows) {
      Tensor const& tensor = list.all()[static_cast<std::size_t>(row.tensor)];
      row.copy.scale = tensor.scale;
      if (settings.borrows_copies || tensor.options.fp8 == Fp8Copy::none) continue;
      row.copy.codes = arena.take<std::uint8_t>(row.count);
      if (tensor.options.fp8 == Fp8Copy::mxfp8)
        row.copy.block_scales = arena.take<std::uint8_t>(row.count / block_size);
    }
  }
};

/// The segment for `count` elements of a tensor from `offset` on, in the user's own arrays.
inline Segment segment_of(Tensor const& tensor, std::size_t index, std::int64_t offset,
                          std::int64_t count) {
  auto const advance = [&](void* data, DType type) -> void* {
    return data != nullptr ? static_cast<std::byte*>(data) + offset * size_of(type) : nullptr;
  };
  Segment segment;
  segment.count = count;
  segment.origin = tensor.origin + offset;
  segment.grads = advance(tensor.grads, tensor.grad_type);
  segment.weights = advance(tensor.weights, tensor.weight_type);
  segment.tensor = static_cast<std::int32_t>(index);
  segment.grad_type = segment.source_type = tensor.grad_type;
  segment.weight_type = tensor.weight_type;
  return segment;
}

/// A tensor's fp8 copy, which lies at those addresses. `scales` are all that the step keeps.
inline Fp8Weights fp8_weights_of(Tensor const& tensor, void const* codes, void const* block_scales,
                                 TensorScale const* scales) {
  if (tensor.options.fp8 == Fp8Copy::none)
    refuse("'", tensor.name, "' has no fp8 copy; ask for one with TensorOptions::fp8");
  return {static_cast<e4m3 const*>(codes), tensor.scale >= 0 ? scales + tensor.scale : nullptr,
          static_cast<e8m0 const*>(block_scales)};
}

/// Refuses a tensor for which `set_has_gradient` cannot be honoured.
inline void check_can_take_part(Tensor const& tensor, bool present) {
  if (present && !tensor.declared && tensor.grads == nullptr && tensor.count > 0)
    refuse("'", tensor.name, "' has no gradient buffer; give it one with rebind");
  if (tensor.options.frozen) refuse("'", tensor.name, "' is frozen, so it has no state");
}

/// One segment for the whole of each tensor that is not frozen.
inline std::vector<Segment> whole_segments(TensorList const& tensors) {
  std::vector<Segment> segments;
  for (std::size_t i = 0; Tensor const& tensor : tensors.all()) {
    if (tensor.declared) refuse("'", tensor.name, "' is declared, which only an Engine can hold");
    if (!tensor.options.frozen) segments.push_back(segment_of(tensor, i, 0, tensor.count));
    ++i;
  }
  return segments;
}

}  // namespace keel::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <keel/core/detail/memory.hpp>
#include <keel/math/detail/step/outer_step.hpp>
#include <keel/policy/local_steps.hpp>
#include <keel/train/detail/step/groups.hpp>

namespace keel::detail {

/// What a rank's applied steps have taken since the last meeting. All-zero bytes are empty.
struct LocalTally {
  std::int64_t last_step;
  std::int64_t updates;
  std::int64_t samples;
  std::int64_t tokens;
  double weight;
  double weighted_loss;
};

/// Where all that local steps add lies in its one allocation.
struct MeetingLayout {
  std::int64_t elements = 0;
  std::int64_t padded = 0;  ///< The length of `outer.change`, which ranks can share equally.
  OuterArrays outer{};
  std::uint8_t* is_held = nullptr;  ///< By tensor.
  LocalTally* tally = nullptr;
  GradRecord* record = nullptr;
  ElementSummary* summary = nullptr;

  MeetingLayout() = default;
  MeetingLayout(Arena& arena, LocalSteps const& plan, TensorList const& tensors,
                std::span<Segment const> segments, int world) {
    for (Segment const& segment : segments) elements += segment.count;
    padded = ceil_div(elements, world) * world;
    outer = {arena.take<float>(elements), arena.take<float>(padded),
             arena.take<float>(plan.momentum != 0 ? elements : 0)};
    is_held = arena.take<std::uint8_t>(std::ssize(tensors.all()));
    tally = arena.take<LocalTally>();
    record = arena.take<GradRecord>();
    summary = arena.take<ElementSummary>();
  }

  static std::size_t bytes(LocalSteps const& plan, TensorList const& tensors,
                           std::span<Segment const> segments, int world) {
    Arena arena;
    static_cast<void>(MeetingLayout(arena, plan, tensors, segments, world));
    return arena.used();
  }
};

/// Refuses the other policies that local steps cannot work with.
inline void check_local_steps(LocalSteps const& plan, GroupTable const& groups,
                              StateFormat const& format, bool recovers) {
  if (recovers) {
    refuse(
        "LocalSteps cannot have a recovery policy, since a rank that retried or rolled back alone "
        "would fall out of step with the others; resume from a checkpoint instead");
  }
  if (plan.average_slots && (format.int8_slots || format.slot != DType::f32)) {
    refuse("LocalSteps.average_slots needs fp32 slots, but the state policy's are ",
           format.int8_slots ? "int8" : name_of(format.slot));
  }
  for (GroupSettings const& group : groups.all()) {
    if (plan.momentum == 0 || group.slots < max_slots) continue;
    refuse("LocalSteps saves its momentum as one more slot, but the rule ", group.kind,
           " uses all ", max_slots);
  }
}

}  // namespace keel::detail

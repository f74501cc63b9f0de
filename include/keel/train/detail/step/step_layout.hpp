#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/train/detail/step/groups.hpp>

namespace keel::detail {

/// Where everything that a step owns lies in its one allocation.
template <Element T, PolicySet P>
struct StepLayout {
  using Rule = typename P::Rule;
  using Slot = typename P::State::Slot;
  static_assert(CheckWeights<typename P::State, T>::value);

  Table<Segment> table;
  TableStorage<Segment> storage;
  Control<P>* control;
  Rule* rules;
  TensorSettings* settings;
  std::int64_t* steps;
  typename Rule::Coefficients* coefficients;
  ChunkStats* chunks;

  /// Also numbers the segments and points them at their masters and slots.
  StepLayout(Arena& arena, GroupTable<Rule> const& groups, std::span<Segment> segments)
      : table(number_rows(segments)),
        storage(arena, table),
        control(arena.take<Control<P>>()),
        rules(arena.take<Rule>(std::ssize(groups.rules()))),
        settings(arena.take<TensorSettings>(std::ssize(groups.tensors()))),
        steps(arena.take<std::int64_t>(std::ssize(groups.tensors()))),
        coefficients(arena.take<typename Rule::Coefficients>(std::ssize(groups.tensors()))),
        chunks(arena.take<ChunkStats>(table.chunks)) {
    // Field by field, so that a prefetch past the end of a small tensor serves the next.
    for (Segment& segment : segments)
      segment.master = arena.take_bytes(segment.count * master_bytes(segment.weight_type));
    for (int i = 0; i < Rule::slots; ++i) {
      arena.stagger();
      for (Segment& segment : segments) {
        if (i < groups.slots_of(static_cast<std::size_t>(segment.tensor)))
          segment.slots[i] = arena.take<Slot>(segment.count);
      }
    }
  }

  static std::size_t bytes(GroupTable<Rule> const& groups, std::vector<Segment> segments) {
    Arena arena;
    static_cast<void>(StepLayout(arena, groups, segments));
    return arena.used();
  }

  /// The size of a master element, or 0 where there is none.
  static constexpr std::int64_t master_bytes(DType weights) {
    return weights == DType::f32 ? master_size<float>() : master_size<T>();
  }

 private:
  template <Element W>
  static constexpr std::int64_t master_size() {
    using Master = typename P::State::template Master<W>;
    if constexpr (std::is_void_v<Master>) {
      return 0;
    } else {
      return sizeof(Master);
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

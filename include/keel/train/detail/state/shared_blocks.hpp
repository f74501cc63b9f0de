#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <keel/train/detail/state/run_values.hpp>

namespace keel::detail {

/// A run of one tensor's full-precision weights, of one of its slots, or of its average.
struct ValueBlock {
  static constexpr std::int64_t weights = -1;

  std::size_t tensor = 0;
  std::int64_t slot = weights;
  std::int64_t offset = 0;
  std::int64_t count = 0;
};

/// Collective. Shows every rank each block of the arrays that are `wanted`, whoever holds it.
inline void for_each_shared_block(
    RunState& state, std::function<bool(std::size_t tensor, int slot)> const& wanted,
    std::function<void(ValueBlock const&, std::span<float const>)> const& take) {
  std::vector<float> values;
  // A block of no elements ends a rank's turn.
  auto const share = [&](ValueBlock block, int root) {
    if (!state.ranks_differ()) {
      state.broadcast(std::as_writable_bytes(std::span(&block, 1)), root);
      values.resize(static_cast<std::size_t>(block.count));
      state.broadcast(std::as_writable_bytes(std::span(values)), root);
    }
    if (block.count > 0) take(block, values);
    return block.count > 0;
  };
  auto const send = [&](TensorSlice const& part) {
    int const first = state.averages(part.tensor) ? StateField::average : int{ValueBlock::weights};
    for (int slot = first; slot < state.slots_of(part.tensor); ++slot) {
      if (!wanted(part.tensor, slot)) continue;
      values.resize(static_cast<std::size_t>(part.count));
      slot == ValueBlock::weights ? read_weights(state, part, values)
                                  : read_array(state, part, part.state_array(slot), values);
      share({part.tensor, slot, part.offset, part.count}, state.rank());
    }
  };
  for (int root = 0; root < state.world(); ++root) {
    if (root == state.rank())
      for (TensorSlice const& slice : state.owned()) slice.for_each_part(send);
    while (share({}, root)) {
    }
  }
}

}  // namespace keel::detail

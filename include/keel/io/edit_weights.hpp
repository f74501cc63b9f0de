#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include <keel/io/together.hpp>
#include <keel/train/detail/state/shared_blocks.hpp>
#include <keel/train/shard_io.hpp>

namespace keel {
namespace detail {

/// Runs `edit`, and refuses a value that it has written and the tensor cannot hold.
inline void edit_checked(Tensor const& tensor, std::span<float> values,
                         std::function<void(TensorInit const&)> const& edit) {
  // A frozen tensor may be a mask of infinities.
  auto const is_bad = [&](float value) {
    return saturates(value, tensor.weight_type) || (!tensor.options.frozen && !is_finite(value));
  };
  std::map<std::size_t, float> were_bad;
  for (std::size_t i = 0; i < values.size(); ++i)
    if (is_bad(values[i])) were_bad[i] = values[i];
  edit({tensor.name, tensor.shape, values});
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!is_bad(values[i]) || (were_bad.contains(i) && were_bad[i] == values[i])) continue;
    refuse("'", tensor.name, "' was given ", values[i], " at index ", i, ", which ",
           name_of(tensor.weight_type), " cannot hold");
  }
}

inline void edit_tensor(RunState& state, std::string_view name,
                        std::function<void(TensorInit const&)> const& edit) {
  state.require_values("edit_weights");
  std::size_t index = 0;
  std::vector<float> values;
  disk::together(state, [&] {
    index = state.tensors().index_of(name);
    values = host_floats(state.tensors().all()[index].count);
  });
  for_each_shared_block(
      state,
      [&](std::size_t tensor, int slot) { return tensor == index && slot == ValueBlock::weights; },
      [&](ValueBlock const& block, std::span<float const> part) {
        std::ranges::copy(part, values.begin() + block.offset);
      });
  disk::together(state, [&] { edit_checked(state.tensors().all()[index], values, edit); });
  if (!state.ranks_differ()) state.broadcast(std::as_writable_bytes(std::span(values)), 0);
  for (TensorSlice const& slice : state.slices())
    if (slice.tensor == index)
      write_weights(state, slice, slice.within(std::span<float const>(values)));
  state.finish_load(false);
}

}  // namespace detail

/// Collective, between steps. Calls `edit` with one tensor's full-precision weights on the host,
/// and stores what rank 0 leaves there. Elements that it does not change keep their bits, under any
/// strategy and storage. Slots stay as they are, and snapshots are dropped.
/// @throws std::invalid_argument for an unknown name or a value that the tensor cannot hold, and
/// std::runtime_error with the words of what `edit` throws; on every rank. Nothing changes then.
template <Checkpointable Run, std::invocable<TensorInit const&> Edit>
void edit_weights(Run& run, std::string_view name, Edit edit) {
  detail::edit_tensor(*run_state(run), name, std::ref(edit));
}

}  // namespace keel

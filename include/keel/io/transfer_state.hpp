#pragma once

// It shares the checkpoints' code: link keel::checkpoint.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <keel/io/detail/checkpoint/describe_run.hpp>
#include <keel/io/detail/checkpoint/restore.hpp>
#include <keel/io/together.hpp>
#include <keel/train/detail/state/shared_blocks.hpp>

namespace keel {
namespace detail::disk {

inline LoadedCheckpoint transfer(RunState& from, RunState& to, LoadOptions const& options) {
  if (&from.history() == &to.history()) refuse("transfer_state was given one run twice");
  if (from.rank() != to.rank() || from.world() != to.world()) {
    refuse("transfer_state needs the same ranks, but goes from rank ", from.rank(), " of ",
           from.world(), " to rank ", to.rank(), " of ", to.world());
  }
  Manifest manifest = describe_run(from, from.counters());
  manifest.models.resize(from.ranks_differ() ? static_cast<std::size_t>(from.world()) : 1);
  manifest.models[from.ranks_differ() ? static_cast<std::size_t>(from.rank()) : 0] =
      describe_model(from);
  std::unique_ptr<Match> match;
  together(to, [&] { match = std::make_unique<Match>(to, "the old run", manifest, options); });

  // By the old run's tensor.
  std::vector<std::vector<TensorSlice>> targets(match->model->tensors.size());
  auto const old_index = [&](Match::Source const& source) {
    return static_cast<std::size_t>(source.saved - match->model->tensors.data());
  };
  for (TensorSlice const& slice : match->slices)
    targets[old_index(match->sources[slice.tensor])].push_back(slice);

  Restorer restorer(to, *match);
  restorer.clear_slots();
  for_each_shared_block(
      from,
      [&](std::size_t /*tensor*/, int slot) {
        return slot == ValueBlock::weights || !options.weights_only;
      },
      [&](ValueBlock const& block, std::span<float const> values) {
        for (TensorSlice const& slice : targets[block.tensor]) {
          std::int64_t const begin = (std::max)(block.offset, slice.offset);
          std::int64_t const end =
              (std::min)(block.offset + block.count, slice.offset + slice.count);
          if (begin >= end || !match->loads(slice.tensor, static_cast<int>(block.slot))) continue;
          restorer.write(slice.part(begin - slice.offset, end - begin),
                         static_cast<int>(block.slot),
                         values.subspan(static_cast<std::size_t>(begin - block.offset),
                                        static_cast<std::size_t>(end - begin)));
        }
      });
  LoadedCheckpoint loaded = restorer.finish();
  if (!starts_new_run(options)) to.history().id = manifest.run;
  return loaded;
}

}  // namespace detail::disk

/// Collective, between steps. Does what a save of `from` and a load into `to` would, with no file:
/// the way to thaw, freeze, add or grow a tensor in the middle of a run. The two may borrow the
/// same arrays. Both are in memory at once, and each rank receives all of the state, a block at a
/// time.
/// @throws std::invalid_argument if the two have other ranks, or differ in more than the options
/// allow. Nothing changes then.
template <Checkpointable From, Checkpointable To>
LoadedCheckpoint transfer_state(From& from, To& to, LoadOptions const& options = {}) {
  auto const old_state = run_state(from);
  return detail::disk::transfer(*old_state, *run_state(to), options);
}

}  // namespace keel

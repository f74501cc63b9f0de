#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/train/detail/state/run_state.hpp>

// A snapshot is this rank's part of the trained arrays, end to end in host memory.
namespace keel::detail {

/// With `everywhere`, all ranks have these segments, and each keeps an equal part.
inline std::size_t bytes_of_snapshot(std::span<Segment const> segments, GroupTable const& groups,
                                     StateFormat const& format, bool everywhere, int rank,
                                     int world) {
  std::vector<TensorSlice> held(segments.size());
  for (std::size_t i = 0; i < held.size(); ++i) {
    held[i].tensor = static_cast<std::size_t>(segments[i].tensor);
    held[i].count = segments[i].count;
    held[i].everywhere = everywhere;
    held[i].weights.type = segments[i].weight_type;
  }
  std::int64_t bytes = 0;
  for (TensorSlice const& slice : owned_slices(held, rank, world)) {
    bytes += slice.count * size_of(slice.weights.type);
    format.for_each_field(slice.weights.type, groups.of(slice.tensor).slots,
                          [&](StateField field) { bytes += field.bytes(slice.count); });
  }
  return static_cast<std::size_t>(bytes);
}

/// Copies the slices' arrays to `bytes`, or back from there.
inline void move_slices(RunState& state, std::span<TensorSlice const> slices, std::byte* bytes,
                        bool restore) {
  for (TensorSlice const& slice : slices) {
    slice.for_each_array([&](std::span<std::byte> array) {
      restore ? state.upload(slice, array.data(), bytes, array.size())
              : state.download(slice, bytes, array.data(), array.size());
      bytes += array.size();
    });
  }
}

inline void move_snapshot(RunState& state, std::byte* bytes, bool restore) {
  move_slices(state, owned_slices(state.trained_slices(), state.rank(), state.world()), bytes,
              restore);
}

}  // namespace keel::detail

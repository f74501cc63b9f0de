#pragma once

#include <cstddef>
#include <span>

#include <keel/train/detail/state/run_state.hpp>
#include <keel/train/detail/state/slice_values.hpp>

// A run's values as floats, whatever they are stored as. `slice` may be any `part` of a slice.
namespace keel::detail {

/// The memory that one slice lies in.
struct SliceMemory {
  RunState& state;
  TensorSlice const& slice;

  void download(void* to, void const* from, std::size_t bytes) const {
    state.download(slice, to, from, bytes);
  }
  void upload(void* to, void const* from, std::size_t bytes) const {
    state.upload(slice, to, from, bytes);
  }
};

/// The weights at their full precision.
inline void read_weights(RunState& state, TensorSlice const& slice, std::span<float> values) {
  read_precise(SliceMemory{state, slice}, slice, values);
}

/// Sets master and weights. A finite value that the weights cannot hold saturates there.
inline void write_weights(RunState& state, TensorSlice const& slice,
                          std::span<float const> values) {
  write_precise(SliceMemory{state, slice}, slice, values);
}

inline void read_array(RunState& state, TensorSlice const& slice, TypedArray array,
                       std::span<float> values) {
  read_values(SliceMemory{state, slice}, array, values);
}

inline void write_array(RunState& state, TensorSlice const& slice, TypedArray array,
                        std::span<float const> values) {
  write_values(SliceMemory{state, slice}, array, values);
}

}  // namespace keel::detail

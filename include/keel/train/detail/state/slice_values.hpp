#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/math/rounding.hpp>
#include <keel/train/detail/state/tensor_slice.hpp>

// A slice's values as floats on the host, whatever they are stored as.
namespace keel::detail {

/// Copies to and from the memory that a slice lies in.
template <class M>
concept SliceMemory = requires(M const memory, void* data, std::size_t bytes) {
  memory.download(data, data, bytes);
  memory.upload(data, data, bytes);
};

template <Element T, SliceMemory Memory>
std::vector<T> download_all(Memory const& memory, TypedArray array, std::size_t count) {
  std::vector<T> stored(count);
  memory.download(stored.data(), array.data, count * sizeof(T));
  return stored;
}

template <SliceMemory Memory>
void read_values(Memory const& memory, TypedArray array, std::span<float> values) {
  if (array.type == DType::f32) {
    memory.download(values.data(), array.data, values.size_bytes());
  } else if (array.type == DType::f16) {
    std::ranges::copy(download_all<half>(memory, array, values.size()), values.begin());
  } else {
    std::ranges::copy(download_all<bfloat16>(memory, array, values.size()), values.begin());
  }
}

/// The weights at their full precision.
template <SliceMemory Memory>
void read_precise(Memory const& memory, TensorSlice const& slice, std::span<float> values) {
  if (slice.master.data == nullptr) return read_values(memory, slice.weights, values);
  if (slice.master.type == DType::f32) return read_values(memory, slice.master, values);
  auto const weights = download_all<bfloat16>(memory, slice.weights, values.size());
  auto const remainders = download_all<Remainder>(memory, slice.master, values.size());
  for (Access<Scalar> io{0}; io.index != std::ssize(values); ++io.index)
    io.store(values.data(), join_remainder(io.load(weights.data()), io.load(remainders.data())));
}

/// Whether a value is finite, but too large for `dtype`.
inline bool saturates(float value, DType dtype) {
  std::uint32_t const magnitude = magnitude_bits(value);
  return magnitude > largest_bits(dtype) && magnitude < infinity_bits;
}

/// Such a value becomes the largest that `dtype` can hold.
inline float saturated(float value, DType dtype) {
  if (!saturates(value, dtype)) return value;
  return bit_cast<float>((bit_cast<std::uint32_t>(value) & ~magnitude_mask) | largest_bits(dtype));
}

template <Element T, SliceMemory Memory>
void write_narrowed(Memory const& memory, TypedArray array, std::span<float const> values) {
  std::vector<T> stored(values.size());
  std::ranges::transform(values, stored.begin(),
                         [](float value) { return T(saturated(value, dtype_of<T>)); });
  memory.upload(array.data, stored.data(), stored.size() * sizeof(T));
}

template <SliceMemory Memory>
void write_values(Memory const& memory, TypedArray array, std::span<float const> values) {
  if (array.type == DType::f32)
    return memory.upload(array.data, values.data(), values.size_bytes());
  array.type == DType::f16 ? write_narrowed<half>(memory, array, values)
                           : write_narrowed<bfloat16>(memory, array, values);
}

/// Sets the weights as an update would, and the master, if the slice has the memory for one.
template <SliceMemory Memory>
void write_precise(Memory const& memory, TensorSlice const& slice, std::span<float const> values) {
  if (slice.weights.type != DType::bf16 || slice.master.type == DType::f32) {
    if (slice.master.data != nullptr) write_values(memory, slice.master, values);
    return write_values(memory, slice.weights, values);
  }
  std::vector<bfloat16> weights(values.size());
  std::vector<Remainder> remainders(values.size());
  for (Access<Scalar> io{0}; float const value : values) {
    if (math::is_finite(value)) {
      store_with_remainder(io, weights.data(), remainders.data(), {saturated(value, DType::bf16)});
    } else {
      io.store(weights.data(), value);
    }
    ++io.index;
  }
  memory.upload(slice.weights.data, weights.data(), values.size() * sizeof(bfloat16));
  if (slice.master.data != nullptr)
    memory.upload(slice.master.data, remainders.data(), values.size() * sizeof(Remainder));
}

/// One of a tensor's slots, or its weights at their full precision.
struct Field {
  int slot;

  static Field weights() { return {max_slots}; }
};

/// Reads a slice's part of a tensor, in pieces that need little extra memory.
template <Backend B>
void read_field(Device<B> const& device, TensorSlice const& slice, Field field,
                std::span<float> tensor) {
  slice.for_each_part([&](TensorSlice const& part) {
    auto const values = part.within(tensor);
    field.slot == Field::weights().slot
        ? read_precise(device, part, values)
        : read_values(device, part.slots[static_cast<std::size_t>(field.slot)], values);
  });
}

}  // namespace keel::detail

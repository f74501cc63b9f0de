#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/train/detail/state/int8_values.hpp>

// A slice's values as floats on the host, whatever they are stored as.
namespace keel::detail {

template <Element T, Memory M>
std::vector<T> download_all(M const& memory, TypedArray array, std::size_t count) {
  std::vector<T> stored(count);
  memory.download(stored.data(), array.data, count * sizeof(T));
  return stored;
}

template <Memory M>
std::vector<std::byte> host_copy(M const& memory, TypedArray array, std::size_t count) {
  std::vector<std::byte> bytes(array.bytes(count));
  memory.download(bytes.data(), array.data, bytes.size());
  return bytes;
}

template <Memory M>
void read_values(M const& memory, TypedArray array, std::span<float> values) {
  if (array.blocks) {
    Int8Values(memory, array, values.size()).read(values);
  } else if (array.type == DType::f32) {
    memory.download(values.data(), array.data, values.size_bytes());
  } else if (array.type == DType::f16) {
    std::ranges::copy(download_all<half>(memory, array, values.size()), values.begin());
  } else {
    std::ranges::copy(download_all<bfloat16>(memory, array, values.size()), values.begin());
  }
}

/// The weights at their full precision.
template <Memory M>
void read_precise(M const& memory, TensorSlice const& slice, std::span<float> values) {
  if (slice.master.data == nullptr) return read_values(memory, slice.weights, values);
  if (!slice.codec) return read_values(memory, slice.master, values);
  slice.codec.decode(host_copy(memory, slice.weights, values.size()).data(),
                     host_copy(memory, slice.master, values.size()).data(), values);
}

/// Narrows whole rows, which the compiler vectorises, up to the first with a value that bf16 cannot
/// hold. Returns how many values that was.
inline std::size_t narrow_rows(std::span<float const> values, std::uint16_t* to) {
  constexpr std::size_t row = 256;
  std::size_t done = 0;
  for (; values.size() - done >= row; done += row) {
    std::uint32_t borrows = 0;  // A magnitude past the limit borrows from the top bit.
    for (std::size_t i = 0; i < row; ++i) {
      auto const bits = std::bit_cast<std::uint32_t>(values[done + i]);
      borrows |= largest_bits(DType::bf16) - (bits & magnitude_mask);
      to[done + i] = static_cast<std::uint16_t>(round_shift(bits, 16));
    }
    if (borrows > magnitude_mask) break;
  }
  return done;
}

template <Element T, Memory M>
void write_narrowed(M const& memory, TypedArray array, std::span<float const> values) {
  // g++ zeroes a vector of T one element at a time, which takes longer than narrowing.
  std::vector<std::uint16_t> stored(values.size());
  std::size_t done = 0;
  if constexpr (std::same_as<T, bfloat16>) done = narrow_rows(values, stored.data());
  std::ranges::transform(values.subspan(done), stored.data() + done,
                         [](float value) { return T(saturated(value, dtype_of<T>)).bits; });
  memory.upload(array.data, stored.data(), stored.size() * sizeof(T));
}

template <Memory M>
void write_values(M const& memory, TypedArray array, std::span<float const> values) {
  if (array.blocks) return Int8Values(memory, array, values.size()).write(memory, values);
  if (array.type == DType::f32)
    return memory.upload(array.data, values.data(), values.size_bytes());
  array.type == DType::f16 ? write_narrowed<half>(memory, array, values)
                           : write_narrowed<bfloat16>(memory, array, values);
}

/// Sets the weights as an update would, and the master, if the slice has the memory for one. An
/// average starts again from them.
template <Memory M>
void write_precise(M const& memory, TensorSlice const& slice, std::span<float const> values) {
  if (slice.average.data != nullptr) write_values(memory, slice.average, values);
  if (!slice.codec) {
    if (slice.master.data != nullptr) write_values(memory, slice.master, values);
    return write_values(memory, slice.weights, values);
  }
  std::vector<std::byte> weights(slice.weights.bytes(values.size()));
  std::vector<std::byte> master(slice.master.bytes(values.size()));
  slice.codec.encode(values, weights.data(), master.data());
  memory.upload(slice.weights.data, weights.data(), weights.size());
  if (slice.master.data != nullptr) memory.upload(slice.master.data, master.data(), master.size());
}

/// One of a tensor's slots, its weights at their full precision, or their average.
struct Field {
  int slot;

  static Field weights() { return {max_slots}; }
  static Field average() { return {StateField::average}; }
};

/// Reads a slice's part of a tensor, in pieces that need little extra memory.
template <Memory M>
void read_field(M const& device, TensorSlice const& slice, Field field, std::span<float> tensor) {
  slice.for_each_part([&](TensorSlice const& part) {
    auto const values = part.within(tensor);
    field.slot == Field::weights().slot ? read_precise(device, part, values)
                                        : read_values(device, part.state_array(field.slot), values);
  });
}

}  // namespace keel::detail

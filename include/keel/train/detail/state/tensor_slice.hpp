#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/math/detail/step/state_format.hpp>
#include <keel/policy/detail/kinds.hpp>

namespace keel::detail {

/// An array of a slice. `data` is null where the slice has none.
struct TypedArray {
  void* data = nullptr;
  DType type = DType::f32;

  [[nodiscard]] std::size_t bytes(std::size_t count) const {
    return count * static_cast<std::size_t>(size_of(type));
  }
};

/// A run of one tensor's elements that this rank holds, with all the state that goes with them.
struct TensorSlice {
  std::size_t tensor = 0;
  std::int64_t offset = 0;  ///< In the tensor.
  std::int64_t count = 0;
  bool everywhere = false;  ///< Every rank holds the same, and lists it in the same order.
  bool on_host = false;     ///< In host memory, whatever the back end.
  TypedArray weights;
  TypedArray master;
  std::array<TypedArray, max_slots> slots;
  MasterCodec codec;  ///< Set if a weight and its master make up the value together.

  /// Its elements [first, first + length).
  [[nodiscard]] TensorSlice part(std::int64_t first, std::int64_t length) const {
    TensorSlice cut = *this;
    cut.offset += first;
    cut.count = length;
    cut.for_each_array([&](TypedArray& array) {
      array.data = static_cast<std::byte*>(array.data) + first * size_of(array.type);
    });
    return cut;
  }

  /// Its elements among those of the whole tensor.
  template <std::floating_point Value>
  [[nodiscard]] std::span<Value> within(std::span<Value> whole) const {
    return whole.subspan(static_cast<std::size_t>(offset), static_cast<std::size_t>(count));
  }

  /// Visits it in parts that are small enough to copy through the cache.
  template <std::invocable<TensorSlice const&> Visit>
  void for_each_part(Visit visit) const {
    constexpr std::int64_t length = 1 << 16;
    for (std::int64_t first = 0; first < count; first += length)
      visit(part(first, least(length, count - first)));
  }

  template <std::invocable<TypedArray&> Visit>
  void for_each_array(Visit visit) {
    for (TypedArray* array : {&weights, &master})
      if (array->data != nullptr) visit(*array);
    for (TypedArray& array : slots)
      if (array.data != nullptr) visit(array);
  }
};

/// The slices that `rank` answers for: its own, and an equal part of those that all ranks hold.
/// Over all ranks they cover each element once.
inline std::vector<TensorSlice> owned_slices(std::span<TensorSlice const> held, int rank,
                                             int world) {
  std::int64_t common = 0;
  for (TensorSlice const& slice : held) common += slice.everywhere ? slice.count : 0;
  std::int64_t const each = ceil_div(common, world);
  std::vector<TensorSlice> owned;
  std::int64_t start = 0;
  for (TensorSlice const& slice : held) {
    if (!slice.everywhere) {
      owned.push_back(slice);
      continue;
    }
    std::int64_t const first = greatest(rank * each, start);
    std::int64_t const last = least((rank + 1) * each, start + slice.count);
    if (first < last) owned.push_back(slice.part(first - start, last - first));
    start += slice.count;
  }
  return owned;
}

inline TensorSlice slice_of(Segment const& segment, TensorList const& tensors,
                            StateFormat const& format) {
  TensorSlice slice;
  slice.tensor = static_cast<std::size_t>(segment.tensor);
  Tensor const& tensor = tensors.all()[slice.tensor];
  slice.offset = segment.origin - tensor.origin;
  slice.count = segment.count;
  slice.weights = {segment.weights, segment.weight_type};
  if (!tensor.options.frozen && segment.weight_type != DType::f32) {
    slice.master = {segment.master, format.master};
    slice.codec = format.codec;
  }
  for (std::size_t i = 0; i < max_slots; ++i) slice.slots[i] = {segment.slots[i], format.slot};
  return slice;
}

}  // namespace keel::detail

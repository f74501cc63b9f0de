#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/policy/detail/resolve.hpp>

namespace keel::detail {

/// An array of a slice. `data` is null where the slice has none.
struct TypedArray {
  void* data = nullptr;
  DType type = DType::f32;
};

/// A run of one tensor's elements that this rank holds, with all the state that goes with them.
struct TensorSlice {
  std::size_t tensor = 0;
  std::int64_t offset = 0;  ///< In the tensor.
  std::int64_t count = 0;
  bool everywhere = false;  ///< Every rank holds the same, and lists it in the same order.
  bool on_host = false;     ///< In host memory, whatever the back end.
  TypedArray weights;
  TypedArray master;  ///< fp32 for a full copy, and bf16 for remainders.
  std::array<TypedArray, max_slots> slots;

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

/// The slice of a segment whose arrays are those of a step on `P`.
template <PolicySet P>
TensorSlice slice_of(Segment const& segment, TensorList const& tensors) {
  using State = typename P::State;
  bool const remainders = std::same_as<typename State::template Master<bfloat16>, Remainder> &&
                          !tensors.all()[static_cast<std::size_t>(segment.tensor)].options.frozen;
  TensorSlice slice;
  slice.tensor = static_cast<std::size_t>(segment.tensor);
  slice.offset = segment.origin - tensors.all()[slice.tensor].origin;
  slice.count = segment.count;
  slice.weights = {segment.weights, segment.weight_type};
  slice.master = {segment.master, remainders ? dtype_of<Remainder> : DType::f32};
  for (std::size_t i = 0; i < max_slots; ++i)
    slice.slots[i] = {segment.slots[i], dtype_of<typename State::Slot>};
  return slice;
}

}  // namespace keel::detail

#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/math/detail/step/slots.hpp>
#include <keel/math/detail/step/state_format.hpp>
#include <keel/policy/detail/kinds.hpp>

namespace keel::detail {

/// What the codes of an 8-bit slot need to be read.
struct Int8Blocks {
  std::uint16_t* scales = nullptr;  ///< The segment's. Null for any other array.
  Int8Code code = {};
  std::int64_t first = 0;  ///< The place in the segment of the array's first code.
  std::int64_t size = 0;   ///< Of the segment.

  explicit operator bool() const { return scales != nullptr; }
};

/// An array of a slice. `data` is null where the slice has none.
struct TypedArray {
  void* data = nullptr;
  DType type = DType::f32;  ///< It holds each of the values exactly.
  Int8Blocks blocks = {};

  [[nodiscard]] std::size_t bytes(std::size_t count) const {
    return blocks ? count : count * static_cast<std::size_t>(size_of(type));
  }

  void advance(std::int64_t count) {
    if (data == nullptr) return;
    data = static_cast<std::byte*>(data) + bytes(static_cast<std::size_t>(count));
    blocks.first += count;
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
  TypedArray average = {};

  /// A slot, or `StateField::average`.
  [[nodiscard]] TypedArray const& state_array(int slot) const {
    return slot == StateField::average ? average : slots[static_cast<std::size_t>(slot)];
  }

  /// Its elements [first, first + length).
  [[nodiscard]] TensorSlice part(std::int64_t first, std::int64_t length) const {
    TensorSlice cut = *this;
    cut.offset += first;
    cut.count = length;
    cut.weights.advance(first);
    cut.master.advance(first);
    cut.average.advance(first);
    for (TypedArray& slot : cut.slots) slot.advance(first);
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

  /// Visits all its bytes. It must hold whole blocks.
  template <std::invocable<std::span<std::byte>> Visit>
  void for_each_array(Visit visit) const {
    auto const size = static_cast<std::size_t>(count);
    auto const show = [&](TypedArray const& array) {
      if (array.data == nullptr) return;
      visit({static_cast<std::byte*>(array.data), array.bytes(size)});
      if (!array.blocks) return;
      visit(
          std::as_writable_bytes(std::span(array.blocks.scales + array.blocks.first / block_size,
                                           static_cast<std::size_t>(ceil_div(count, block_size)))));
    };
    show(weights);
    show(master);
    for (TypedArray const& slot : slots) show(slot);
    show(average);
  }
};

/// The slices that `rank` answers for: its own, and an equal part of those that all ranks hold.
/// Over all ranks they cover each element once, and they are cut between blocks.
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
    auto const cut_before = [&](int part) {
      auto const inside = greatest<std::int64_t>(part * each - start, 0);
      return least(ceil_div(inside, block_size) * block_size, slice.count);
    };
    if (std::int64_t const first = cut_before(rank); first < cut_before(rank + 1))
      owned.push_back(slice.part(first, cut_before(rank + 1) - first));
    start += slice.count;
  }
  return owned;
}

inline TensorSlice slice_of(Segment const& segment, TensorList const& tensors,
                            StateFormat const& format, unsigned second_moments) {
  TensorSlice slice;
  slice.tensor = static_cast<std::size_t>(segment.tensor);
  Tensor const& tensor = tensors.all()[slice.tensor];
  slice.offset = segment.origin - tensor.origin;
  slice.count = segment.count;
  slice.weights = {segment.weights, segment.weight_type};
  slice.average = {segment.average};
  if (!tensor.options.frozen && segment.weight_type != DType::f32) {
    slice.master = {segment.master, format.master};
    slice.codec = format.codec;
  }
  for (std::size_t i = 0; i < max_slots; ++i) {
    slice.slots[i] = {segment.slots[i],
                      format.slot,
                      {static_cast<std::uint16_t*>(segment.slot_scales[i]),
                       {(second_moments >> i & 1U) != 0},
                       0,
                       segment.count}};
  }
  return slice;
}

}  // namespace keel::detail

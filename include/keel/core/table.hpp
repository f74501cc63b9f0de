#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <keel/core/element.hpp>

namespace keel {

/// The most state values that an update rule can keep for each element.
inline constexpr int max_slots = 4;

namespace detail {

/// Work is cut into chunks of this many elements, counted from each tensor's own start. Sums are
/// rounded only inside a chunk, so this number is part of every norm's bits.
inline constexpr std::int64_t chunk_size = 4096;

/// The elements that share a scale in 8-bit state, and in MXFP8. Blocks too are counted from each
/// tensor's start, so none crosses a chunk.
inline constexpr int block_size = 32;

/// The most elements in one call or one model: what `ExactSum` holds at one term a chunk.
inline constexpr std::int64_t max_elements = std::int64_t{1} << 43;

/// A run of elements, and its place in a table of runs.
struct Extent {
  std::int64_t count = 0;
  std::int64_t first_chunk = 0;
  std::int64_t first_element = 0;
};

template <class R>
concept Row = std::derived_from<R, Extent> && std::is_trivially_copyable_v<R>;

/// Where an update writes a segment's weights once more, as `e4m3`.
struct CopyArrays {
  std::uint8_t* codes = nullptr;         ///< Null if it does not.
  std::uint8_t* block_scales = nullptr;  ///< MXFP8's.
  std::int32_t scale = -1;               ///< Otherwise the number of the tensor's one scale.
};

/// The part of one tensor that a step works on. It starts on a chunk boundary of that tensor.
/// Aligned so that a GPU reads it in few loads.
struct alignas(16) Segment : Extent {
  std::int64_t origin = 0;  ///< Position of its first element among all tensors' elements.
  void* grads = nullptr;    ///< Null while the tensor has no gradient.
  void* weights = nullptr;
  void* master = nullptr;
  void* slots[max_slots] = {};
  std::int32_t tensor = 0;
  DType grad_type = DType::f32;
  DType weight_type = DType::f32;
  DType source_type = DType::f32;  ///< Of the model's gradients, if `grads` is an fp32 sum of them.
  bool in_norm = true;             ///< False for a replica that another rank counts.
  void* slot_scales[max_slots] = {};  ///< Of 8-bit slots.
  CopyArrays copy;
  void* average = nullptr;     ///< In fp32, under `WeightAverage`.
  float* direction = nullptr;  ///< Where a rule's `transform` takes it from, and leaves it.
};

/// The segment through which statistics read a lone array.
template <Element T>
Segment segment_to_measure(T const* values, std::int64_t count) {
  Segment segment;
  segment.count = count;
  segment.grads = const_cast<T*>(values);  // Statistics only read it.
  segment.grad_type = segment.source_type = dtype_of<T>;
  return segment;
}

/// A destination and a source of equal length.
struct Transfer : Extent {
  void* to = nullptr;
  void const* from = nullptr;
};

/// Rows as a kernel sees them, in the back end's memory. A single row may travel by value instead,
/// so that a call on one flat buffer allocates nothing.
template <Row R>
struct Table {
  R const* rows = nullptr;
  std::int32_t const* chunk_rows = nullptr;  ///< The row of each chunk.
  std::int64_t size = 0;
  std::int64_t chunks = 0;
  std::int64_t elements = 0;
  R only = {};

  [[nodiscard]] KEEL_HD KEEL_INLINE R row_of_chunk(std::int64_t chunk) const {
    if (rows == nullptr) return only;
    return rows[chunk_rows[chunk]];
  }

  /// For a table in the host's memory.
  [[nodiscard]] std::span<R const> host_rows() const {
    return {rows != nullptr ? rows : &only, static_cast<std::size_t>(size)};
  }
};

/// Numbers the rows' chunks and elements, and returns a table with the totals but no rows yet.
template <Row R>
Table<R> number_rows(std::span<R> rows) {
  Table<R> table;
  for (R& row : rows) {
    row.first_chunk = table.chunks;
    row.first_element = table.elements;
    table.chunks += ceil_div(row.count, chunk_size);
    table.elements += row.count;
    ++table.size;
  }
  return table;
}

template <Row R>
Table<R> table_of(R row) {
  Table<R> table = number_rows(std::span<R>(&row, 1));
  table.only = row;
  return table;
}

}  // namespace detail
}  // namespace keel

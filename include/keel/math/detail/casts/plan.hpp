#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>

#include <keel/core/quantized.hpp>
#include <keel/math/detail/casts/scalings.hpp>

// A cast's arrays and settings, as they reach a back end.
namespace keel::detail {

/// Where the scale of each row's each block lies.
struct ScaleGrid {
  enum class Order : std::uint8_t {
    by_row,
    by_block,  ///< cuBLASLt's fp32 scales: the rows of one block together, padded to four.
    tiled,     ///< Its one-byte scales: tiles of 128 rows by 4 blocks.
  };

  std::int64_t rows = 0;  ///< With the padding, as are the blocks.
  std::int64_t blocks = 0;
  Order order = Order::by_row;

  template <Scaling S>
  static constexpr ScaleGrid of(MatrixShape shape, ScaleLayout layout) {
    if constexpr (S::block == 0) {
      return {shape.rows, HasScales<S> ? 1 : 0};
    } else {
      std::int64_t const blocks = ceil_div(shape.cols, S::block);
      if (layout == ScaleLayout::row_major) return {shape.rows, blocks};
      if (sizeof(typename S::Stored) > 1)
        return {ceil_div(shape.rows, 4) * 4, blocks, Order::by_block};
      return {ceil_div(shape.rows, 128) * 128, ceil_div(blocks, 4) * 4, Order::tiled};
    }
  }

  [[nodiscard]] KEEL_HD constexpr std::int64_t count() const { return rows * blocks; }

  [[nodiscard]] KEEL_HD KEEL_INLINE std::int64_t at(std::int64_t row, std::int64_t block) const {
    if (order == Order::by_row) return row * blocks + block;
    if (order == Order::by_block) return block * rows + row;
    return ((row & ~127) * blocks + (block & ~3) * 128) +
           (16 * (row & 31) + 4 * (row >> 5 & 3) + (block & 3));
  }

  /// The distance from a row's scale to the next row's, within 32 rows.
  [[nodiscard]] KEEL_HD KEEL_INLINE std::int64_t row_step() const {
    if (order == Order::by_row) return blocks;
    return order == Order::by_block ? 1 : 16;
  }
};

/// One quantized matrix. It has no codes if a cast is not to write it.
struct CodedMatrix {
  std::uint8_t* codes = nullptr;
  void* scales = nullptr;
  MatrixShape shape = {};
  std::int64_t row_bytes = 0;
  ScaleGrid grid = {};

  template <HasScales S>
  [[nodiscard]] KEEL_HD KEEL_INLINE std::uint32_t scale(std::int64_t index) const {
    if constexpr (std::same_as<typename S::Stored, float>) {
      return load_bits(static_cast<float const*>(scales) + index);
    } else {
      return static_cast<std::uint8_t const*>(scales)[index];
    }
  }

  template <HasScales S>
  KEEL_HD KEEL_INLINE void set_scale(std::int64_t index, std::uint32_t stored) const {
    if constexpr (std::same_as<typename S::Stored, float>) {
      static_cast<float*>(scales)[index] = bit_cast<float>(stored);
    } else {
      static_cast<std::uint8_t*>(scales)[index] = static_cast<std::uint8_t>(stored);
    }
  }
};

/// One call of `quantize`. A matrix whose rows make no difference comes as one long row.
template <Element T>
struct CastPlan {
  T const* from;
  CodedMatrix straight;  ///< Its shape is the source's, even if it is not written.
  CodedMatrix transposed;
  TensorScale const* tensor;  ///< Null for a scaling with none.
  CastCounts* counts[2];      ///< The scale's and the caller's. Either may be null.
  RoundingRng rng;
  bool stochastic;
  bool floor;

  [[nodiscard]] KEEL_HD bool counting() const {
    return counts[0] != nullptr || counts[1] != nullptr;
  }

  KEEL_HD KEEL_INLINE void add(CastCounts const& found) const {
    if (counts[0] != nullptr) counts[0]->template merge<AtomicCombine>(found);
    if (counts[1] != nullptr) counts[1]->template merge<AtomicCombine>(found);
  }

  /// The elements that are rounded. Under one scale, two copies share their codes.
  template <Scaling S>
  [[nodiscard]] KEEL_HD std::uint64_t rounded() const {
    bool const twice = HasScales<S> && straight.codes != nullptr && transposed.codes != nullptr;
    return static_cast<std::uint64_t>(straight.shape.rows * straight.shape.cols * (twice ? 2 : 1));
  }
};

template <Scaling S>
KEEL_HD KEEL_INLINE ScaleSettings scale_settings(TensorScale const* tensor, bool floor = false) {
  if constexpr (HasTensorScale<S>) {
    return {tensor->scale, tensor->inverse, false};
  } else {
    return {1, 1, floor};
  }
}

/// Moves one row-major scale to its place in another grid.
struct MoveScale {
  std::uint8_t* to;
  std::uint8_t const* from;
  ScaleGrid to_grid;
  ScaleGrid from_grid;

  /// For each index below `to_grid.count()`, taken by rows.
  KEEL_HD KEEL_INLINE void operator()(std::int64_t row, std::int64_t block) const {
    bool const inside = row < from_grid.rows && block < from_grid.blocks;
    to[to_grid.at(row, block)] = inside ? from[from_grid.at(row, block)] : std::uint8_t{0};
  }
};

/// A back end's loops for casts. Each specialises it, with these static members. No matrix is
/// empty, and the first parameter is the `Device`.
///
///   measure<S>(scale, from, count)          sets a tensor's scale from its finite values
///   quantize<S>(plan)
///   dequantize<S>(to, from, tensor)
///   transpose(to, from, shape)              of bytes
///   move_scales(move)
template <class B>
struct CastLoop;

}  // namespace keel::detail

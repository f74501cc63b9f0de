#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <keel/cpu/detail/casts/patch.hpp>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#include <emmintrin.h>
#elif defined(__aarch64__) && !defined(__CUDA_ARCH__)
#include <arm_neon.h>
#endif

namespace keel::detail {

/// 16 bytes of items of `Size` bytes, in the registers that every processor of its kind has.
template <std::size_t Size>
struct ItemRow {
  static constexpr std::size_t items = 16 / Size;

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  __m128i all;

  /// The items of `a` and `b` in turn.
  KEEL_INLINE static void interleave(ItemRow a, ItemRow b, ItemRow* to) {
    if constexpr (Size == 1) {
      to[0] = {_mm_unpacklo_epi8(a.all, b.all)};
      to[1] = {_mm_unpackhi_epi8(a.all, b.all)};
    } else if constexpr (Size == 2) {
      to[0] = {_mm_unpacklo_epi16(a.all, b.all)};
      to[1] = {_mm_unpackhi_epi16(a.all, b.all)};
    } else {
      to[0] = {_mm_unpacklo_epi32(a.all, b.all)};
      to[1] = {_mm_unpackhi_epi32(a.all, b.all)};
    }
  }
#elif defined(__aarch64__) && !defined(__CUDA_ARCH__)
  uint8x16_t all;

  KEEL_INLINE static void interleave(ItemRow a, ItemRow b, ItemRow* to) {
    auto const put = [&](auto const& both) { std::memcpy(to, &both, sizeof both); };
    if constexpr (Size == 1) {
      put(vzipq_u8(a.all, b.all));
    } else if constexpr (Size == 2) {
      put(vzipq_u16(vreinterpretq_u16_u8(a.all), vreinterpretq_u16_u8(b.all)));
    } else {
      put(vzipq_u32(vreinterpretq_u32_u8(a.all), vreinterpretq_u32_u8(b.all)));
    }
  }
#else
  std::uint8_t all[16];

  static void interleave(ItemRow a, ItemRow b, ItemRow* to) {
    for (std::size_t i = 0; i < 2 * items; ++i)
      std::memcpy(to[i / items].all + i % items * Size, (i % 2 ? b : a).all + i / 2 * Size, Size);
  }
#endif
};

/// Transposes a square of 16 bytes a side, by as many perfect shuffles as its index has bits.
template <std::copyable T>
KEEL_INLINE void transpose_square(T* to, std::int64_t to_stride, T const* from,
                                  std::int64_t from_stride) {
  using Row = ItemRow<sizeof(T)>;
  constexpr int half_side = Row::items / 2;
  Row rows[2 * half_side];
  KEEL_DETAIL_UNROLL
  for (int i = 0; i < half_side; ++i) {
    std::memcpy(&rows[i], from + i * from_stride, sizeof(Row));
    std::memcpy(&rows[i + half_side], from + (i + half_side) * from_stride, sizeof(Row));
  }
  KEEL_DETAIL_UNROLL
  for (int done = 1; done <= half_side; done *= 2) {
    Row next[2 * half_side];
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < half_side; ++i) Row::interleave(rows[i], rows[i + half_side], &next[2 * i]);
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < half_side; ++i) {
      rows[i] = next[i];
      rows[i + half_side] = next[i + half_side];
    }
  }
  KEEL_DETAIL_UNROLL
  for (int i = 0; i < half_side; ++i) {
    std::memcpy(to + i * to_stride, &rows[i], sizeof(Row));
    std::memcpy(to + (i + half_side) * to_stride, &rows[i + half_side], sizeof(Row));
  }
}

/// For a part of a matrix that fits the second-level cache. `shape` is the source's.
template <std::copyable T>
void transpose_items(T* to, std::int64_t to_stride, T const* from, std::int64_t from_stride,
                     MatrixShape shape) {
  constexpr std::int64_t side = ItemRow<sizeof(T)>::items;
  std::int64_t const rows = shape.rows / side * side;
  std::int64_t const cols = shape.cols / side * side;
  constexpr std::int64_t size = sizeof(T);
  for (std::int64_t row = 0; row < rows; row += side) {
    for (std::int64_t i = row; i < row + side; ++i)
      prefetch_row(from + i * from_stride, 2 * rows_ahead * from_stride * size, cols * size);
    for (std::int64_t col = 0; col < cols; col += side)
      transpose_square(to + col * to_stride + row, to_stride, from + row * from_stride + col,
                       from_stride);
  }
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    for (std::int64_t col = row < rows ? cols : 0; col < shape.cols; ++col)
      std::memcpy(to + col * to_stride + row, from + row * from_stride + col, sizeof(T));
  }
}

}  // namespace keel::detail

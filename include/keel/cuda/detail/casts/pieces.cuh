#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <keel/core/quantized.hpp>
#include <keel/cuda/detail/casts/tuning.cuh>
#include <keel/cuda/detail/pack.cuh>

// A piece is 16 neighbours in a row: NVFP4's block, and one pack of fp8 codes. A thread holds four.
namespace keel::detail {

inline constexpr int piece_size = 16;
inline constexpr int held_pieces = 4;

/// A piece as it lies in memory, so that nothing waits for a load until its value is used.
template <int Bytes>
struct CastPiece {
  static constexpr int words = Bytes / 4;
  std::uint32_t word[words];
};

template <std::copyable T>
using PieceOf = CastPiece<piece_size * sizeof(T)>;

/// Where a thread's pieces lie in a matrix: one below the other, or `col_step` apart in one row.
struct PiecePlaces {
  std::int64_t row;
  std::int64_t col;
  int col_step;  ///< 0 if they are one below the other.
  int present;   ///< How many of them start inside the matrix.
  int left;      ///< The columns from `col` on, as far as they matter.

  __device__ KEEL_INLINE PiecePlaces(MatrixShape shape, std::int64_t first_row,
                                     std::int64_t first_col, int step)
      : row(first_row), col(first_col), col_step(step), present(0), left(0) {
    if (row >= shape.rows || col >= shape.cols) return;
    left = static_cast<int>(least<std::int64_t>(shape.cols - col, 1 << 30));
    present = step == 0 ? static_cast<int>(least<std::int64_t>(shape.rows - row, held_pieces))
                        : 1 + (left > step) + (left > 2 * step) + (left > 3 * step);
  }

  /// The elements of a piece that are inside.
  [[nodiscard]] __device__ KEEL_INLINE int length(int k, int size = piece_size) const {
    return k < present ? least(left - k * col_step, size) : 0;
  }

  /// Whether each is all inside or all outside.
  [[nodiscard]] __device__ KEEL_INLINE bool none_cut(int size = piece_size) const {
    return left % size == 0 || left >= (held_pieces - 1) * col_step + size;
  }
};

/// The bytes of a thread's pieces.
template <class Byte>
struct PieceBytes {
  Byte* first;
  std::int64_t step;

  /// In an array with `Bits` for each element.
  template <int Bits>
  __device__ KEEL_INLINE static PieceBytes of(Byte* array, std::int64_t row_bytes, PiecePlaces at) {
    return {array + at.row * row_bytes + (at.col * Bits >> 3),
            at.col_step == 0 ? row_bytes : at.col_step * Bits >> 3};
  }

  [[nodiscard]] __device__ KEEL_INLINE Byte* operator[](int k) const { return first + k * step; }

  [[nodiscard]] __device__ KEEL_INLINE bool aligned(unsigned bytes) const {
    return static_cast<unsigned>(reinterpret_cast<std::intptr_t>(first) | step) % bytes == 0;
  }
};

// Ragged and unaligned pieces are out of line, or they would be most of every kernel's code.

/// What is past `count` items reads as zero.
template <int Bytes, std::unsigned_integral Item>
__device__ __noinline__ CastPiece<Bytes> load_ragged(Item const* from, int count) {
  constexpr int per_word = 4 / sizeof(Item);
  CastPiece<Bytes> piece{};
#pragma unroll
  for (int i = 0; i < per_word * piece.words; ++i) {
    if (i < count)
      piece.word[i / per_word] |= std::uint32_t{from[i]} << (i % per_word * 32 / per_word);
  }
  return piece;
}

template <int Bytes, std::unsigned_integral Item>
__device__ __noinline__ void store_ragged(Item* to, int count, CastPiece<Bytes> piece) {
  constexpr int per_word = 4 / sizeof(Item);
#pragma unroll
  for (int i = 0; i < per_word * piece.words; ++i) {
    if (i < count)
      to[i] = static_cast<Item>(piece.word[i / per_word] >> (i % per_word * 32 / per_word));
  }
}

template <std::size_t Size>
using WordOfSize = std::conditional_t<Size == 1, std::uint8_t,
                                      std::conditional_t<Size == 2, std::uint16_t, std::uint32_t>>;

/// Starts all of a thread's loads. What is outside the matrix reads as zero.
template <std::copyable T>
__device__ KEEL_INLINE void load_pieces(PieceOf<T> (&pieces)[held_pieces], T const* matrix,
                                        std::int64_t cols, PiecePlaces at) {
  constexpr int size = sizeof(T);
  auto const from = PieceBytes<std::uint8_t const>::of<8 * size>(
      reinterpret_cast<std::uint8_t const*>(matrix), cols * size, at);
  if (from.aligned(pack_bytes) && at.none_cut()) {
#pragma unroll
    for (int k = 0; k < held_pieces; ++k) {
      uint4 packs[size] = {};
#pragma unroll
      for (int i = 0; i < size; ++i)
        if (k < at.present) packs[i] = load_pack<CastTuning::loads>(from[k] + i * pack_bytes);
      pieces[k] = bit_cast<PieceOf<T>>(packs);
    }
  } else {
#pragma unroll
    for (int k = 0; k < held_pieces; ++k) {
      pieces[k] = load_ragged<piece_size * size>(reinterpret_cast<WordOfSize<size> const*>(from[k]),
                                                 at.length(k));
    }
  }
}

/// Stores a thread's pieces of codes, which have 16 bytes each for fp8 and 8 for fp4.
template <int Bytes>
struct CodeStores {
  PiecePlaces at;
  PieceBytes<std::uint8_t> to;
  bool whole;

  __device__ KEEL_INLINE CodeStores(std::uint8_t* codes, std::int64_t row_bytes, PiecePlaces places)
      : at(places),
        to(PieceBytes<std::uint8_t>::of<Bytes / 2>(codes, row_bytes, at)),
        whole(to.aligned(Bytes) && at.none_cut()) {}

  __device__ KEEL_INLINE void operator()(int k, CastPiece<Bytes> codes) const {
    if (k >= at.present) return;
    if (!whole) {
      store_ragged(to[k], (at.length(k) * Bytes + piece_size - 1) / piece_size, codes);
    } else if constexpr (Bytes == pack_bytes) {
      store_pack<CastTuning::stores>(to[k], bit_cast<uint4>(codes));
    } else {
      __stwb(reinterpret_cast<uint2*>(to[k]), bit_cast<uint2>(codes));
    }
  }
};

}  // namespace keel::detail

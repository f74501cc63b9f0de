#pragma once

#include <cstdint>

#include <keel/cuda/detail/casts/pieces.cuh>

// A block takes 128 by 128 elements. Eight threads share a row, and each holds four rows' pieces.
namespace keel::detail {

inline constexpr int cast_tile_side = 128;
inline constexpr int pieces_across = cast_tile_side / piece_size;
inline constexpr int cast_tile_threads = pieces_across * cast_tile_side / held_pieces;

/// The shared memory of a block that transposes: one word of each four rows' each column.
inline constexpr int transposing_bytes = cast_tile_side * cast_tile_side;

struct CastTile {
  std::int64_t row;
  std::int64_t col;
  bool folded;  ///< Whether its rows are consecutive parts of one long row.

  [[nodiscard]] __device__ KEEL_INLINE CastTile transposed() const { return {col, row, false}; }

  /// `size` is the elements between neighbouring threads, and `skip` those before the first.
  [[nodiscard]] __device__ KEEL_INLINE PiecePlaces places(MatrixShape shape, int size = piece_size,
                                                          int skip = 0) const {
    auto const down = static_cast<int>(threadIdx.x / pieces_across) * held_pieces;
    auto const right = static_cast<int>(threadIdx.x % pieces_across) * size + skip;
    return {shape, row + (folded ? 0 : down), col + (right + (folded ? down * cast_tile_side : 0)),
            folded ? cast_tile_side : 0};
  }
};

struct CastTiles {
  std::int64_t count;
  std::int64_t across;  ///< 0 if tiles are folded.

  static CastTiles of(MatrixShape shape, bool may_fold = false) {
    if (may_fold && shape.rows == 1)
      return {ceil_div(shape.cols, cast_tile_side * cast_tile_side), 0};
    std::int64_t const across = ceil_div(shape.cols, cast_tile_side);
    return {across * ceil_div(shape.rows, cast_tile_side), across};
  }

  [[nodiscard]] LaunchShape launch_shape(LaunchTarget const& target,
                                         bool transposes = false) const {
    return {CastTuning::grid(target, count, CastTuning::most_tile_blocks), cast_tile_threads,
            transposes ? transposing_bytes : 0};
  }

  [[nodiscard]] __device__ KEEL_INLINE CastTile operator[](std::int64_t index) const {
    if (across == 0) return {0, index * (cast_tile_side * cast_tile_side), true};
    return {index / across * cast_tile_side, index % across * cast_tile_side, false};
  }
};

/// One of the words that a column's items in a thread's four rows fill.
template <int Bytes>
__device__ KEEL_INLINE std::uint32_t column_word(CastPiece<Bytes> const (&rows)[held_pieces],
                                                 int col, int which) {
  constexpr int size = Bytes / piece_size;
  int const at = col * size / 4;
  unsigned const halves = col % 2 == 0 ? 0x5410 : 0x7632;
  if constexpr (size == 4) {
    return rows[which].word[at];
  } else if constexpr (size == 2) {
    return __byte_perm(rows[2 * which].word[at], rows[2 * which + 1].word[at], halves);
  } else {
    unsigned const bytes = col % 4 < 2 ? 0x5140 : 0x7362;
    return __byte_perm(__byte_perm(rows[0].word[at], rows[1].word[at], bytes),
                       __byte_perm(rows[2].word[at], rows[3].word[at], bytes), halves);
  }
}

/// Gives each thread its pieces of the transposed tile. All threads call together.
///
/// Wider items take several rounds, so that every type needs the same shared memory. A line there
/// is a column of the tile, whose packs are shuffled by its piece so that no access meets another
/// in a bank.
template <int Bytes>
__device__ KEEL_INLINE void transpose_tile(CastPiece<Bytes> (&pieces)[held_pieces]) {
  constexpr int rounds = Bytes / piece_size;
  constexpr unsigned line_words = 4 * pieces_across;
  unsigned const down = threadIdx.x / pieces_across;
  unsigned const right = threadIdx.x % pieces_across;
  auto* const to = reinterpret_cast<std::uint32_t*>(launch_shared_memory()) +
                   (right * piece_size * line_words + (down ^ 4 * right));
  uint4 const* const from =
      launch_shared_memory() + (down * held_pieces * pieces_across + (right ^ down / 4));
  CastPiece<Bytes> result[held_pieces];
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    __syncthreads();
#pragma unroll
    for (int col = 0; col < piece_size; ++col)
      to[col * line_words] = column_word(pieces, col, round);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < held_pieces; ++k) {
      auto const quads = bit_cast<CastPiece<pack_bytes>>(uint4(from[k * pieces_across]));
#pragma unroll
      for (int i = 0; i < 4; ++i) result[k].word[i * rounds + round] = quads.word[i];
    }
  }
#pragma unroll
  for (int k = 0; k < held_pieces; ++k) pieces[k] = result[k];
}

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/casts/encode.cuh>
#include <keel/cuda/detail/casts/tiles.cuh>

// The kernels that choose scales and write codes.
namespace keel::detail {

template <Element T>
inline constexpr int resident_tiles =
    sizeof(T) == 4 ? CastTuning::resident_wide : CastTuning::resident_narrow;

/// The largest in a block. All threads call together.
__device__ KEEL_INLINE std::uint32_t largest_in_block(std::uint32_t x) {
  __shared__ std::uint32_t warps[warp_threads];
  x = largest_among<warp_threads>(x);
  if (blockDim.x == warp_threads) return x;
  __syncthreads();
  if (lane_id() == 0) warps[threadIdx.x / warp_threads] = x;
  __syncthreads();
  return largest_among<warp_threads>(lane_id() < warps_in_block() ? warps[lane_id()] : 0);
}

/// Sets a scale that starts as zeros. Until the last block ends, its two words are the largest
/// magnitude and a count of blocks, so the call needs no memory of its own.
template <HasTensorScale S, Element T>
__global__ void __launch_bounds__(cast_tile_threads, resident_tiles<T>)
    tensor_scale_kernel(TensorScale* scale, T const* from, std::int64_t count, CastTiles tiles) {
  std::uint32_t amax = 0;
  // Backwards, so that the cast starts on what is still in the cache.
  for (std::int64_t i = tiles.count - 1 - blockIdx.x; i >= 0; i -= gridDim.x) {
    PieceOf<T> pieces[held_pieces];
    load_pieces(pieces, from, count, tiles[i].places({1, count}));
#pragma unroll
    for (auto const& piece : pieces) amax = greatest(amax, finite_piece_amax<T>(piece));
  }
  amax = largest_in_block(amax);
  if (threadIdx.x != 0) return;
  auto* const largest = reinterpret_cast<unsigned*>(&scale->scale);
  atomicMax(largest, amax);
  __threadfence();
  if (atomicAdd(reinterpret_cast<unsigned*>(&scale->inverse), 1) + 1 < gridDim.x) return;
  __threadfence();
  TensorScale const chosen = S::tensor_scale(atomicMax(largest, 0));
  scale->scale = chosen.scale;
  scale->inverse = chosen.inverse;
}

/// Calls `work(matrix, places, pieces)` for a tile of each copy that is wanted, from one read.
template <Element T, class Work>
  requires std::invocable<Work, CodedMatrix const&, PiecePlaces, PieceOf<T> (&)[held_pieces]>
__device__ KEEL_INLINE void each_copy_of_tile(CastPlan<T> const& plan, CastTile tile, Work work) {
  PieceOf<T> pieces[held_pieces];
  PiecePlaces at = tile.places(plan.straight.shape);
  load_pieces(pieces, plan.from, plan.straight.shape.cols, at);
#pragma unroll 1
  for (bool turned = plan.straight.codes == nullptr;; turned = true) {
    if (turned) {
      transpose_tile(pieces);
      at = tile.transposed().places(plan.transposed.shape);
    }
    work(turned ? plan.transposed : plan.straight, at, pieces);
    if (turned || plan.transposed.codes == nullptr) return;
  }
}

/// Raises the scales of rows, which start as zeros, to what each tile needs.
template <ScalesRows S, Element T>
__global__ void __launch_bounds__(cast_tile_threads, resident_tiles<T>)
    row_scales_kernel(__grid_constant__ CastPlan<T> const plan, CastTiles tiles) {
  for (std::int64_t i = tiles.count - 1 - blockIdx.x; i >= 0; i -= gridDim.x) {
    each_copy_of_tile(plan, tiles[i], [](CodedMatrix const& matrix, PiecePlaces at, auto& pieces) {
#pragma unroll
      for (int k = 0; k < held_pieces; ++k) {
        std::uint32_t const amax = largest_among<pieces_across>(finite_piece_amax<T>(pieces[k]));
        if (k < at.present && threadIdx.x % pieces_across == 0)
          atomicMax(static_cast<unsigned*>(matrix.scales) + at.row + k, row_scale<S>(amax));
      }
    });
  }
}

/// The index of the first element of a piece, as far as stochastic rounding reads it.
__device__ KEEL_INLINE std::uint32_t piece_index(MatrixShape shape, PiecePlaces at, int k) {
  return static_cast<std::uint32_t>(at.row * shape.cols + at.col +
                                    k * (at.col_step == 0 ? shape.cols : at.col_step));
}

/// Where the scales of a thread's pieces lie.
template <HasScales S>
struct ScalePlaces {
  std::int64_t first;
  std::int64_t step;

  __device__ KEEL_INLINE ScalePlaces(ScaleGrid grid, PiecePlaces at)
      : first(grid.at(at.row, block_of<S>(at.col))),
        step(at.col_step == 0 ? grid.row_step() : block_of<S>(at.col_step)) {}

  [[nodiscard]] __device__ KEEL_INLINE std::int64_t operator[](int k) const {
    return first + k * step;
  }
};

template <int Bytes>
__device__ KEEL_INLINE void store_codes(CodedMatrix const& matrix, PiecePlaces at,
                                        CastPiece<Bytes> const (&codes)[held_pieces]) {
  CodeStores<Bytes> const store(matrix.codes, matrix.row_bytes, at);
#pragma unroll
  for (int k = 0; k < held_pieces; ++k) store(k, codes[k]);
}

/// Under one scale, the codes are what is transposed.
template <Scaling S, Element T>
__device__ KEEL_INLINE void quantize_tile(CastPlan<T> const& plan, CastTile tile,
                                          PieceEncoder<S, T>& encode) {
  PieceOf<T> pieces[held_pieces];
  PiecePlaces const at = tile.places(plan.straight.shape);
  load_pieces(pieces, plan.from, plan.straight.shape.cols, at);
  CodeStores<pack_bytes> const store(plan.straight.codes, plan.straight.row_bytes, at);
  CastPiece<pack_bytes> codes[held_pieces];
#pragma unroll
  for (int k = 0; k < held_pieces; ++k) {
    codes[k] = encode(pieces[k], piece_index(plan.straight.shape, at, k)).codes;
    if (plan.straight.codes != nullptr) store(k, codes[k]);
  }
  if (plan.transposed.codes == nullptr) return;
  transpose_tile(codes);
  store_codes(plan.transposed, tile.transposed().places(plan.transposed.shape), codes);
}

/// With an array of scales, the values are. Rows have their scales already.
template <Scaling S, Element T>
  requires HasScales<S>
__device__ KEEL_INLINE void quantize_tile(CastPlan<T> const& plan, CastTile tile,
                                          PieceEncoder<S, T>& encode) {
  each_copy_of_tile(plan, tile, [&](CodedMatrix const& matrix, PiecePlaces at, auto& pieces) {
    CodeStores<sizeof(CodePiece<typename S::Format>)> const store(matrix.codes, matrix.row_bytes,
                                                                  at);
    ScalePlaces<S> const scales(matrix.grid, at);
#pragma unroll
    for (int k = 0; k < held_pieces; ++k) {
      std::uint32_t given = bit_cast<std::uint32_t>(1.0F);
      if (ScalesRows<S> && k < at.present) given = matrix.scale<S>(scales[k]);
      auto const result = encode(pieces[k], piece_index(matrix.shape, at, k), given);
      store(k, result.codes);
      if constexpr (S::block > 0) {
        if (k < at.present && threadIdx.x % (S::block / piece_size) == 0)
          matrix.set_scale<S>(scales[k], result.scale);
      }
    }
  });
}

template <Scaling S, Element T>
__global__ void __launch_bounds__(cast_tile_threads, resident_tiles<T>)
    quantize_kernel(__grid_constant__ CastPlan<T> const plan, CastTiles tiles) {
  PieceEncoder<S, T> encode(plan);
  for (std::int64_t i = blockIdx.x; i < tiles.count; i += gridDim.x)
    quantize_tile(plan, tiles[i], encode);
  encode.finish();
}

inline constexpr int most_row_threads = 512;
inline constexpr int longest_held_row = most_row_threads * held_pieces * piece_size;

/// A block holds a whole row in its registers, and so reads it once.
template <ScalesRows S, Element T>
__global__ void __launch_bounds__(most_row_threads)
    quantize_rows_kernel(__grid_constant__ CastPlan<T> const plan) {
  CodedMatrix const& matrix = plan.straight;
  PieceEncoder<S, T> encode(plan);
  for (std::int64_t row = blockIdx.x; row < matrix.shape.rows; row += gridDim.x) {
    PiecePlaces const at(matrix.shape, row, threadIdx.x * piece_size,
                         static_cast<int>(blockDim.x) * piece_size);
    PieceOf<T> pieces[held_pieces];
    load_pieces(pieces, plan.from, matrix.shape.cols, at);
    std::uint32_t amax = 0;
#pragma unroll
    for (auto const& piece : pieces) amax = greatest(amax, finite_piece_amax<T>(piece));
    std::uint32_t const scale = row_scale<S>(largest_in_block(amax));
    if (threadIdx.x == 0) matrix.set_scale<S>(row, scale);
    CodeStores<pack_bytes> const store(matrix.codes, matrix.row_bytes, at);
#pragma unroll
    for (int k = 0; k < held_pieces; ++k)
      if (k < at.present)
        store(k, encode(pieces[k], piece_index(matrix.shape, at, k), scale).codes);
  }
  encode.finish();
}

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <keel/cuda/backend.cuh>
#include <keel/cuda/detail/casts/dequantize.cuh>
#include <keel/cuda/detail/casts/quantize.cuh>

namespace keel::detail {

template <std::same_as<std::uint8_t> Byte>
__global__ void __launch_bounds__(cast_tile_threads)
    transpose_kernel(Byte* to, Byte const* from, MatrixShape shape, CastTiles tiles) {
  for (std::int64_t i = blockIdx.x; i < tiles.count; i += gridDim.x) {
    CastTile const tile = tiles[i];
    PieceOf<Byte> codes[held_pieces];
    load_pieces(codes, from, shape.cols, tile.places(shape));
    transpose_tile(codes);
    store_codes({.codes = to, .row_bytes = shape.rows},
                tile.transposed().places(shape.transposed()), codes);
  }
}

/// A thread takes one row of a tile of scales.
template <std::same_as<MoveScale> Move>
__global__ void move_scales_kernel(Move move) {
  std::int64_t const across = move.to_grid.blocks / 4;
  for (std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       i < move.to_grid.rows * across; i += std::int64_t{gridDim.x} * blockDim.x) {
#pragma unroll
    for (int j = 0; j < 4; ++j) move(i / across, i % across * 4 + j);
  }
}

template <>
struct CastLoop<Cuda> {
  static constexpr bool on_host = false;

  template <HasTensorScale S, Element T>
  static void measure(Device<Cuda> const& device, TensorScale* scale, T const* from,
                      std::int64_t count) {
    LaunchTarget const& target = device.target();
    CastTiles const tiles = CastTiles::of({1, count}, true);
    device.zero(scale, sizeof *scale);
    launch("amax", tensor_scale_kernel<S, T>, tiles.launch_shape(target), target.stream, scale,
           from, count, tiles);
  }

  template <Scaling S, Element T>
  static void quantize(Device<Cuda> const& device, CastPlan<T> const& plan) {
    LaunchTarget const& target = device.target();
    bool const transposes = plan.transposed.codes != nullptr;
    MatrixShape const shape = plan.straight.shape;
    CastTiles const tiles = CastTiles::of(shape, !transposes && may_fold<S>(plan.straight));
    LaunchShape const grid = tiles.launch_shape(target, transposes);
    if constexpr (ScalesRows<S>) {
      if (!transposes && shape.cols <= longest_held_row) {
        auto const warps = ceil_div(shape.cols, warp_threads * held_pieces * piece_size);
        return launch("quantize", quantize_rows_kernel<S, T>,
                      {CastTuning::grid(target, shape.rows, CastTuning::most_row_blocks),
                       static_cast<int>(warps) * warp_threads},
                      target.stream, plan);
      }
      for (CodedMatrix const* matrix : {&plan.straight, &plan.transposed})
        device.zero(matrix->scales, static_cast<std::size_t>(matrix->grid.count()) * sizeof(float));
      launch("amax", row_scales_kernel<S, T>, grid, target.stream, plan, tiles);
    }
    launch("quantize", quantize_kernel<S, T>, grid, target.stream, plan, tiles);
  }

  template <Scaling S, Element T>
  static void dequantize(Device<Cuda> const& device, T* to, CodedMatrix const& from,
                         TensorScale const* tensor) {
    LaunchTarget const& target = device.target();
    CastTiles const tiles = CastTiles::of(from.shape, may_fold<S>(from));
    launch("dequantize", dequantize_kernel<S, T>, tiles.launch_shape(target), target.stream, to,
           from, tensor, tiles);
  }

  // These two are templates so that only their callers compile the kernels.

  template <std::same_as<std::uint8_t> Byte>
  static void transpose(Device<Cuda> const& device, Byte* to, Byte const* from, MatrixShape shape) {
    LaunchTarget const& target = device.target();
    CastTiles const tiles = CastTiles::of(shape);
    launch("transpose", transpose_kernel<Byte>, tiles.launch_shape(target, true), target.stream, to,
           from, shape, tiles);
  }

  template <std::same_as<MoveScale> Move>
  static void move_scales(Device<Cuda> const& device, Move move) {
    LaunchTarget const& target = device.target();
    launch(
        "tile scales", move_scales_kernel<Move>,
        {target.capped(ceil_div(move.to_grid.count(), 4 * cast_tile_threads)), cast_tile_threads},
        target.stream, move);
  }

 private:
  template <Scaling S>
  static bool may_fold(CodedMatrix const& matrix) {
    return !ScalesRows<S> && matrix.grid.order == ScaleGrid::Order::by_row;
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/cuda/detail/policy_check.cuh>
#include <keel/cuda/detail/step/partition.cuh>
#include <keel/cuda/detail/step/tile.cuh>
#include <keel/math/detail/step/tensor_norms.hpp>

namespace keel::detail {

/// A lane's neighbouring columns, in the order that math/detail/step/tensor_norms.hpp lays down.
struct LaneSquares {
  static constexpr int run = norm_columns / warp_threads;

  double columns[run] = {};

  __device__ KEEL_INLINE void add(int column, double value) { columns[column] += value * value; }

  /// All lanes call.
  [[nodiscard]] __device__ KEEL_INLINE double finish() const {
    return sum_over_warp((columns[0] + columns[1]) + (columns[2] + columns[3]));
  }
};

/// Adds the squares of an update's weights and directions over one chunk, with one warp.
struct WarpSquaresLoop {
  using is_body_loop = void;

  std::int64_t begin;
  int count;
  SquareSums& sums;

  template <Updating Update>
  __device__ KEEL_INLINE void operator()(Update const& update) const {
    constexpr int run = LaneSquares::run;
    LaneSquares weights;
    LaneSquares directions;
    auto const add = [&](auto io, int first) {
      auto const both = update.weight_and_direction(io);
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < decltype(io.set)::width; ++i) {
        weights.add((first + i) % run, both.weight.floats.lane[i]);
        directions.add((first + i) % run, both.direction.floats.lane[i]);
      }
    };
    int at = 0;
    using Tile = AlignedTile<run, CacheHint::normal, CacheHint::normal>;
    if (Tile::serves(update.arrays().address_bits, begin)) {
#pragma unroll 1
      for (; at + tile_size <= count; at += tile_size)
        add(Access<Tile>{0, Tile::at(begin + at)}, 0);
    }
#pragma unroll 1
    for (at += run * lane_id(); at < count; at += norm_columns) {
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < run; ++i) {
        if (at + i < count) add(Access<Scalar>{begin + at + i}, i);
      }
    }
    double const of_weights = weights.finish();
    double const of_directions = directions.finish();
    if (lane_id() == 0) sums.add_chunk(of_weights, of_directions);
  }
};

inline constexpr int squares_threads = 128;

template <RowOp Op>
__global__ void __launch_bounds__(squares_threads)
    squares_kernel(Table<Segment> table, Op op, SquareSums* sums) {
  require_device_policies(op);
  for (std::int64_t chunk = warp_in_grid(); chunk < table.chunks; chunk += warps_in_grid()) {
    Segment const& row = table.rows[table.chunk_rows[chunk]];
    std::int64_t const start = (chunk - row.first_chunk) * chunk_size;
    auto const count = static_cast<int>(least(row.count - start, +chunk_size));
    op(row, WarpSquaresLoop{start, count, sums[row.tensor]});
  }
}

template <RowOp Op>
void launch_squares(LaunchTarget const& target, Table<Segment> const& table, Op const& op,
                    SquareSums* sums) {
  launch("tensor norms", squares_kernel<Op>,
         {target.capped(ceil_div(table.chunks, squares_threads / warp_threads)), squares_threads},
         target.stream, table, op, sums);
}

}  // namespace keel::detail

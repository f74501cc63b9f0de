#pragma once

#include <cub/block/block_reduce.cuh>

#include <cstdint>

#include <keel/cuda/policy_check.cuh>
#include <keel/cuda/tile.cuh>

namespace keel::detail {

/// Runs a body over elements [begin, end) of its row, with one warp.
struct WarpLoop {
  using is_body_loop = void;

  std::int64_t begin;
  std::int64_t end;
  Tally& tally;

  template <Body B>
  __device__ KEEL_INLINE void operator()(B const& body) const {
    for (std::int64_t tile = begin; tile < end; tile += WarpTile::elements) {
      if (tile + WarpTile::elements <= end) {
        Access<WarpTile> const io{tile};
        if (auto const pending = body.compute(io); body.accepts(pending)) {
          commit(body, io, pending, tally);
          continue;
        }
      }
      std::int64_t const last = least<std::int64_t>(tile + WarpTile::elements, end);
#pragma unroll 1
      for (std::int64_t i = tile + lane_id(); i < last; i += warp_threads) {
        body.one(Access<Scalar>{i}, tally);
      }
    }
  }
};

/// Adds the tallies of a block's threads to `total`, if there is one. All of them call.
template <int Threads>
__device__ KEEL_INLINE void merge_tallies(Tally tally, Tally* total) {
  if (total == nullptr || __syncthreads_and(tally.empty()) != 0) return;
  using BlockReduce = cub::BlockReduce<Tally, Threads>;
  __shared__ typename BlockReduce::TempStorage storage;
  tally = BlockReduce(storage).Reduce(tally, [](Tally a, Tally const& b) {
    a.merge(b);
    return a;
  });
  if (threadIdx.x == 0) total->merge<AtomicCombine>(tally);
}

/// A warp takes a chunk at a time, so thousands of small tensors cost no more than one large one.
template <RowOp Op>
__global__ void __launch_bounds__(elementwise_shape.threads, elementwise_shape.resident)
    elementwise_kernel(Table<typename Op::row_type> table, Op op, Tally* total) {
  require_device_policies(op);
  Tally tally{};
  for (std::int64_t chunk = warp_in_grid(); chunk < table.chunks; chunk += warps_in_grid()) {
    auto const row = table.row_of_chunk(chunk);
    std::int64_t const begin = (chunk - row.first_chunk) * chunk_size;
    op(row, WarpLoop{begin, least(begin + chunk_size, row.count), tally});
  }
  merge_tallies<elementwise_shape.threads>(tally, total);
}

}  // namespace keel::detail

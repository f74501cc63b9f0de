#pragma once

#include <cstdint>

#include <keel/cuda/elementwise.cuh>
#include <keel/cuda/stats.cuh>

namespace keel::detail {

/// Runs a `PieceSum` over a chunk, and takes statistics of the values while they are still
/// in registers. A tile is two lines of the statistics' order, in the same lanes.
struct MeasuringLoop {
  using is_body_loop = void;

  std::int64_t begin;
  int count;
  ChunkStats& stats;
  Tally& tally;

  template <Body B>
  __device__ KEEL_INLINE void operator()(B const& body) const {
    LaneColumns<float> columns;
    int done = 0;
    for (; done + WarpTile::elements <= count; done += WarpTile::elements) {
      Access<WarpTile> const io{begin + done};
      auto const pending = body.compute(io);
      commit(body, io, pending, tally);
      auto const word = [&](int i) { return __float_as_uint(pending.total.floats.lane[i]); };
      columns.add({word(0), word(1), word(2), word(3)});
      columns.add({word(4), word(5), word(6), word(7)});
    }
    for (int i = done + lane_id(); i < count; i += warp_threads) body.one({begin + i}, tally);
    __syncwarp();

    float const* const chunk = body.to + begin;
    for (int i = done + 4 * lane_id(); i < count; i += line_elements<float>) {
      columns.add(chunk + i, count - i);
    }
    stats = columns.finish();
    if (!fits_fp32(stats.peak)) stats = careful_warp_stats(chunk, count);
  }
};

/// How `stats_kernel` gets a chunk's statistics: by writing the chunk with a `RowOp`.
template <RowOp Op>
struct WriteChunk {
  Op op;
  Tally* total;
  Tally tally = {};

  __device__ KEEL_INLINE ChunkStats operator()(Segment const& segment, std::int64_t offset,
                                               int count) {
    ChunkStats stats;
    op(segment, MeasuringLoop{offset, count, stats, tally});
    return stats;
  }

  __device__ KEEL_INLINE void finish() const { merge_tallies<stats_shape.threads>(tally, total); }
};

}  // namespace keel::detail

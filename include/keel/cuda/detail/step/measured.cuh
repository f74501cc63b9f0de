#pragma once

#include <cstdint>

#include <keel/cuda/detail/step/elementwise.cuh>
#include <keel/cuda/detail/step/stats.cuh>

namespace keel::detail {

/// Runs a `PieceSum` over a chunk, and takes statistics of the values while they are still
/// in registers. With runs of 4, a tile is two lines of the statistics' order, in the same lanes.
struct MeasuringLoop {
  using is_body_loop = void;

  std::int64_t begin;
  int count;
  ChunkStats& stats;
  ElementSummary& summary;

  template <Body B>
  __device__ KEEL_INLINE void operator()(B const& body) const {
    constexpr CacheHint hint = CacheHint::normal;
    LaneColumns<float> columns{};
    auto const measure = [&](auto io) {
      auto const pending = body.compute(io);
      commit(body, io, pending, summary);
      auto const word = [&](int i) { return __float_as_uint(pending.total.floats.lane[i]); };
      columns.add({word(0), word(1), word(2), word(3)});
      columns.add({word(4), word(5), word(6), word(7)});
    };
    int at = 0;
    using Tile = AlignedTile<4, hint, hint>;
    if (Tile::serves(body.arrays().address_bits, begin)) {
      for (; at + tile_size <= count; at += tile_size)
        measure(Access<Tile>{0, Tile::at(begin + at)});
    }
    for (; at < count; at += tile_size)
      measure(Access<RaggedTile<4, hint, hint>>{begin + at, {{}, least(count - at, +tile_size)}});
    __syncwarp();
    stats = columns.finish();
    if (!fits_fp32(stats.peak)) stats = careful_warp_stats(body.to + begin, count);
  }
};

/// How `stats_kernel` gets a chunk's statistics: by writing the chunk with a `RowOp`.
template <RowOp Op>
struct WriteChunk {
  using Team = OneWarp;
  static constexpr int warps_per_sm = TunedTransfer::on(0).warps_per_sm;

  Op op;
  ElementSummary* total;
  ElementSummary summary = {};

  __device__ KEEL_INLINE ChunkStats operator()(Segment const& segment, std::int64_t offset,
                                               int count) {
    ChunkStats stats;
    op(segment, MeasuringLoop{offset, count, stats, summary});
    return stats;
  }

  __device__ KEEL_INLINE void finish() const { merge_summaries(summary, total); }
};

template <RowOp Op>
void launch_measured(LaunchTarget const& target, Table<Segment> const& table, Op const& op,
                     GradRecord* record, ElementSummary* summary) {
  StatsTuning const tuning = TunedStatistics::on(target.architecture);
  int const warps = tuning.threads / warp_threads;
  launch("accumulation", stats_kernel<WriteChunk<Op>>,
         {stats_blocks(target, tuning, ceil_div(table.chunks, warps)), tuning.threads,
          warps * staging_bytes},
         target.stream, table, {op, summary}, nullptr, record);
}

}  // namespace keel::detail

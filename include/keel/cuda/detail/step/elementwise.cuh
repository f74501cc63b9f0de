#pragma once

#include <cstdint>
#include <type_traits>

#include <keel/cuda/detail/policy_check.cuh>
#include <keel/cuda/detail/step/partition.cuh>
#include <keel/cuda/detail/step/ragged_tile.cuh>

namespace keel::detail {

static_assert(tile_size == TileArithmetic::elements);

/// Adds the summaries of a warp's lanes to `total`, if there is one. All of them call.
__device__ KEEL_INLINE void merge_summaries(ElementSummary summary, ElementSummary* total) {
  if (total == nullptr || __all_sync(whole_warp, summary.empty()) != 0) return;
#pragma unroll 1
  for (int step = 1; step < warp_threads; step *= 2) {
    auto const other = [&](std::uint64_t x) -> std::uint64_t {
      return __shfl_xor_sync(whole_warp, x, step);
    };
    summary.merge({other(summary.saturated),
                   other(summary.rejected),
                   {other(summary.first_rejected.word)},
                   other(summary.checksum),
                   {other(summary.peak.word)}});
  }
  if (lane_id() == 0) total->merge<AtomicCombine>(summary);
}

/// The tallies of a warp's lanes as one. All of them call.
__device__ KEEL_INLINE CastTally warp_total(CastTally tally) {
#pragma unroll 1
  for (int step = 1; step < warp_threads; step *= 2) {
    tally.amax = greatest(tally.amax, __shfl_xor_sync(whole_warp, tally.amax, step));
    tally.saturated += __shfl_xor_sync(whole_warp, tally.saturated, step);
    tally.flushed += __shfl_xor_sync(whole_warp, tally.flushed, step);
  }
  return tally;
}

/// Runs a body with one warp, over every `stride`-th element of [begin, begin + count) and the
/// tile that starts there.
template <CacheHint Loads, CacheHint Stores>
struct WarpLoop {
  using is_body_loop = void;

  std::int64_t begin;
  int count;
  int stride;
  ElementSummary* total;

  template <Body B>
  __device__ KEEL_INLINE void operator()(B const& body) const {
    std::conditional_t<BlockBody<B>, CastTally, ElementSummary> noted{};
    int left = count;
    if constexpr (requires { body.arrays(); }) {
      using Tile = AlignedTile<decltype(body.arrays())::any_fp32 ? 4 : 8, Loads, Stores>;
      if (Tile::serves(body.arrays().address_bits, begin)) {
        Access<Tile> io{0, Tile::at(begin)};
#pragma unroll 1
        for (; left >= tile_size && run(body, io, noted); left -= stride) io.set.advance(stride);
      }
    }
#pragma unroll 1
    for (; left > 0; left -= stride) {
      std::int64_t const tile = begin + (count - left);
      int const filled = least(left, +tile_size);
      // Runs of one element meet no bank conflict in shared memory, but spread a block over the
      // warp.
      using Tile = RaggedTile<BlockBody<B> ? 8 : 1, Loads, Stores>;
      if (run(body, Access<Tile>{tile, {{}, filled}}, noted)) continue;
      ElementSummary summary{};  // Its own, or it would hold ten registers through the loops.
#pragma unroll 1
      for (int i = lane_id() * body_step<B>; i < filled; i += warp_threads * body_step<B>)
        run_one(body, tile + i, tile + filled, summary);
      __syncwarp();
      merge_summaries(summary, total);
    }
    if constexpr (NotingBody<B>) merge_summaries(noted, total);
    if constexpr (TallyingBody<B>) {
      noted = warp_total(noted);
      if (lane_id() == 0) body.add_tally(noted, begin == 0);
    }
  }

 private:
  /// Whether the body accepted the tile.
  template <Body B, ElementAccess Io, std::copyable Notes>
  __device__ KEEL_INLINE static bool run(B const& body, Io io, Notes& notes) {
    auto const pending = body.compute(io);
    if (!body.accepts(pending)) return false;
    commit(body, io, pending, notes);
    return true;
  }
};

template <RowOp Op, TuningOf<ElementwiseTuning> Tuned>
__global__ void __launch_bounds__(half_of_sm(Tuned::on(compiled_architecture).warps_per_sm), 2)
    elementwise_kernel(Table<typename Op::row_type> table, Op op, Partition parts,
                       ElementSummary* total) {
  require_device_policies(op);
  constexpr ElementwiseTuning tuning = Tuned::on(compiled_architecture);
  for (std::int64_t index = warp_in_grid(); index < parts.size; index += warps_in_grid()) {
    Partition::Part const part = parts[index];
    if constexpr (requires { Op::stored_rows; }) __builtin_assume(table.rows != nullptr);
    auto const row = table.row_of_chunk(part.chunk);
    std::int64_t const start = (part.chunk - row.first_chunk) * chunk_size;
    int const count = static_cast<int>(least(row.count - start, +chunk_size)) - part.first;
    if (count <= 0) continue;
    op(row, WarpLoop<tuning.loads, tuning.stores>{start + part.first, count, part.stride, total});
  }
}

/// Only the fields of `tuning` that are not compiled may differ from `Tuned`'s.
template <TuningOf<ElementwiseTuning> Tuned, RowOp Op>
void launch_elementwise(LaunchTarget const& target, ElementwiseTuning const& tuning,
                        Table<typename Op::row_type> const& table, Op const& op,
                        ElementSummary* summary) {
  auto const parts = Partition::of(table.chunks, table.elements, target.sm_count, tuning);
  int const warps = tuning.threads / warp_threads;
  launch("elementwise", elementwise_kernel<Op, Tuned>,
         {target.capped(ceil_div(parts.size, warps)), tuning.threads, warps * staging_bytes},
         target.stream, table, op, parts, summary);
}

}  // namespace keel::detail

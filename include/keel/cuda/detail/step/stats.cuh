#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/layers/lane_columns.cuh>

namespace keel::detail {

/// A warp that has a chunk to itself.
struct OneWarp {
  __device__ static int size() { return 1; }
  __device__ static int rank() { return 0; }
  __device__ static std::int64_t first_chunk() { return warp_in_grid(); }
  __device__ static std::int64_t in_grid() { return warps_in_grid(); }

  template <Element T, std::invocable Add>
  __device__ KEEL_INLINE static void in_turn(LaneColumns<T>& /*columns*/, bool /*first*/, Add add) {
    add();
  }
};

/// A block whose warps share a chunk. A column's additions have one order, so the warps load their
/// lines at once and then pass the columns from one to the next.
struct WholeBlock {
  __device__ static int size() { return warps_in_block(); }
  __device__ static int rank() { return static_cast<int>(threadIdx.x / warp_threads); }
  __device__ static std::int64_t first_chunk() { return blockIdx.x; }
  __device__ static std::int64_t in_grid() { return gridDim.x; }

  template <Element T, std::invocable Add>
  __device__ KEEL_INLINE static void in_turn(LaneColumns<T>& columns, bool first, Add add) {
    __shared__ LaneColumns<T> passed[warp_threads];
#pragma unroll 1
    for (int turn = 0; turn < size(); ++turn) {
      if (turn == rank()) {
        if (!first || turn > 0) columns = passed[lane_id()];
        add();
        passed[lane_id()] = columns;
      }
      __syncthreads();
    }
  }
};

template <class T>
concept ChunkTeam = std::same_as<T, OneWarp> || std::same_as<T, WholeBlock>;

/// How `stats_kernel` gets a chunk's statistics: by reading gradients that are `T`, `Other` or
/// `float`.
template <Element T, ChunkTeam Warps, TuningOf<StatsTuning> Tuned, Element Other = T>
struct ReadChunk {
  using Team = Warps;
  /// Blocks share chunks only in a small grid, so they can have more registers.
  static constexpr int warps_per_sm =
      least(Tuned::on(compiled_architecture).warps_per_sm, std::same_as<Team, OneWarp> ? 64 : 32);

  __device__ KEEL_INLINE ChunkStats operator()(Segment const& segment, std::int64_t offset,
                                               int count) const {
    if (segment.grads == nullptr) return {};
    if constexpr (!std::same_as<T, Other>) {
      if (segment.grad_type == dtype_of<Other>)
        return read(static_cast<Other const*>(segment.grads) + offset, count);
    }
    return std::same_as<T, float> || segment.grad_type == DType::f32
               ? read(static_cast<float const*>(segment.grads) + offset, count)
               : read(static_cast<T const*>(segment.grads) + offset, count);
  }

 private:
  /// Lanes take aligned packs wherever the chunk starts. That only rotates the columns among them,
  /// with the elements before the first pack in the last lane.
  template <Element G>
  __device__ KEEL_INLINE static ChunkStats read(G const* chunk, int count) {
    constexpr StatsTuning tuning = Tuned::on(compiled_architecture);
    constexpr int width = pack_size<G>;
    constexpr int line = line_elements<G>;
    constexpr int share = tuning.loads_in_flight * line;
    int const head = elements_to_pack(chunk);
    int const packed = greatest(count - head, 0) & -width;

    LaneColumns<G> columns{};
    if (head > 0 && Team::rank() == 0 && lane_id() == warp_threads - 1)
      columns.add(chunk, width - head, width - head + count);
    int done = 0;
#pragma unroll 1
    do {
      int const first = done + Team::rank() * share + lane_id() * width;
      uint4 packs[tuning.loads_in_flight] = {};
      int const left = packed - first;
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < tuning.loads_in_flight; ++i) {
        if (left > i * line) packs[i] = load_pack<tuning.loads>(chunk + head + first + i * line);
      }
      Team::in_turn(columns, done == 0, [&] {
        KEEL_DETAIL_UNROLL
        for (uint4 const pack : packs) columns.add(pack);
      });
      done += Team::size() * share;
    } while (done < packed);
    if (Team::rank() != Team::size() - 1) return {};

    if (((head | count) & (width - 1)) != 0) {
      if (lane_id() * width == (packed & (line - 1)))
        columns.add(chunk + head + packed, 0, count - head - packed);
      columns.rotate(head);
    }
    ChunkStats const stats = columns.finish();
    return fits_fp32(stats.peak) ? stats : careful_warp_stats(chunk, count);
  }
};

/// A team takes a chunk at a time, and its last warp has the result. Chunks meet in a record in
/// shared memory, and blocks in `total`.
template <std::invocable<Segment const&, std::int64_t, int> Measure>
__global__ void __launch_bounds__(half_of_sm(Measure::warps_per_sm), 2)
    stats_kernel(Table<Segment> table, Measure measure, ChunkStats* chunks, GradRecord* total) {
  using Team = typename Measure::Team;
  __shared__ GradRecord record;
  constexpr unsigned words = sizeof record / sizeof(std::uint64_t);
  static_assert(words <= warp_threads);
  if (threadIdx.x < words) reinterpret_cast<std::uint64_t*>(&record)[threadIdx.x] = 0;
  __syncthreads();

  // `max_elements` makes 2^31 chunks.
  auto const last = static_cast<std::uint32_t>(table.chunks);
  for (auto chunk = static_cast<std::uint32_t>(Team::first_chunk()); chunk < last;
       chunk += static_cast<std::uint32_t>(Team::in_grid())) {
    Segment const segment = table.row_of_chunk(chunk);
    std::int64_t const offset = (chunk - segment.first_chunk) * chunk_size;
    auto const count = static_cast<int>(least<std::int64_t>(chunk_size, segment.count - offset));
    ChunkStats const stats = measure(segment, offset, count);
    if (lane_id() == 0 && Team::rank() == Team::size() - 1) {
      if (segment.grads != nullptr) record.add<AtomicCombine>(stats, segment, offset);
      if (chunks != nullptr) chunks[chunk] = stats;
    }
  }

  if constexpr (requires { measure.finish(); }) measure.finish();
  __syncthreads();
  if (threadIdx.x < GradRecord::parts) {
    total->merge_part<AtomicCombine>(record, static_cast<int>(threadIdx.x));
  }
}

inline std::int64_t stats_blocks(LaunchTarget const& target, StatsTuning const& tuning,
                                 std::int64_t useful) {
  int const wave = target.sm_count * tuning.warps_per_sm * warp_threads / tuning.threads;
  return target.capped(least(useful, std::int64_t{wave} * tuning.most_waves));
}

/// Only the fields of `tuning` that are not compiled may differ from `Tuned`'s.
template <Element T, TuningOf<StatsTuning> Tuned, Element Other = T>
void launch_stats(LaunchTarget const& target, StatsTuning const& tuning,
                  Table<Segment> const& table, ChunkStats* chunks, GradRecord* record) {
  auto const start = [&]<ChunkTeam Team>(Team /*team*/, std::int64_t blocks) {
    launch("statistics", stats_kernel<ReadChunk<T, Team, Tuned, Other>>,
           {stats_blocks(target, tuning, blocks), tuning.threads}, target.stream, table, {}, chunks,
           record);
  };
  // Short chunks would leave most of a block's warps with nothing to load.
  bool const too_few = table.chunks < target.sm_count * tuning.warps_per_sm;
  if (tuning.share_chunks && too_few && 2 * table.elements > table.chunks * chunk_size) {
    start(WholeBlock{}, table.chunks);
  } else {
    start(OneWarp{}, ceil_div(table.chunks, tuning.threads / warp_threads));
  }
}

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/cuda/tile.cuh>
#include <keel/math/stats.hpp>

namespace keel::detail {

// The shuffles are written out because their order is part of the result, and CUB promises none.

/// `__shfl_xor_sync` without the register moves that it adds, which count for a small tensor.
__device__ KEEL_INLINE float from_partner(float x, int step) {
  float other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(x), "r"(step));
  return other;
}

template <Element T>
__device__ KEEL_INLINE ChunkStats careful_warp_stats(T const* chunk, int count) {
  static_assert(careful_columns == warp_threads);
  ChunkStats column;
#pragma unroll 1
  for (int i = lane_id(); i < count; i += warp_threads) add_carefully(column, chunk, i);
#pragma unroll 1
  for (int step = 1; step < warp_threads; step *= 2) {
    auto const other = [&](auto x) {
      return static_cast<decltype(x)>(__shfl_xor_sync(whole_warp, x, step));
    };
    column = merge_columns(column, {other(column.squares), other(column.peak),
                                    other(column.non_finite), other(column.first_fault)});
  }
  return column;
}

/// One lane's 16 bytes of every line of a chunk, in the order that math/stats.hpp lays down.
template <Element T>
class LaneColumns {
 public:
  static constexpr int width = pack_size<T>;

  __device__ KEEL_INLINE void add(uint4 pack) {
    std::uint32_t const words[] = {pack.x, pack.y, pack.z, pack.w};
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::same_as<T, float>) {
        add(i, words[i] & magnitude_mask);
      } else {
        uint2 const pair = widen_pair<T>(words[i] & 0x7fff7fffU);  // One mask for both signs.
        add(2 * i, pair.x);
        add(2 * i + 1, pair.y);
      }
    }
  }

  /// Adds the first `count` elements of a pack, at any alignment.
  __device__ KEEL_INLINE void add(T const* data, int count) {
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < width; ++i) {
      if (i < count) add(i, load_bits(data + i) & magnitude_mask);
    }
  }

  /// The whole warp's result, in every lane.
  __device__ KEEL_INLINE ChunkStats finish() const {
    float sum = tree<0, width>();
    std::uint32_t peak = peak_;
    KEEL_DETAIL_UNROLL
    for (int step = 1; step < warp_threads; step *= 2) {
      sum = math::add(sum, from_partner(sum, step));
      peak = max(peak, __shfl_xor_sync(whole_warp, peak, step));
    }
    return {sum, peak};
  }

 private:
  __device__ KEEL_INLINE void add(int column, std::uint32_t magnitude) {
    asm("fma.rn.f32 %0, %1, %1, %0;" : "+f"(sums_.lane[column]) : "r"(magnitude));
    peak_ = max(peak_, magnitude);
  }

  template <int First, int Count>
  __device__ KEEL_INLINE float tree() const {
    if constexpr (Count == 1) {
      return sums_.lane[First];
    } else {
      return math::add(tree<First, Count / 2>(), tree<First + Count / 2, Count / 2>());
    }
  }

  Floats<width> sums_ = {};
  std::uint32_t peak_ = 0;
};

template <Element T>
__device__ KEEL_INLINE ChunkStats warp_stats(T const* chunk, int count) {
  constexpr int width = pack_size<T>;
  constexpr int line = line_elements<T>;
  constexpr int in_flight = 4;

  LaneColumns<T> columns;
  T const* data = chunk + lane_id() * width;
  int left = count - lane_id() * width;
  if (is_pack_aligned(chunk)) {
#pragma unroll 1
    for (int rounds = count / (in_flight * line); rounds > 0; --rounds) {
      uint4 packs[in_flight];
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < in_flight; ++i) packs[i] = load_pack(data + i * line);
      KEEL_DETAIL_UNROLL
      for (uint4 const pack : packs) columns.add(pack);
      data += in_flight * line;
      left -= in_flight * line;
    }
#pragma unroll 1
    for (; left >= width; left -= line, data += line) {
      columns.add(load_pack(data));
    }
  }
#pragma unroll 1
  for (; left >= width; left -= line, data += line) columns.add(data, width);
  if (left > 0) columns.add(data, left);
  ChunkStats const stats = columns.finish();
  return fits_fp32(stats.peak) ? stats : careful_warp_stats(chunk, count);
}

/// How `stats_kernel` gets a chunk's statistics: by reading gradients that are `T` or `float`.
template <Element T>
struct ReadChunk {
  __device__ KEEL_INLINE ChunkStats operator()(Segment const& segment, std::int64_t offset,
                                               int count) const {
    if (segment.grads == nullptr) return {};
    return std::same_as<T, float> || segment.grad_type == DType::f32
               ? warp_stats(static_cast<float const*>(segment.grads) + offset, count)
               : warp_stats(static_cast<T const*>(segment.grads) + offset, count);
  }
};

/// A warp takes a chunk at a time. Chunks meet in a record in shared memory, and blocks in `total`.
template <std::invocable<Segment const&, std::int64_t, int> Measure>
__global__ void __launch_bounds__(stats_shape.threads)
    stats_kernel(Table<Segment> table, Measure measure, ChunkStats* chunks, GradRecord* total) {
  __shared__ GradRecord record;
  constexpr unsigned words = sizeof record / sizeof(std::uint64_t);
  static_assert(words <= stats_shape.threads);
  if (threadIdx.x < words) reinterpret_cast<std::uint64_t*>(&record)[threadIdx.x] = 0;
  __syncthreads();

  for (std::int64_t chunk = warp_in_grid(); chunk < table.chunks; chunk += warps_in_grid()) {
    Segment const segment = table.row_of_chunk(chunk);
    std::int64_t const offset = (chunk - segment.first_chunk) * chunk_size;
    auto const count = static_cast<int>(least<std::int64_t>(chunk_size, segment.count - offset));
    ChunkStats const stats = measure(segment, offset, count);
    if (lane_id() == 0) {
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

}  // namespace keel::detail

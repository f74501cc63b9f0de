#pragma once

#include <cstdint>

#include <keel/cuda/detail/pack.cuh>
#include <keel/math/detail/step/stats.hpp>

namespace keel::detail {

// The shuffles are written out because their order is part of the result, and CUB promises none.

/// `__shfl_xor_sync` without the register moves that it adds, which count for a small tensor.
__device__ KEEL_INLINE float from_partner(float x, int step) {
  float other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(x), "r"(step));
  return other;
}

__device__ KEEL_INLINE std::uint32_t warp_max(std::uint32_t x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(whole_warp, x);
#else
  KEEL_DETAIL_UNROLL
  for (int step = 1; step < warp_threads; step *= 2) {
    asm volatile("{ .reg .b32 y; shfl.sync.bfly.b32 y, %0, %1, 31, -1; max.u32 %0, %0, y; }"
                 : "+r"(x)
                 : "r"(step));
  }
  return x;
#endif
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

/// One lane's 16 bytes of every line of a chunk, in the order that math/detail/step/stats.hpp lays
/// down.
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

  /// Adds elements [begin, end) of a pack that is not all there. `data` is the first of them.
  __device__ KEEL_INLINE void add(T const* data, int begin, int end) {
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < width; ++i) {
      if (i >= begin && i < end) add(i, load_bits(data + (i - begin)) & magnitude_mask);
    }
  }

  /// Puts the columns in their places, after packs that started `head` elements into each line.
  template <int Step = 1>
  __device__ KEEL_INLINE void rotate(int head) {
    if ((head & Step) != 0) {
      // Lane by lane, because nvcc holds floats that are copied whole as integers.
      float moved[width];
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < width; ++i) {
        float const sum = sums_.lane[(i + width - Step) % width];
        moved[i] = i < Step ? __shfl_sync(whole_warp, sum, lane_id() + warp_threads - 1) : sum;
      }
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < width; ++i) sums_.lane[i] = moved[i];
    }
    if constexpr (2 * Step < width) rotate<2 * Step>(head);
  }

  /// The whole warp's result, in every lane.
  __device__ KEEL_INLINE ChunkStats finish() const {
    float sum = tree<0, width>();
    KEEL_DETAIL_UNROLL
    for (int step = 1; step < warp_threads; step *= 2)
      sum = math::add(sum, from_partner(sum, step));
    return {sum, warp_max(peak_)};
  }

 private:
  __device__ KEEL_INLINE void add(int column, std::uint32_t magnitude) {
    asm("fma.rn.f32 %0, %1, %1, %0;" : "+f"(sums_.lane[column]) : "r"(magnitude));
    peak_ = (max)(peak_, magnitude);
  }

  template <int First, int Count>
  __device__ KEEL_INLINE float tree() const {
    if constexpr (Count == 1) {
      return sums_.lane[First];
    } else {
      return math::add(tree<First, Count / 2>(), tree<First + Count / 2, Count / 2>());
    }
  }

  Floats<width> sums_;
  std::uint32_t peak_;
};

}  // namespace keel::detail

#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <keel/core/detail/exact_sum.hpp>
#include <keel/cuda/error.cuh>

namespace keel::detail {

inline constexpr int warp_threads = 32;
inline constexpr unsigned whole_warp = 0xffffffffU;

struct LaunchShape {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;  ///< Beyond what the kernel declares.
};

/// What a launch needs to know of where it goes.
struct LaunchTarget {
  cudaStream_t stream;
  int architecture;  ///< As in `sm_90`.
  int sm_count;
  int max_blocks;  ///< 0 for no cap.

  /// Kernels loop over the work that a smaller grid leaves.
  [[nodiscard]] std::int64_t capped(std::int64_t blocks) const {
    return least<std::int64_t>(blocks, max_blocks > 0 ? max_blocks : 1 << 30);
  }
};

/// Launches a kernel and reports the launch's own error, not one that the user's code left behind.
template <class... Args>
  requires(std::is_trivially_copyable_v<Args> && ...)
void launch(char const* name, void (*kernel)(Args...), LaunchShape shape, cudaStream_t stream,
            std::type_identity_t<Args>... args) {
  if (shape.blocks == 0) return;
  void* pointers[] = {&args...};
  // CUDA 12 has no overload that takes the kernel as it is.
  check_cuda(cudaLaunchKernel(reinterpret_cast<void const*>(kernel),
                              dim3(static_cast<unsigned>(shape.blocks)),
                              dim3(static_cast<unsigned>(shape.threads)), pointers,
                              static_cast<std::size_t>(shape.shared_bytes), stream),
             "launching the ", name, " kernel");
}

/// The block's `LaunchShape::shared_bytes`.
__device__ KEEL_INLINE uint4* launch_shared_memory() {
  extern __shared__ uint4 keel_shared_memory[];
  return keel_shared_memory;
}

__device__ KEEL_INLINE int lane_id() { return static_cast<int>(threadIdx.x % warp_threads); }

/// The shuffle shows ptxas that a warp's lanes agree, so what follows from this can use its uniform
/// registers and branches. All lanes call together.
__device__ KEEL_INLINE int warp_id() {
  return __shfl_sync(whole_warp, static_cast<int>(threadIdx.x / warp_threads), 0);
}

/// As a balanced tree, neighbours first. All lanes call, and each gets the sum.
__device__ KEEL_INLINE double sum_over_warp(double x) {
  KEEL_DETAIL_UNROLL
  for (int step = 1; step < warp_threads; step *= 2) x += __shfl_xor_sync(whole_warp, x, step);
  return x;
}
__device__ KEEL_INLINE int warps_in_block() { return static_cast<int>(blockDim.x / warp_threads); }

__device__ KEEL_INLINE std::int64_t warp_in_grid() {
  return std::int64_t{blockIdx.x} * warps_in_block() + warp_id();
}

__device__ KEEL_INLINE std::int64_t warps_in_grid() {
  return std::int64_t{gridDim.x} * warps_in_block();
}

}  // namespace keel::detail

#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include <keel/core/bits.hpp>
#include <keel/cuda/error.cuh>

namespace keel::detail {

inline constexpr int warp_threads = 32;
inline constexpr unsigned whole_warp = 0xffffffffU;

struct LaunchShape {
  int threads;
  int blocks_per_sm;  ///< The grid stops growing here, and blocks loop over the work that is left.
  int resident = 1;   ///< Blocks that must fit an SM. Left to itself, ptxas spills to fit more.

  [[nodiscard]] KEEL_HD constexpr int warps() const { return threads / warp_threads; }
};

// Chosen by counting bytes in flight, not by timing.
inline constexpr LaunchShape stats_shape{.threads = 128, .blocks_per_sm = 64};
inline constexpr LaunchShape elementwise_shape{.threads = 128, .blocks_per_sm = 256, .resident = 5};
inline constexpr int decide_threads = 256;

/// Launches a kernel and reports the launch's own error, not one that the user's code left behind.
template <class... Args>
  requires(std::is_trivially_copyable_v<Args> && ...)
void launch(char const* name, void (*kernel)(Args...), std::int64_t blocks, int threads,
            cudaStream_t stream, std::type_identity_t<Args>... args) {
  if (blocks == 0) return;
  void* pointers[] = {&args...};
  // CUDA 12 has no overload that takes the kernel as it is.
  check_cuda(
      cudaLaunchKernel(reinterpret_cast<void const*>(kernel), dim3(static_cast<unsigned>(blocks)),
                       dim3(static_cast<unsigned>(threads)), pointers, 0, stream),
      "launching the ", name, " kernel");
}

__device__ KEEL_INLINE int lane_id() { return static_cast<int>(threadIdx.x % warp_threads); }

__device__ KEEL_INLINE std::int64_t warp_in_grid() {
  return (std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / warp_threads;
}

__device__ KEEL_INLINE std::int64_t warps_in_grid() {
  return std::int64_t{gridDim.x} * (blockDim.x / warp_threads);
}

/// `PlainCombine` for words that other threads write too. Integer atomics commute exactly.
struct AtomicCombine {
  __device__ static void add(std::uint64_t& word, std::uint64_t x) {
    if (x != 0) atomicAdd(reinterpret_cast<unsigned long long*>(&word), x);
  }
  __device__ static void max(std::uint64_t& word, std::uint64_t x) {
    if (x != 0) atomicMax(reinterpret_cast<unsigned long long*>(&word), x);
  }
};

}  // namespace keel::detail

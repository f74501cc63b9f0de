#pragma once

#include <cstddef>

#include <keel/cuda/backend.cuh>

#include "support/timer.hpp"

namespace bench {

using keel::detail::check_cuda;

inline keel::Cuda const cuda{cudaStreamPerThread};

inline cudaDeviceProp const& device_properties() {
  static cudaDeviceProp const properties = [] {
    cudaDeviceProp found{};
    check_cuda(cudaGetDeviceProperties(&found, 0), "finding a device");
    return found;
  }();
  return properties;
}

inline constexpr std::size_t cache_line = 128;

/// Reads, because written lines would go to memory during the work that follows.
__global__ static void read_lines(char const volatile* data, std::size_t bytes) {
  std::size_t const step = std::size_t{gridDim.x} * blockDim.x * cache_line;
  for (auto at = (blockIdx.x * blockDim.x + threadIdx.x) * cache_line; at < bytes; at += step) {
    [[maybe_unused]] char const value = data[at];
  }
}

/// A `Timer` for work on the per-thread stream. It first empties the L2 cache, as a model's passes
/// would have. That also keeps the device busy while the host launches the work.
inline double device_seconds(Work const& work) {
  static auto const bytes = 2 * static_cast<std::size_t>(device_properties().l2CacheSize);
  static void const* const filler = [] {
    keel::detail::Device<keel::Cuda> const device(cuda);
    void* const memory = device.allocate(bytes, keel::detail::Lifetime::state);
    device.zero(memory, bytes);
    return memory;
  }();
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  check_cuda(cudaEventCreate(&start), "creating an event");
  check_cuda(cudaEventCreate(&stop), "creating an event");
  keel::detail::launch("eviction", read_lines, {device_properties().multiProcessorCount, 256},
                       cuda.stream, static_cast<char const*>(filler), bytes);
  cudaEventRecord(start, cuda.stream);
  work();
  cudaEventRecord(stop, cuda.stream);
  check_cuda(cudaEventSynchronize(stop), "timing");
  check_cuda(cudaGetLastError(), "a baseline kernel");
  float milliseconds = 0;
  cudaEventElapsedTime(&milliseconds, start, stop);
  cudaEventDestroy(start);
  cudaEventDestroy(stop);
  return milliseconds / 1e3;
}

}  // namespace bench

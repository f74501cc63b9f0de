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

/// A `Timer` for work on the per-thread stream. It first overwrites the L2 cache, as a model's
/// passes would have. That also keeps the device busy while the host launches the work.
inline double device_seconds(Work const& work) {
  static keel::detail::Device<keel::Cuda> const device(cuda);
  static auto const cache_bytes = static_cast<std::size_t>(device_properties().l2CacheSize);
  static void* const filler = device.allocate(cache_bytes, keel::detail::Lifetime::state);
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  check_cuda(cudaEventCreate(&start), "creating an event");
  check_cuda(cudaEventCreate(&stop), "creating an event");
  device.zero(filler, cache_bytes);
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

#pragma once

#include <keel/cuda/error.cuh>

#include "support/compare.hpp"

namespace bench {

/// A `Timer` for work on the per-thread stream.
inline double device_seconds(Work const& work) {
  using keel::detail::check_cuda;
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  check_cuda(cudaEventCreate(&start), "creating an event");
  check_cuda(cudaEventCreate(&stop), "creating an event");
  cudaEventRecord(start, cudaStreamPerThread);
  work();
  cudaEventRecord(stop, cudaStreamPerThread);
  check_cuda(cudaEventSynchronize(stop), "timing");
  check_cuda(cudaGetLastError(), "a baseline kernel");
  float milliseconds = 0;
  cudaEventElapsedTime(&milliseconds, start, stop);
  cudaEventDestroy(start);
  cudaEventDestroy(stop);
  return milliseconds / 1e3;
}

}  // namespace bench

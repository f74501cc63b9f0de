// Takes a norm on the device. Without one, it expects keel's error.

#define KEEL_NO_NVTX
#include <keel/cuda/backend.cuh>
#include <keel/ops/grad_stats.hpp>

#if defined(NVTX_VERSION)
#error "KEEL_NO_NVTX has let NVTX in"
#endif

int main() {
  float const values[] = {3, 4};
  float* data = nullptr;
  bool const has_device = cudaMalloc(&data, sizeof values) == cudaSuccess;
  cudaMemcpy(data, values, sizeof values, cudaMemcpyHostToDevice);
  try {
    return keel::grad_stats(keel::Cuda{nullptr}, data, 2).norm == 5 ? 0 : 1;
  } catch (keel::CudaError const&) {
    return has_device ? 1 : 0;
  }
}

// Runs one profiled step, for check_counts.py: step_traffic TENSORS ELEMENTS_EACH ZERO_GRADS

#include <cuda_profiler_api.h>
#include <thrust/device_vector.h>

#include <iostream>
#include <string>

#include <keel/keel.cuh>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: step_traffic TENSORS ELEMENTS_EACH ZERO_GRADS\n";
    return 2;
  }
  std::size_t const tensors = std::stoul(argv[1]);
  std::size_t const count = std::stoul(argv[2]);
  thrust::device_vector<keel::half> weights(tensors * count, keel::half(1));
  thrust::device_vector<keel::half> grads(tensors * count, keel::half(0.5));
  thrust::device_vector<float> loss(1, 2);
  keel::Parameters<keel::half> params;
  for (std::size_t i = 0; i < tensors; ++i) {
    params.add(std::to_string(i), weights.data().get() + i * count, grads.data().get() + i * count,
               count);
  }
  keel::Optimizer opt{keel::Cuda{cudaStreamPerThread},
                      params,
                      keel::DynamicScale{},
                      keel::ClipNorm{},
                      keel::CosineDecay{.total = 10},
                      keel::Options{.zero_grads = argv[3][0] == '1'}};
  cudaProfilerStart();
  opt.step_async(loss.data().get());
  cudaProfilerStop();
  return opt.report().applied() ? 0 : 1;
}

// Runs one profiled step, for check_counts.py: step_traffic STATE TENSORS ELEMENTS_EACH ZERO_GRADS
// With -DNARROW_KERNELS, it has 8-bit state and the fp8 copies in place of the other storages.

#include <cuda_profiler_api.h>

#include <iostream>
#include <string>
#include <vector>

#include <keel/ops/update.hpp>
#include <keel/optimizer.cuh>

namespace {

keel::Cuda const cuda{cudaStreamPerThread};

template <keel::Element T>
struct Filled : keel::detail::Buffer<keel::Cuda> {
  Filled(std::size_t count, T value)
      : Buffer(keel::detail::Device<keel::Cuda>(cuda), count * sizeof(T),
               keel::detail::Lifetime::state) {
    keel::detail::Device<keel::Cuda>(cuda).upload(data(), std::vector(count, value).data(),
                                                  bytes());
  }
  T* at(std::size_t index) const { return static_cast<T*>(data()) + index; }
};

template <keel::Element T, keel::StatePolicy State, keel::Fp8Copy Copy = keel::Fp8Copy::none,
          std::same_as<keel::Fp8>... Fp8>
int profile(std::size_t tensors, std::size_t count, bool zero_grads) {
  Filled<T> const weights(tensors * count, 1);
  Filled<T> const grads(tensors * count, 0.5);
  Filled<float> const loss(1, 2);
  keel::Parameters<T> params;
  for (std::size_t i = 0; i < tensors; ++i)
    params.add(std::to_string(i), weights.at(i * count), grads.at(i * count), count, {.fp8 = Copy});
  keel::Optimizer opt{cuda,
                      params,
                      State{},
                      Fp8{}...,
                      keel::DynamicScale{},
                      keel::ClipNorm{},
                      keel::CosineDecay{.total = 10},
                      keel::Options{.zero_grads = zero_grads}};
  cudaProfilerStart();
  opt.step_async(loss.at(0));
  cudaProfilerStop();
#if defined(BARE_KERNELS)
  keel::update_async(cuda, keel::AdamW{}, keel::UpdateTensor<T, T, State>{});
#endif
  return opt.report().applied() ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: step_traffic STATE TENSORS ELEMENTS_EACH ZERO_GRADS\n";
    return 2;
  }
  std::string const state = argv[1];
#if defined(NARROW_KERNELS)
  using enum keel::Fp8Copy;
  auto run = profile<keel::bfloat16, keel::Int8State>;
  if (state == "stochastic_int8") run = profile<keel::bfloat16, keel::StochasticInt8State>;
  if (state == "fp8") run = profile<keel::half, keel::Fp32State, per_tensor, keel::Fp8>;
  if (state == "mxfp8") run = profile<keel::half, keel::Fp32State, mxfp8, keel::Fp8>;
#else
  auto run = profile<keel::half, keel::Fp32State>;
  if (state == "remainder") run = profile<keel::bfloat16, keel::RemainderState>;
  if (state == "stochastic") run = profile<keel::bfloat16, keel::StochasticState>;
#endif
  return run(std::stoul(argv[2]), std::stoul(argv[3]), argv[4][0] == '1');
}

// Needs a CUDA build of LibTorch. It launches none of LibTorch's own kernels.

#include <c10/cuda/CUDAGuard.h>

#include <keel/interop/libtorch.cuh>

#include "interop/support.hpp"

namespace test {

/// Slow, so that work which does not wait for it sees the old values.
__global__ void fill_late_kernel(float* data, float value) {
  for (int i = 0; i < 2000; ++i) __nanosleep(1000);
  data[threadIdx.x] = value;
}

TEST_CASE("a step is in order with LibTorch's current stream, whichever that is") {
  if (!torch::cuda::is_available()) skip("there is no CUDA device");
  constexpr int count = 64;
  c10::cuda::CUDAStream const own = c10::cuda::getStreamFromPool();
  at::Tensor const w = torch::ones({count}).to(at::kCUDA).requires_grad_();
  keel::TorchOptimizer opt{keel::Cuda{own}, named({{"w", w}}), keel::Sgd{.lr = 1}};

  float expected = 1;
  for (c10::cuda::CUDAStream const current :
       {own, c10::cuda::getStreamFromPool(), c10::cuda::getDefaultCUDAStream()}) {
    c10::cuda::CUDAStreamGuard const guard(current);
    w.mutable_grad() = torch::zeros({count}).to(at::kCUDA);
    fill_late_kernel<<<1, count, 0, current>>>(w.grad().data_ptr<float>(), 2);
    opt.step_async();
    expected -= 2;
    CHECK(w.detach().cpu().equal(torch::full({count}, expected)));
  }

  at::Tensor const on_host = torch::ones({2}).requires_grad_();
  check_refused([&] { decltype(opt) const other{keel::Cuda{own}, named({{"h", on_host}})}; },
                {"'h' is on cpu", "cuda:0"});
}

}  // namespace test

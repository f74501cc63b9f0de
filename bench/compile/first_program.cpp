// The least that a user compiles: one optimizer and one step.

#if defined(__CUDACC__)
#if __has_include(<keel/cuda_optimizer.cuh>)  // It is also built against older commits.
#include <keel/cuda_optimizer.cuh>
#else
#include <keel/optimizer.cuh>
#endif
using Backend = keel::Cuda;
#else
#include <keel/optimizer.hpp>
using Backend = keel::Cpu;
#endif

bool one_step(keel::half* weights, keel::half* grads, float loss) {
  keel::Parameters<keel::half> params;
  params.add("weights", weights, grads, 1000);
  keel::Optimizer opt{Backend{}, params, keel::AdamW{}, keel::DynamicScale{}, keel::ClipNorm{}};
  return opt.step(loss).applied();
}

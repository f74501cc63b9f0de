// One engine and one update.

#if defined(__CUDACC__)
#include <keel/keel.cuh>
using Backend = keel::Cuda;
#else
#include <keel/keel.hpp>
using Backend = keel::Cpu;
#endif

bool one_update(keel::half* weights, keel::half* grads, float loss) {
  keel::Parameters<keel::half> params;
  params.add("weights", weights, grads, 1000);
  keel::Engine engine{Backend{}, params, keel::AdamW{}, keel::DynamicScale{}, keel::ClipNorm{}};
  for (keel::MicroBatch const& batch : engine.micro_batches()) engine.begin(batch, 1).finish(loss);
  return engine.step().applied();
}

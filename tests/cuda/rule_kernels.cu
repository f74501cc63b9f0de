// The tensor pass, the average and Muon's own kernels, for check_kernels.py.

#include <keel/cuda_optimizer.cuh>
#include <keel/muon.cuh>

void instantiate(keel::Cuda cuda, keel::Parameters<keel::bfloat16> const& params) {
  keel::Optimizer opt{cuda, params, keel::Lamb{}, keel::Group{"m", keel::Muon{}},
                      keel::WeightAverage{}};
  opt.step_async();
}

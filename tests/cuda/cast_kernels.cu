// The casts that models use most, and the one that takes the most registers, for check_kernels.py.

#include <keel/cuda/detail/casts/loops.cuh>
#include <keel/ops/quantize.hpp>

void instantiate(keel::Cuda cuda, keel::e4m3* codes, keel::bfloat16 const* x, float const* wide) {
  keel::quantize(cuda, keel::TensorFp8<keel::e4m3>{codes, nullptr}, x, {});
  keel::quantize(cuda, keel::Mxfp8<keel::e4m3>{codes, nullptr}, x, {});
  keel::quantize(cuda, keel::Nvfp4<>{}, wide, {});
}

#include <keel/quantize.cuh>

#include "casts_on.hpp"

namespace keel::python {
namespace {

Cuda on_stream(std::uintptr_t handle) { return {reinterpret_cast<cudaStream_t>(handle)}; }

}  // namespace

std::unique_ptr<Casts> cuda_casts() { return std::make_unique<CastsOn<Cuda, on_stream>>(); }

}  // namespace keel::python

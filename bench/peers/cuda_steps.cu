#include <keel/keel.cuh>

#include "peers/step_bridge.hpp"

/// On PyTorch's default stream. cuda_bench has the comparison with a copy.
extern "C" bench::Stepper* keel_open(char const* state, std::int64_t /*threads*/,
                                     keel::bfloat16* weights, keel::bfloat16* grads,
                                     std::int64_t count, double scale) {
  return bench::open_stepper(keel::Cuda{cudaStreamLegacy}, state, weights, grads, count, scale,
                             [](auto const& /*arrays*/) {});
}

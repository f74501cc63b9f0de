#include <keel/layers.cuh>

#include "peers/layer_bridge.hpp"
#include "peers/managed_memory.cuh"

/// On PyTorch's default stream.
extern "C" void keel_layer(bench::LayerCall const* call) {
  bench::run_layer(keel::Cuda{cudaStreamLegacy}, *call);
}

#include "peers/layer_bridge.hpp"

extern "C" void keel_layer(bench::LayerCall const* call) {
  bench::run_layer(keel::Cpu{.threads = static_cast<int>(call->threads)}, *call);
}

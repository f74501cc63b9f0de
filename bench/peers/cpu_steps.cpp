#include "cpu/same_bytes.hpp"
#include "peers/step_bridge.hpp"

extern "C" bench::Stepper* keel_open(char const* state, std::int64_t threads,
                                     keel::bfloat16* weights, keel::bfloat16* grads,
                                     std::int64_t count, double scale) {
  keel::Cpu const cpu{.threads = static_cast<int>(threads)};
  return bench::open_stepper(cpu, state, weights, grads, count, scale, [cpu](auto const& arrays) {
    bench::move_same_bytes(arrays, cpu.threads, false);
    bench::move_same_bytes(arrays, cpu.threads, true);
  });
}

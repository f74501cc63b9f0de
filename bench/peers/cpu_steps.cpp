#include <bit>
#include <string>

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

/// The same over a model's tensors, which are all bf16 or all fp32. A row of `table` has the
/// addresses of one's weights and gradients, and its count.
extern "C" bench::Stepper* keel_open_model(std::int64_t threads, std::int64_t const* table,
                                           std::int64_t tensors, std::int64_t bf16, double scale) {
  using keel::bfloat16;
  keel::Parameters<bfloat16> params;
  for (std::int64_t const* row = table; row < table + 3 * tensors; row += 3) {
    std::string const name = std::to_string(row - table);
    auto const add = [&]<keel::Element T>(T /*type*/) {
      params.add(name, std::bit_cast<T*>(row[0]), std::bit_cast<T*>(row[1]), row[2]);
    };
    bf16 != 0 ? add(bfloat16{}) : add(float{});
  }
  auto const opt = std::make_shared<
      keel::Optimizer<keel::Cpu, bfloat16, keel::DynamicScale, keel::ClipNorm, keel::Fp32State>>(
      keel::Cpu{.threads = static_cast<int>(threads)}, params,
      keel::DynamicScale{.initial = scale, .cap = scale});
  return new bench::Stepper{[opt] { opt->step_async(); }, {}, {}};
}

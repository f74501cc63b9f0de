// Built with --use_fast_math, which must not change a bit.

#include "support/model.hpp"

namespace test {

TEST_CASE("whole steps give the same bits on the device and the CPU") {
  constexpr std::size_t count = 9001;
  auto narrow = random_values<__half>(count, 1);
  auto wide = random_values<float>(count, 2);
  std::vector<__half> narrow_grads(count);
  std::vector<float> wide_grads(count);
  keel::Parameters<__half> host_params;
  host_params.add("narrow", narrow.data(), narrow_grads.data(), count);
  host_params.add("wide", wide.data(), wide_grads.data(), count);

  Tensor<__half> const device_narrow(narrow, 3);
  Tensor<float> const device_wide(wide);
  keel::Parameters<__half> device_params;
  device_narrow.add_to(device_params, "narrow");
  device_wide.add_to(device_params, "wide");

  keel::AdamW const rule{.lr = 0.01, .weight_decay = 0.1};
  keel::StaticScale const scale{.value = 100};
  keel::CosineDecay const schedule{.warmup = 2, .total = 11};
  keel::Optimizer on_host{keel::Cpu{}, host_params, rule, scale, keel::ClipNorm{}, schedule};
  keel::Optimizer on_device{backend(), device_params, rule, scale, keel::ClipNorm{}, schedule};
  // The first step's second moments are subnormal; the others take the careful sum.
  for (unsigned step = 0; double const size : {1e-17, 100.0, 1e25, 1.0, 1e-30, 30.0, 5.0}) {
    std::ranges::copy(random_values<__half>(count, ++step, std::min(size, 1e4)),
                      narrow_grads.begin());
    std::ranges::copy(random_values<float>(count, step + 50, size), wide_grads.begin());
    device_narrow.grads.set(narrow_grads);
    device_wide.grads.set(wide_grads);
    keel::StepReport const expected = on_host.step();
    keel::StepReport const actual = on_device.step();
    REQUIRE(actual.applied());
    CHECK(actual.grad_norm == expected.grad_norm);
    CHECK(actual.lr == expected.lr);
    CHECK(same_bits(on_device.master("narrow"), on_host.master("narrow")));
    CHECK(same_bits(on_device.slot("wide", 1), on_host.slot("wide", 1)));
    CHECK(same_bits(device_narrow.weights.get(), narrow));
    CHECK(same_bits(device_wide.weights.get(), wide));
  }
}

}  // namespace test

// Built with -ffast-math or --use_fast_math.

#include <cmath>

#include <keel/math/detail/layers/exp_log.hpp>

#include "support/model.hpp"

namespace test {

TEST_CASE("faults are found under fast-math") {
  for (Backend const& path : paths()) {
    for (std::uint32_t const bits : {0x7f800000U, 0xff800000U, 0x7fc00000U}) {
      INFO(describe(path) << ", bits " << bits);
      auto const bad = std::bit_cast<float>(keel::detail::opaque(bits));
      Tensor<half> const narrow(std::vector<half>(1003, 1));
      Tensor<float> const wide(std::vector<float>(1003, 1));
      keel::Parameters<half> params;
      narrow.add_to(params, "narrow");
      wide.add_to(params, "wide");
      Full<half, keel::AdamW> opt{path, params, no_decay};

      for (std::int64_t const index : {5, 1002}) {
        narrow.grads.poke(index, half::from_bits(keel::detail::Binary16::narrow(bits)));
        CHECK(opt.step().index == index);
        narrow.grads.fill(1);
        wide.grads.poke(index, bad);
        CHECK(opt.step().tensor == "wide");
        wide.grads.fill(1);
      }
      CHECK(opt.step(bad).cause == keel::Cause::non_finite_loss);
      CHECK(opt.updates() == 0);
      check_refused([&] { keel::StaticScale{bad}.validate(); }, {"StaticScale.value"});

      wide.weights.poke(7, bad);
      check_refused<keel::TrainingError>([&] { opt.step(); }, {"'wide' at index 7"});
    }
  }
}

TEST_CASE("the exponential's rounding trick survives fast-math") {
  for (float const x : random_values<float>(200, 1, 80)) {
    check_near(keel::detail::exponential(x), std::exp(double{x}), 3e-7);
  }
}

TEST_CASE("the norm of subnormals survives flushing") {
  Array<float> const tiny({std::bit_cast<float>(3U), std::bit_cast<float>(4U)});
  for (Backend const& path : paths()) {
    check_near(keel::grad_stats(path, tiny.data(), 2).norm * 0x1p149, 5, 1e-12);
  }
}

}  // namespace test

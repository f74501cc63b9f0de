#include <algorithm>
#include <cmath>

#include <keel/policy/any_scale.hpp>
#include <keel/policy/detector.hpp>

#include "support/catch.hpp"

namespace test {

/// A scale policy under a model whose largest stored gradient is `peak`, and whose largest one
/// inside the backward pass is `hidden`.
struct ScaledRun {
  keel::AnyScale policy;
  keel::AnyScale::State state = policy.start();
  int skips = 0;

  [[nodiscard]] double scale() const { return policy.scale(state); }

  bool step(double peak, double hidden = 0) {
    keel::StepFacts facts;
    facts.loss_scale = scale();
    facts.max_stored = hidden * scale() > 65504 ? 0 : std::min(peak * scale(), 65504.0);
    bool const applied = std::max(peak, hidden) * scale() <= 65504;
    facts.non_finite = applied ? 0 : 1;
    policy.observe(state, facts, keel::NonFinite::inspect({}, facts));
    skips += applied ? 0 : 1;
    return applied;
  }

  void steps(int count, double peak, double hidden = 0) {
    for (int i = 0; i < count; ++i) step(peak, hidden);
  }
};

TEST_CASE("headroom scaling comes down from 2^32 in four skips at most") {
  for (int exponent = -6; exponent <= 15; ++exponent) {
    double const peak = std::ldexp(1, exponent);
    for (double const hidden : {0.0, peak}) {
      ScaledRun run{keel::HeadroomScale{.initial = 0x1p32}};
      ScaledRun halving{keel::DynamicScale{.initial = 0x1p32}};
      run.steps(100, peak, hidden);
      halving.steps(100, peak, hidden);
      CHECK(run.skips <= 4);
      CHECK(halving.skips > 10);
    }
  }
}

TEST_CASE("headroom scaling backs off by 4 to 256 whatever shift was saved") {
  keel::HeadroomScale const policy{.initial = 0x1p20};
  auto const after_overflow = [&](std::int64_t shift) {
    auto state = policy.start();
    state.shift = shift;
    policy.observe(state, {}, keel::Cause::scale_too_high);
    return policy.scale(state);
  };
  CHECK(after_overflow(INT64_MIN) == 0x1p18);
  CHECK(after_overflow(0) == 0x1p18);
  CHECK(after_overflow(INT64_MAX) == 0x1p12);
}

TEST_CASE("headroom scaling climbs from 1 and settles below the limit") {
  for (double const peak : {3e-6, 1e-3, 0.7, 900.0}) {
    ScaledRun run{keel::HeadroomScale{.initial = 1}};
    run.steps(50, peak);
    CHECK(run.skips == 0);
    CHECK(run.scale() * peak > 2048);
    CHECK(run.scale() * peak <= 4096);
    int exponent = 0;
    CHECK(std::frexp(run.scale(), &exponent) == 0.5);
  }
}

TEST_CASE("headroom scaling remembers a ceiling that it cannot measure") {
  ScaledRun run{keel::HeadroomScale{.initial = 1, .window = 500}};
  run.steps(400, 1e-3, 10);
  CHECK(run.skips == 1);
  CHECK(run.scale() == 4096);
  run.steps(200, 1e-3, 10);
  CHECK(run.skips == 2);
  run.steps(500, 1e-3, 1e-3);
  CHECK(run.scale() == 8192);
}

TEST_CASE("an overflow that is in sight or happens at every scale sets no ceiling") {
  ScaledRun run{keel::HeadroomScale{}};
  run.steps(50, 0.01);
  double const settled = run.scale();
  run.step(1);
  run.steps(400, 0.01);
  CHECK(run.scale() == settled);
  run.steps(10, 0.01, 1e30);
  run.steps(50, 0.01);
  CHECK(run.scale() == settled);
}

TEST_CASE("headroom scaling stops at its cap under zero gradients") {
  ScaledRun run{keel::HeadroomScale{}};
  run.steps(300, 0);
  CHECK(run.scale() == 0x1p32);
}

}  // namespace test

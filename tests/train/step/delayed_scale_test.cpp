#include <cmath>

#include "support/casts.hpp"
#include "support/low_precision.hpp"

#if defined(__CUDACC__)
#include "support/graph.cuh"
#endif

namespace test {

/// A model with an activation "x" and a gradient "dy", whose sizes a test chooses step by step.
struct DelayedRun {
  static constexpr std::int64_t count = 1000;

  Tensor<half> tensor{std::vector<half>(64, 1.0F)};
  keel::Parameters<half> params;
  keel::ScaleId<keel::e4m3> x = params.declare_scale<keel::e4m3>("x");
  keel::ScaleId<keel::e5m2> dy = params.declare_scale<keel::e5m2>("dy");
  Array<float> values{std::vector<float>(count)};
  Array<std::uint8_t> codes{std::vector<std::uint8_t>(count)};
  Fp8Optimizer opt;

  explicit DelayedRun(keel::Fp8 policy = {.history = 3}, keel::Recovery recovery = no_recovery)
      : opt(backend(), with_tensor(), policy, recovery) {
    tensor.grads.fill(1);
  }

  /// Casts values of 1, but for the first `some`.
  template <keel::Fp8Type Code>
  void cast(keel::ScaleId<Code> id, float value, std::int64_t some = count) const {
    std::vector<float> all(count, 1.0F);
    std::fill_n(all.begin(), some, value);
    values.set(all);
    keel::quantize(backend(),
                   keel::DelayedFp8{reinterpret_cast<Code*>(codes.data()), opt.fp8_scale(id)},
                   values.data(), {1, count});
  }

  keel::StepReport step(float value, std::int64_t some = count) {
    cast(x, value, some);
    return opt.step();
  }

  template <keel::Fp8Type Code>
  [[nodiscard]] float scale(keel::ScaleId<Code> id) const {
    keel::TensorScale const now = keel::detail::fetch(device(), opt.fp8_scale(id).scale);
    CHECK(now.inverse == 1 / now.scale);
    return now.scale;
  }

 private:
  keel::Parameters<half> const& with_tensor() {
    tensor.add_to(params, "w", {.fp8 = keel::Fp8Copy::per_tensor});
    return params;
  }
};

TEST_CASE("a delayed scale follows the largest value in its history, and forgets it in time") {
  DelayedRun run;
  CHECK(run.scale(run.x) == 1);
  std::vector<float> scales;
  for (float const amax : {4.0F, 7.0F, 2.0F, 0.0F, 2.0F, 1.0F}) {
    CHECK(run.step(amax).cause == keel::Cause::none);
    scales.push_back(run.scale(run.x));
  }
  // A tensor of zeros takes no place in the history.
  CHECK(scales == std::vector<float>{56, 32, 32, 32, 32, 112});
  CHECK(run.scale(run.dy) == 1);

  DelayedRun other({.margin = 3});
  other.cast(other.dy, 2);
  other.cast(other.dy, -7);
  other.opt.step();
  CHECK(other.scale(other.dy) == 57344.0F / 8 / 7);
}

TEST_CASE(
    "heavy saturation skips the step and backs the scale off, and light saturation does not") {
  DelayedRun run;
  run.step(1);
  CHECK(run.step(4, 1).cause == keel::Cause::none);
  std::vector<float> const before = run.opt.master("w");
  keel::StepReport const report = run.step(64, 20);
  CHECK((report.cause == keel::Cause::fp8_saturation && !report.applied()));
  check_mentions(explain(report), {"skipped", "2% of 'x' saturated", "Fp8.margin"});
  CHECK(run.opt.master("w") == before);
  CHECK(run.scale(run.x) == 3.5F);
  CHECK(run.step(64, 20).cause == keel::Cause::none);
}

TEST_CASE("a step that is not finite enters no history") {
  DelayedRun run;
  run.step(2);
  auto const check_unmoved = [&](keel::StepReport const& report, keel::Cause cause) {
    CHECK((report.cause == cause && !report.applied()));
    CHECK(run.scale(run.x) == 112);
    CHECK(run.step(2).cause == keel::Cause::none);
    CHECK(run.scale(run.x) == 112);
  };
  run.cast(run.x, 1e30F);
  run.tensor.grads.poke(5, not_a_number());
  keel::StepReport const bad_gradient = run.opt.step();
  run.tensor.grads.fill(1);
  check_unmoved(bad_gradient, keel::Cause::non_finite_gradient);

  run.cast(run.x, 1e30F);
  check_unmoved(run.opt.step(infinity()), keel::Cause::non_finite_loss);

  run.cast(run.dy, infinity(), 1);
  keel::StepReport const bad_cast = run.step(1e30F);
  CHECK(bad_cast.tensor == "dy");
  CHECK(run.scale(run.dy) == 1);
  check_unmoved(bad_cast, keel::Cause::fp8_non_finite);
}

TEST_CASE("what a first scale flushes costs a step, and what a later one does is reported") {
  DelayedRun run;
  run.cast(run.dy, 0x1p-30F);
  keel::StepReport const first = run.opt.step();
  CHECK((first.cause == keel::Cause::fp8_calibration && !first.applied() && first.tensor == "dy"));
  run.cast(run.dy, 0x1p-30F);
  CHECK(run.step(1).cause == keel::Cause::none);

  CHECK(run.step(1e-9F, 250).cause == keel::Cause::none);
  keel::StepReport const later = run.step(1e-9F, 500);
  CHECK((later.cause == keel::Cause::fp8_underflow && later.applied()));
  CHECK((later.tensor == "x" && later.fp8_share == 0.5));
}

TEST_CASE("an outlier that has passed is forgotten as soon as it flushes a tensor") {
  for (bool const spoils_the_loss : {false, true}) {
    DelayedRun run({.history = 16});
    run.step(2);
    REQUIRE(run.step(1e7F, 8).cause == keel::Cause::fp8_saturation);
    run.cast(run.x, 1);
    keel::StepReport const report = run.opt.step(spoils_the_loss ? not_a_number() : 1);
    CHECK(report.cause ==
          (spoils_the_loss ? keel::Cause::non_finite_loss : keel::Cause::fp8_calibration));
    CHECK((!report.applied() && run.scale(run.x) == 112));
    CHECK(run.step(1).cause == keel::Cause::none);
  }
}

TEST_CASE("an outlier is forgotten in a tensor that is mostly zeros too") {
  DelayedRun run({.history = 16});
  run.step(1e7F, 8);
  CHECK(run.step(0, 990).cause == keel::Cause::fp8_calibration);
  CHECK(run.scale(run.x) == 224);
}

TEST_CASE("a tensor that is zero behind a flushed one starts from that one's range") {
  DelayedRun run;
  run.cast(run.x, 0);
  run.cast(run.dy, 0x1p-30F);
  REQUIRE(run.opt.step().cause == keel::Cause::fp8_calibration);
  CHECK(run.scale(run.x) == 224 * 0x1p30F);
}

TEST_CASE("heavy flushing is in the report of a step that has another cause") {
  DelayedRun run;
  run.step(1);
  run.tensor.grads.fill(1e-7F);
  keel::StepReport const report = run.step(1e-9F, 500);
  CHECK(report.cause == keel::Cause::underflow);
  check_mentions(to_string(report), {"50% of 'x' was flushed to zero in fp8"});
}

TEST_CASE("a batch that met a bad scale is retried under the new one") {
  DelayedRun run({}, {.rollback = {.budget = 0}});
  run.step(1);
  CHECK(run.step(100).retry());
  keel::StepReport const again = run.step(100);
  CHECK((again.applied() && again.attempts == 2 && again.skips == 0));
}

TEST_CASE("a rollback brings back the scales, their histories and the copies") {
  DelayedRun run({.history = 3}, {{.budget = 0}, {.every = 2, .skips = 2}});
  for (float const amax : {7.0F, 2.0F}) run.step(amax);
  std::vector<char> const then = tensor_state(run.opt);
  run.step(14);
  REQUIRE(run.scale(run.x) == 16);
  run.opt.step(not_a_number());
  keel::StepReport const report = run.opt.step(not_a_number());
  REQUIRE((report.action == keel::Action::roll_back && report.restored_step == 2));
  CHECK(run.scale(run.x) == 32);
  CHECK((tensor_state(run.opt) == then));
}

#if defined(__CUDACC__)
TEST_CASE("a captured cast and step keep their scales as eager ones do") {
  auto const train = [](bool captured) {
    DelayedRun run;
    auto const enqueue = [&] {
      keel::quantize(backend(),
                     keel::DelayedFp8{reinterpret_cast<keel::e4m3*>(run.codes.data()),
                                      run.opt.fp8_scale(run.x)},
                     run.values.data(), {1, DelayedRun::count});
      run.opt.step_async();
    };
    Graph const graph(backend().stream, enqueue);
    for (float const value : {1.0F, 50.0F, 50.0F, infinity(), 3.0F}) {
      run.values.fill(value);
      if (captured) {
        graph.replay();
      } else {
        enqueue();
      }
    }
    CHECK(run.opt.report().skips == 2);
    return tensor_state(run.opt);
  };
  CHECK((train(true) == train(false)));
}
#endif

}  // namespace test

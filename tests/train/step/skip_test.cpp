#include <cmath>
#include <sstream>

#include "support/model.hpp"

namespace test {

using keel::Cause;

TEST_CASE("a skipped step leaves warm state as it was and names the fault") {
  Tensor<half> const big(random_values<half>(70001, 1));
  Tensor<float> const last(random_values<float>(37, 2));
  keel::Parameters<half> params;
  big.add_to(params, "big");
  last.add_to(params, "last");
  Full<half, keel::AdamW> opt{backend(), params, keel::AdamW{.weight_decay = 0.1}, no_decay};
  big.grads.set(random_values<half>(70001, 3, 1000));
  last.grads.fill(1000);
  REQUIRE(opt.step().applied());

  auto const state = tensor_state(opt);
  auto const big_weights = big.weights.get();
  auto const last_weights = last.weights.get();
  last.grads.poke(36, not_a_number());
  keel::StepReport const report = opt.step(2.5);
  CHECK_FALSE(report.applied());
  CHECK(report.cause == Cause::scale_too_high);
  CHECK(std::isnan(report.grad_norm));
  CHECK(report.updates == 1);
  CHECK(report.attempts == 2);
  CHECK((tensor_state(opt) == state));
  CHECK(same_bits(big.weights.get(), big_weights));
  CHECK(same_bits(last.weights.get(), last_weights));
  CHECK(opt.grad_stats("last").first_non_finite == 36);
  CHECK(opt.grad_stats("big").norm == keel::grad_stats(backend(), big.grads.data(), 70001).norm);
  std::ostringstream text;
  text << report;
  check_mentions(text.str(), {"skipped", "'last' at index 36", "loss 2.5", "65536 -> 32768"});
}

TEST_CASE("a skipped step advances neither the schedule nor Adam's count") {
  auto const run = [](std::vector<float> const& gradients) {
    Single<half> const model({1, 2});
    Full<half, keel::AdamW> opt{backend(), model.params, keel::AdamW{.lr = 0.1}, unit_scale,
                                keel::LinearDecay{.total = 4}};
    for (float const gradient : gradients) {
      model.grads.fill(gradient);
      opt.step_async();
    }
    keel::StepReport const report = opt.report();
    CHECK(report.updates == 2);
    CHECK(report.skips == std::ssize(gradients) - 2);
    check_near(report.lr, 0.075, 1e-15);
    return tensor_state(opt);
  };
  CHECK((run({0.5, infinity(), 0.25}) == run({0.5, 0.25})));
}

TEST_CASE("bf16 without scaling is checked by default") {
  Single<bfloat16> const model({1, 2, 3});
  keel::Optimizer opt{backend(), model.params, keel::AdamW{}};
  CHECK_FALSE(opt.report().applied());
  model.grads.set({0, infinity(), 0});
  keel::StepReport const report = opt.step();
  CHECK(report.cause == Cause::non_finite_gradient);
  CHECK(report.index == 1);
  CHECK(model.weights.floats() == std::vector<float>{1, 2, 3});
}

TEST_CASE("gradients are cleared on a skip so that the next window is clean") {
  Single<half> const model(std::vector<half>(300, 0));
  Plain<half, keel::Sgd> opt{backend(), model.params, keel::Sgd{.lr = 1},
                             keel::Options{.zero_grads = true}};
  for (float const gradient : {infinity(), 1.0F}) {
    auto grads = model.grads.get();
    for (half& g : grads) g += gradient;
    model.grads.set(grads);
    CHECK(opt.step().applied() == (gradient == 1));
    CHECK(model.grads.floats() == std::vector<float>(300, 0));
  }
  CHECK(model.weights.floats() == std::vector<float>(300, -1));
}

TEST_CASE("a run that can only skip ends at its budget and stays ended") {
  Single<half> const model({1});
  keel::Optimizer opt{backend(), model.params, keel::StaticScale{.value = 128}, keel::Sgd{.lr = 1}};
  model.grads.fill(infinity());
  for (int i = 0; i < 99; ++i) opt.step_async();
  CHECK(opt.report().skips_in_a_row == 99);
  opt.step_async();
  model.grads.fill(128);
  opt.step_async();
  for (int i = 0; i < 2; ++i) {
    check_refused<keel::TrainingError>([&] { return opt.report(); },
                                       {"step 100", "'w' at index 0", "100 skips in a row"});
  }
  check_refused<keel::TrainingError>([&] { return opt.attempts(); }, {"step 100"});
  CHECK(opt.master("w")[0] == 1);

  opt.clear_error();
  CHECK(opt.step().applied());
  CHECK(opt.master("w")[0] == 0);
}

TEST_CASE("huge finite gradients are clipped and not zeroed") {
  for (float const gradient : {1e20F, 3e38F}) {
    Single<float> const model(std::vector<float>(100));
    model.grads.fill(gradient);
    Full<float, keel::AdamW> opt{backend(), model.params, keel::AdamW{.beta1 = 0}, unit_scale,
                                 no_decay};
    check_near(opt.step().grad_norm, 10.0 * gradient, 5e-6);
    for (float const clipped : opt.slot("w", 0)) check_near(clipped, 0.1, 3e-7);
  }
}

TEST_CASE("a gradient that Adam cannot square is skipped") {
  Tensor<bfloat16> const fine({1});
  Tensor<bfloat16> const huge(std::vector<bfloat16>(100, 1));
  keel::Parameters<bfloat16> params;
  fine.add_to(params, "fine");
  huge.add_to(params, "huge");
  huge.grads.fill(1e20F);
  Plain<bfloat16, keel::AdamW> opt{backend(), params};
  keel::StepReport const report = opt.step();
  CHECK(report.cause == Cause::gradient_too_large);
  CHECK(report.tensor == "huge");
  CHECK(opt.slot("huge", 1) == std::vector<float>(100, 0));

  huge.grads.fill(0x1p63F);
  CHECK(opt.step().applied());
  CHECK(std::isfinite(opt.slot("huge", 1)[0]));
}

TEST_CASE("a result that is not finite is not stored and ends the run") {
  Single<float> const model({1, 3e38F, 1});
  Plain<float, keel::Sgd> opt{backend(), model.params, keel::Sgd{.lr = 10}};
  model.grads.set({0.5, -1e37F, 0});
  opt.step_async();
  opt.step_async();
  try {
    static_cast<void>(opt.report());
    FAIL("the error was lost");
  } catch (keel::TrainingError const& error) {
    CHECK(error.report().cause == Cause::non_finite_update);
    CHECK(error.report().attempts == 1);
    check_mentions(error.what(), {"'w' at index 1"});
  }
  CHECK(model.weights.get() == std::vector<float>{-4, 3e38F, 1});
}

TEST_CASE("zero and underflowing gradients and saturated weights are reported and applied") {
  Single<half> const model({65000});
  Plain<half, keel::Sgd> opt{backend(), model.params, keel::Sgd{.lr = 1}};
  for (float const gradient : {0.0F, 1e-6F, 1.0F, -1000.0F}) {
    model.grads.fill(gradient);
    keel::StepReport const report = opt.step();
    CHECK(report.applied());
    CHECK(report.zero_gradients == (gradient == 0));
    CHECK(report.underflow == (gradient == 1e-6F));
    CHECK(report.saturated == (gradient == -1000 ? 1 : 0));
  }
  CHECK(model.weights.floats()[0] == 65504);
}

TEST_CASE("fp16 gradients that vanish beside fp32 ones are reported") {
  Tensor<half> const narrow({1});
  Tensor<float> const wide({1});
  keel::Parameters<half> params;
  narrow.add_to(params, "narrow");
  wide.add_to(params, "wide");
  Plain<half, keel::Sgd> opt{backend(), params};
  wide.grads.fill(1e-9F);
  CHECK(opt.step().underflow);
  opt.set_has_gradient("narrow", false);
  CHECK_FALSE(opt.step().underflow);
}

}  // namespace test

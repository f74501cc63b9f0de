#include "support/model.hpp"

namespace test {

using keel::Cause;

TEST_CASE("occasional NaN losses are blamed on the forward pass and cost no scale") {
  keel::DeepSpeedScale const theirs{.initial = 65536, .window = 1000, .hysteresis = 2, .floor = 1};
  Single<half> const model({1});
  auto const run = [&](bool give_loss) {
    Watched<> opt{backend(), model.params, theirs};
    int blamed = 0;
    for (int step = 1; step <= 750; ++step) {
      float const value = step % 30 == 0 ? not_a_number() : 1;
      model.grads.fill(value);
      blamed += (give_loss ? opt.step(value) : opt.step()).cause == Cause::non_finite_loss ? 1 : 0;
    }
    CHECK(opt.updates() == 725);
    CHECK(blamed == 25);
    CHECK(opt.loss_scale() == 65536);
  };
  run(true);
  // Seeing one bit, as DeepSpeed does, the eighteenth overflow ends the run.
  CHECK(error_of([&] { run(false); }).report().attempts == std::int64_t{18} * 30);
}

TEST_CASE("a gradient that is NaN at every scale ends the run and says so") {
  Single<half> const model({1, 2, 3});
  for (keel::AnyScale const& scale :
       {keel::AnyScale(keel::DynamicScale{}), keel::AnyScale(keel::HeadroomScale{})}) {
    Watched<> opt{backend(), model.params, scale};
    model.grads.set({1, 1, not_a_number()});
    CHECK(opt.step(2).cause == Cause::scale_too_high);
    keel::TrainingError const error = error_of([&] {
      for (int i = 0; i < 99; ++i) opt.step(2);
    });
    CHECK(error.report().cause == Cause::non_finite_gradient);
    check_mentions(error.what(), {"'w' at index 2", "lower scales did not help", "backward pass",
                                  "\n  100: loss 2"});
    REQUIRE(error.report().history.size() == 16);
    CHECK(error.report().history.front().step == 85);
    CHECK(run_state(opt)->counters().at("run.skips") == "100");
    CHECK(opt.master("w") == std::vector<float>{1, 2, 3});
  }
}

TEST_CASE("a loss that is always NaN ends the run with the scale untouched") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::DynamicScale{}, keel::Options{.skip_budget = 30}};
  model.grads.fill(not_a_number());
  keel::TrainingError const error = error_of([&] {
    for (int i = 0; i < 30; ++i) opt.step(not_a_number());
  });
  check_mentions(error.what(), {"step 30", "forward pass failed", "No loss scale can mend"});
  CHECK(opt.loss_scale() == 65536);
}

TEST_CASE("a high skip rate is reported until it has passed") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::DynamicScale{}};
  model.grads.fill(1);
  for (int step = 0; step < 80; ++step) opt.step_async(step % 4 < 2 ? not_a_number() : 1);
  CHECK(opt.report().skip_rate == 0.5);
  CHECK(opt.report().high_skip_rate);
  check_mentions(to_string(opt.report()), {"50% of recent steps"});
  CHECK(opt.loss_scale() == 65536);
  for (int step = 0; step < 64; ++step) opt.step_async(1);
  CHECK(opt.report().skip_rate == 0);
  CHECK_FALSE(opt.report().high_skip_rate);
}

TEST_CASE("a weight that is already corrupt is named and nothing is updated") {
  Tensor<half> const narrow(random_values<half>(9001, 1));
  Tensor<float> const wide(random_values<float>(300, 2));
  keel::Parameters<half> params;
  narrow.add_to(params, "narrow");
  wide.add_to(params, "wide");
  for (std::string const name : {"wide", "narrow"}) {
    Watched<> opt{backend(), params, keel::DynamicScale{}};
    opt.set_has_gradient("wide", false);
    name == "wide" ? wide.weights.poke(290, infinity()) : narrow.weights.poke(290, not_a_number());
    auto const state = tensor_state(opt);
    opt.step_async(not_a_number());
    opt.step_async(1);
    keel::StepReport const report = error_of([&] { return opt.report(); }).report();
    CHECK(report.cause == Cause::corrupt_weights);
    CHECK(report.tensor == name);
    CHECK(report.index == 290);
    CHECK(report.attempts == 1);
    CHECK((tensor_state(opt) == state));
  }
}

TEST_CASE("divergence is reported and applied and is blamed for the overflows that follow") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::DynamicScale{.initial = 8}};
  model.grads.fill(1);
  for (int step = 0; step < 60; ++step) opt.step_async(2 + 0.1 * (step % 2));
  for (int step = 0; step < 60; ++step) opt.step_async(2 + 0.1 * (step % 2) + 0.03 * step);
  keel::StepReport const report = opt.report();
  CHECK(report.cause == Cause::divergence);
  CHECK(report.updates == 120);
  CHECK(report.diverged_at > 40);
  CHECK(report.diverged_at <= 61);
  check_mentions(explain(report), {"applied", "diverging", "lower learning rate"});
  model.grads.fill(infinity());
  check_mentions(remedy(opt.step(9)), {"diverging since step"});

  keel::StepReport later = opt.report();
  later.rising_since += 1000;
  check_mentions(remedy(later), {"normal with a dynamic scale"});
}

TEST_CASE("spikes and underflow and overflow have causes of their own") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::StaticScale{.value = 2}};
  auto const step = [&](float gradient, double loss) {
    model.grads.fill(gradient);
    return opt.step(loss);
  };
  for (int i = 0; i < 20; ++i) REQUIRE(step(1, 2).history.empty());
  CHECK(step(1, 8).cause == Cause::loss_spike);
  keel::StepReport const spike = step(100, 2);
  CHECK(spike.cause == Cause::norm_spike);
  CHECK(spike.tensor == "w");
  CHECK(spike.usual == 0.5);
  CHECK(spike.history.at(14).cause == Cause::loss_spike);
  CHECK(step(1e-6F, 2).cause == Cause::underflow);
  CHECK(step(infinity(), 2).cause == Cause::scale_too_high);
  CHECK(opt.updates() == 21);
}

TEST_CASE("every policy's counters read back exactly and another kind starts fresh") {
  Single<half> const model({1});
  auto const run = [&](Watched<>& opt, int first, int last) {
    for (int step = first; step < last; ++step) {
      model.grads.fill(step % 7 == 3 ? infinity() : static_cast<float>(100 + step));
      opt.step_async(3 - 0.01 * step);
    }
    return run_state(opt)->counters();
  };
  Watched<> whole{backend(), model.params, keel::HeadroomScale{}};
  Watched<> resumed{backend(), model.params, keel::HeadroomScale{}};
  auto saved = run(whole, 0, 25);
  CHECK(run_state(resumed)->check(saved).empty());
  run_state(resumed)->set_counters(saved);
  CHECK((run(resumed, 25, 40) == run(whole, 25, 40)));

  Watched<> other{backend(), model.params, keel::DynamicScale{.initial = 4}};
  check_mentions(run_state(other)->check(saved).at(0), {"HeadroomScale", "DynamicScale", "fresh"});
  run_state(other)->set_counters(saved);
  CHECK(other.loss_scale() == 4);
  saved["run.updates"] = "1.5";
  check_refused([&] { return run_state(other)->check(saved); }, {"run.updates", "1.5"});
}

TEST_CASE("lower scales are said not to have helped only if they were tried") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::NoScale{}};
  model.grads.fill(not_a_number());
  opt.step(1);
  check_mentions(explain(opt.step(1)), {"no scale magnifies them", "No loss scale can mend"});
}

}  // namespace test

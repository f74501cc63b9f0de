#include <map>

#include "support/model.hpp"

namespace test {

using keel::Action;

inline constexpr keel::Rollback no_rollback{.budget = 0};

TEST_CASE("a retried batch is applied at a lower scale and loses no step") {
  Single<half> const model({1});
  Watched<keel::Recovery> opt{backend(), model.params,
                              keel::DynamicScale{.initial = 1024, .hysteresis = 3},
                              keel::AdamW{.beta1 = 0}, keel::Recovery{.rollback = no_rollback}};
  std::vector<float> scales;
  while (opt.attempts() < 1) {
    scales.push_back(opt.loss_scale());
    model.grads.fill(300 * opt.loss_scale());
    opt.step_async(1);
  }
  CHECK(scales == std::vector<float>{1024, 512, 256, 128});
  keel::StepReport const report = opt.report();
  CHECK(report.applied());
  CHECK(report.skips == 0);
  CHECK(report.skip_rate == 0);
  CHECK(report.tries == 4);
  CHECK(report.retries == 3);
  CHECK(opt.slot("w", 0)[0] == 300);
}

TEST_CASE("retries keep to their budgets and to what a scale can mend") {
  Single<half> const model({1});
  model.grads.fill(infinity());
  Watched<keel::Recovery> opt{backend(), model.params, keel::DynamicScale{},
                              keel::Recovery{{.tries = 3, .budget = 3}, no_rollback}};
  CHECK(opt.step(not_a_number()).action == Action::none);
  for (Action const action :
       {Action::retry, Action::retry, Action::out_of_budget, Action::retry, Action::out_of_budget})
    CHECK(opt.step(1).action == action);
  check_mentions(to_string(opt.report()), {"step 3 skipped", "budget is spent"});

  Watched<keel::Recovery> fixed{backend(), model.params, keel::StaticScale{.value = 8}};
  CHECK(fixed.step(1).action == Action::none);
}

/// A run whose loss is scripted, and which notes all its state after each step.
struct RescuedRun {
  Single<half> model{random_values<half>(300, 1)};
  Watched<keel::Recovery> opt;
  std::map<std::int64_t, std::pair<std::vector<char>, std::vector<float>>> states;

  explicit RescuedRun(keel::Rollback rollback)
      : opt(backend(), model.params, keel::DynamicScale{.initial = 8, .window = 1000},
            keel::Recovery{.rollback = rollback}) {
    states[0] = state();
  }

  [[nodiscard]] std::pair<std::vector<char>, std::vector<float>> state() const {
    return {tensor_state(opt), model.weights.floats()};
  }

  keel::StepReport step(double loss) {
    model.grads.set(random_values<half>(300, static_cast<unsigned>(states.size())));
    keel::StepReport report = opt.step(loss + 0.1 * static_cast<double>(states.size() % 2));
    states[report.attempts] = state();
    return report;
  }
};

TEST_CASE("a divergence is rolled back exactly to before it began") {
  // The slow climb outlasts many snapshots.
  for (double const slope : {0.03, 0.002}) {
    RescuedRun run({.every = 20});
    keel::StepReport report;
    for (int step = 0; step < 100; ++step) REQUIRE(run.step(2).action == Action::none);
    for (int step = 0; report.action == Action::none && step < 400; ++step)
      report = run.step(2 + slope * step);
    REQUIRE(report.action == Action::roll_back);
    CHECK_FALSE(report.applied());
    CHECK(report.restored_step >= 60);
    CHECK(report.restored_step < report.diverged_at);
    CHECK(report.updates == report.restored_step);
    CHECK((run.state() == run.states.at(report.restored_step)));
    check_mentions(to_string(report), {"undone", "diverging", "rolled back", "rate times 0.5"});

    keel::StepReport const next = run.step(2);
    CHECK(next.cause == keel::Cause::none);
    CHECK(next.attempts == report.attempts + 1);
    CHECK(next.lr == 0.5e-3);
  }
}

TEST_CASE("corrupt weights are rolled back until the budget is spent") {
  RescuedRun run({.every = 2, .budget = 2});
  for (int round = 0; round < 2; ++round) {
    for (int step = 0; step < 5; ++step) run.step(2);
    run.model.weights.poke(7, not_a_number());
    keel::StepReport const report = run.step(not_a_number());
    CHECK(report.cause == keel::Cause::corrupt_weights);
    CHECK(report.index == 7);
    CHECK(report.restored_step == 4 + 6 * round);
    CHECK((run.state() == run.states.at(report.restored_step)));
  }
  CHECK(run.step(2).lr == 0.25e-3);
  run.model.weights.poke(7, not_a_number());
  for (int i = 0; i < 2; ++i)
    check_mentions(error_of([&] { return run.step(not_a_number()); }).what(),
                   {"step 14", "budget is spent"});
}

#if !defined(__CUDACC__)
TEMPLATE_TEST_CASE("a rollback restores 16-bit state, and the run repeats itself", "",
                   keel::RemainderState, keel::StochasticState) {
  Single<bfloat16> const model(random_values<bfloat16>(300, 1));
  keel::Optimizer opt{backend(), model.params, TestType{},
                      keel::Rollback{.every = 2, .lr_factor = 1, .skips = 1}};
  auto const state = [&] { return std::pair(tensor_state(opt), model.weights.floats()); };
  std::vector states{state()};
  auto const step = [&](double loss) {
    model.grads.set(random_values<bfloat16>(300, static_cast<unsigned>(opt.updates()) + 2));
    return opt.step(loss);
  };
  while (states.size() < 8) {
    step(2);
    states.push_back(state());
  }
  auto at = static_cast<std::size_t>(step(not_a_number()).restored_step);
  REQUIRE((at > 0 && at < 7));
  CHECK((state() == states[at]));
  for (; at < 7; ++at) step(2);
  CHECK((state() == states[7]));
}
#endif

TEST_CASE("a rollback never undoes weights that the user has set") {
  RescuedRun run({.every = 2, .skips = 3});
  for (int step = 0; step < 6; ++step) run.step(2);
  run.model.weights.fill(5);
  run.opt.refresh_masters();
  for (Action const action : {Action::none, Action::none, Action::roll_back})
    CHECK(run.step(not_a_number()).action == action);
  CHECK(run.opt.master("w") == std::vector<float>(300, 5));
}

TEST_CASE("bad recovery settings are refused by name") {
  check_refused([] { RescuedRun const run({.keep = 1}); },
                {"Rollback.keep must be at least 2, but is 1"});
  check_refused([] { RescuedRun const run({.lr_factor = 0}); },
                {"Rollback.lr_factor must be above 0 and at most 1, but is 0"});
}

TEST_CASE("a batch that no scale mends costs no more scale with retries than without") {
  Single<half> const model({1});
  model.grads.fill(not_a_number());
  for (keel::AnyScale const& scale : std::vector<keel::AnyScale>{
           keel::DynamicScale{}, keel::DynamicScale{.initial = 0x1p32}, keel::HeadroomScale{},
           keel::DeepSpeedScale{}, keel::DeepSpeedScale{.floor = 128}, keel::FairseqScale{}}) {
    INFO(scale.describe());
    Watched<> plain{backend(), model.params, scale};
    Watched<keel::Recovery> opt{backend(), model.params, scale};
    while (opt.step(1).retry()) continue;
    CHECK(opt.report().tries > 1);
    CHECK(opt.report().skips == 1);
    CHECK(opt.loss_scale() == plain.step(1).next_loss_scale);
  }

  Watched<keel::Recovery> hopeless{backend(), model.params, keel::DeepSpeedScale{},
                                   keel::Recovery{.rollback = no_rollback}};
  auto const run_on = [&] {
    for (int i = 0; i < 1000; ++i) hopeless.step(1);
  };
  CHECK(error_of(run_on).report().attempts == 18);
}

TEST_CASE("gradients that need a scale below 1 are retried") {
  Single<half> const model({1});
  Watched<keel::Recovery> opt{backend(), model.params, keel::HeadroomScale{.initial = 1}};
  model.grads.fill(1e5F);
  check_mentions(explain(opt.step(1)), {"run again", "The lower scale mends that"});
  model.grads.fill(1e5F * opt.loss_scale());
  CHECK(opt.step(1).applied());
  CHECK(opt.report().skips == 0);
}

TEST_CASE("a policy-gradient loss, zero and then noise about zero, loses no update") {
  Single<half> const model({1});
  Watched<keel::Recovery> opt{backend(), model.params, keel::Recovery{}};
  std::vector<float> const noise = random_values<float>(400, 1, 0.02);
  for (std::size_t step = 0; step < noise.size(); ++step) {
    model.grads.fill(step < 100 ? 0 : 1);
    opt.step(step < 100 ? 0 : noise[step]);
  }
  CHECK((opt.updates() == 400 && opt.report().rollbacks == 0));
}

TEST_CASE("a rollback that could only restore the divergence is dropped, and says so") {
  Single<half> const model({1});
  Watched<keel::Recovery> opt{backend(), model.params, keel::Recovery{}};
  keel::StepReport report;
  for (int step = 0; step < 200 && report.cause != keel::Cause::divergence; ++step) {
    opt.refresh_masters();
    report = opt.step(2 + 0.02 * std::max(step - 40, 0));
  }
  CHECK((report.cause == keel::Cause::divergence && report.rollbacks == 0));
  CHECK(report.dropped_action == keel::Action::roll_back);
  check_mentions(to_string(report), {"no snapshot is from before"});
}

}  // namespace test

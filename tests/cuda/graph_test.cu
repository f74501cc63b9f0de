#include "support/graph.cuh"
#include "support/model.hpp"

namespace test {

/// Ten steps with a schedule, a moving scale and one overflow.
std::vector<char> run_ten_steps(bool captured) {
  Single<half> const model(random_values<half>(5000, 1));
  Array<float> const loss({0});
  Full<half, keel::AdamW> opt{backend(), model.params,
                              keel::DynamicScale{.initial = 8, .window = 3},
                              keel::LinearDecay{.warmup = 2, .total = 12}};
  Graph const graph(backend().stream, [&] {
    opt.step_async(loss.data());
    check_refused([&] { return opt.report(); }, {"cannot be captured"});
  });
  for (unsigned step = 0; step < 10; ++step) {
    model.grads.set(random_values<half>(5000, step));
    if (step == 4) model.grads.poke(4999, infinity());
    if (step == 7) opt.set_lr(0.5);
    loss.fill(static_cast<float>(step));
    captured ? graph.replay() : opt.step_async(loss.data());
  }
  keel::StepReport const report = opt.report();
  CHECK(report.updates == 9);
  CHECK(report.skips == 1);
  CHECK(report.loss == 9);
  CHECK(report.next_loss_scale == 16);
  return tensor_state(opt);
}

TEST_CASE("a captured step replays as eager steps run") {
  CHECK((run_ten_steps(true) == run_ten_steps(false)));
}

TEST_CASE("captured probes name the first bad tensor in a replay") {
  Single<half> const model({1});
  Array<half> const activation(random_values<half>(5000, 1));
  Watched<> opt{backend(), model.params};
  Graph const graph(backend().stream, [&] {
    opt.probes().record("activation", activation.span());
    opt.step_async();
  });
  for (float const value : {1.0F, infinity(), 1.0F}) {
    activation.poke(4321, value);
    graph.replay();
    CHECK(opt.report().probe_index == (value == 1 ? -1 : 4321));
  }
  CHECK(opt.updates() == 2);
}

}  // namespace test

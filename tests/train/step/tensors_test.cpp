#include <deque>

#include "support/model.hpp"
#include "support/plain_rules.hpp"

namespace test {

TEST_CASE("a tied tensor is counted and updated once") {
  Tensor<half> const shared({0, 0});
  keel::Parameters<half> params;
  shared.add_to(params, "embedding");
  shared.add_to(params, "head");
  shared.grads.set({3, 4});
  Plain<half, keel::Sgd> opt{backend(), params, keel::Sgd{.lr = 1}};
  CHECK(opt.step().grad_norm == 5);
  CHECK(opt.master("head") == std::vector<float>{-3, -4});
}

TEST_CASE("frozen and absent and empty tensors are left alone") {
  Tensor<half> const live({1});
  Tensor<half> const frozen({1});
  Tensor<half> const resting({1});
  Tensor<half> const unused({1});
  Tensor<half> const empty({});
  keel::Parameters<half> params;
  empty.add_to(params, "empty");
  frozen.add_to(params, "frozen", {.frozen = true});
  resting.add_to(params, "resting");
  params.add("unused", unused.weights.data(), nullptr, 1);
  live.add_to(params, "live");
  keel::AdamW const rule{.lr = 0.1, .weight_decay = 0.5};
  Plain<half, keel::AdamW> opt{backend(), params, rule};

  frozen.grads.fill(not_a_number());
  live.grads.fill(3);
  PlainElement expected{1};
  int steps = 0;
  for (bool const present : {true, false, false, true}) {
    resting.grads.fill(present ? 4 : not_a_number());
    opt.set_has_gradient("resting", present);
    CHECK(opt.step().grad_norm == (present ? 5 : 3));
    CHECK(opt.grad_stats("resting").norm == (present ? 4 : 0));
    if (present) plain_step(rule, ++steps, 4, expected);
    check_near(opt.master("resting")[0], expected.weight, 1e-6);
  }
  CHECK(frozen.weights.floats()[0] == 1);
  CHECK(opt.master("unused")[0] == 1);
  check_refused([&] { opt.set_has_gradient("unused", true); }, {"'unused'", "no gradient"});
  check_refused([&] { return opt.master("frozen"); }, {"'frozen' is frozen"});
  check_refused([&] { return opt.master("missing"); }, {"'missing'"});
  check_refused([&] { return opt.slot("live", 2); }, {"'live'", "no slot 2"});
}

TEST_CASE("a model with no tensors still steps") {
  Plain<half, keel::AdamW> opt{backend(), {}};
  CHECK(opt.step().zero_gradients);
  CHECK(opt.updates() == 1);
}

TEST_CASE("every mix of 16-bit and fp32 arrays follows float64 on every path") {
  constexpr std::size_t count = 30011;
  auto const start = random_values<half>(count, 1);
  auto const grads = random_values<half>(count, 2);
  std::vector<float> const wide_start(start.begin(), start.end());
  keel::AdamW const rule{.lr = 0.01, .weight_decay = 0.1};
  std::vector<std::vector<char>> states;
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Tensor<half, half> const a(start, states.size());
    Tensor<half, float> const b(start, 1);
    Tensor<float, half> const c(wide_start, 2);
    Tensor<float, float> const d(wide_start);
    a.grads.set(grads);
    b.grads.set(a.grads.floats());
    c.grads.set(grads);
    d.grads.set(a.grads.floats());
    keel::Parameters<half> params;
    a.add_to(params, "a");
    b.add_to(params, "b");
    c.add_to(params, "c");
    d.add_to(params, "d");
    Full<half, keel::AdamW> opt{path, params, rule, unit_scale, no_decay};
    opt.step_async();
    double const clip = 1 / opt.step().grad_norm;

    auto const master = opt.master("a");
    for (std::size_t i = 0; i < count; i += 97) {
      PlainElement expected{start[i]};
      for (int step : {1, 2}) plain_step(rule, step, grads[i] * clip, expected);
      check_near(master[i], expected.weight, 0, 3e-7);
    }
    for (char const* name : {"b", "c", "d"}) CHECK(same_bits(opt.master(name), master));
    CHECK(same_bits(b.weights.get(), std::vector<half>(master.begin(), master.end())));
    states.push_back(tensor_state(opt));
    CHECK((states.back() == states.front()));
  }
}

TEST_CASE("masters keep updates that 16 bits would lose and follow loaded weights") {
  Tensor<half> const a({1});
  Tensor<half> const b({1});
  keel::Parameters<half> params;
  a.add_to(params, "a");
  b.add_to(params, "b");
  Plain<half, keel::Sgd> opt{backend(), params, keel::Sgd{.lr = 0x1p-14}};
  a.grads.fill(1);
  b.grads.fill(1);
  opt.step();
  CHECK(a.weights.floats()[0] == 1);

  b.weights.fill(8);
  opt.refresh_master("b");
  CHECK(opt.master("a")[0] == 1 - 0x1p-14F);
  CHECK(opt.master("b")[0] == 8);
  a.weights.fill(2);
  opt.refresh_masters();
  opt.step();
  CHECK(opt.master("a")[0] == 2 - 0x1p-14F);
}

TEST_CASE("rebinding moves the arrays and keeps the state") {
  Single<half> const before({1});
  Plain<half, keel::Sgd> opt{backend(), before.params, keel::Sgd{.lr = 1, .momentum = 0.5}};
  before.grads.fill(2);
  opt.step();

  Tensor<half, float> const after({-1});
  keel::Parameters<half> params;
  after.add_to(params, "w");
  after.grads.fill(4);
  opt.rebind(params);
  opt.step();
  CHECK(after.weights.floats()[0] == -6);
  CHECK(before.weights.floats()[0] == -1);
  check_refused([&] { opt.rebind(Single<half>({1, 2}).params); }, {"'w'", "{2}", "{1}"});
  check_refused([&] { opt.rebind({}); }, {"0 distinct tensors"});
}

TEST_CASE("refreshing masters keeps those of the elements that were not edited") {
  Single<half> const model(std::vector<half>(70, 1.0F));
  Plain<half, keel::Sgd> opt{backend(), model.params, keel::Sgd{.lr = 1e-4}};
  model.grads.fill(1);
  for (int step = 0; step < 200; ++step) {
    opt.step();
    model.weights.poke(0, 0);
    model.weights.poke(69, 0.5F);
    opt.refresh_masters();
  }
  std::vector<float> const master = opt.master("w");
  CHECK(master[0] == 0);
  check_near(master[69], 0.5, 0, 0x1p-12);
  for (std::size_t const i : {1U, 68U}) check_near(master[i], 0.98, 1e-5);
  model.weights.poke(1, not_a_number());
  opt.refresh_master("w");
  CHECK(std::isnan(opt.master("w")[1]));
}

}  // namespace test

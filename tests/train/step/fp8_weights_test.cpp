#include <cmath>

#include "support/low_precision.hpp"

namespace test {

using keel::Fp8Copy;

template <class Opt>
  requires std::destructible<Opt>
CopyBytes copy_of(Opt const& opt, char const* name) {
  return CopyBytes::read(device(), opt.fp8_weights(name), std::ssize(opt.master(name)));
}

template <class Opt, keel::Element T>
  requires std::destructible<Opt>
void check_copies(auto const&... settings) {
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Tensor<T> const aligned(random_values<T>(4096 + 300, 1));
    Tensor<T> const odd(random_values<T>(777, 2, 1e-3), 1);
    Tensor<T, float> const blocks(random_values<T>(19 * 32, 3));
    Tensor<float> const wide(random_values<float>(17UL * 32, 4, 1e5));
    Tensor<T> const plain(random_values<T>(300, 5));
    keel::Parameters<T> params;
    aligned.add_to(params, "aligned", {.fp8 = Fp8Copy::per_tensor});
    odd.add_to(params, "odd", {.fp8 = Fp8Copy::per_tensor});
    blocks.add_to(params, "blocks", {.fp8 = Fp8Copy::mxfp8});
    wide.add_to(params, "wide", {.fp8 = Fp8Copy::mxfp8});
    plain.add_to(params, "plain");
    Opt opt(path, params, keel::AdamW{.lr = 1e-4}, settings...);

    std::vector<float> amax{largest_of(opt.master("aligned")), largest_of(opt.master("odd"))};
    for (unsigned step = 0; step < 4; ++step) {
      INFO("after step " << step);
      for (std::size_t i = 0; char const* name : {"aligned", "odd"}) {
        // The scale is from the weights before the step, with the default margin.
        CHECK(copy_of(opt, name) == CopyBytes::of(opt.master(name), 224 / amax[i]));
        amax[i++] = largest_of(opt.master(name));
      }
      for (char const* name : {"blocks", "wide"})
        CHECK(copy_of(opt, name) == CopyBytes::of(opt.master(name), 0));
      aligned.grads.set(random_values<T>(4096 + 300, step));
      odd.grads.set(random_values<T>(777, step));
      blocks.grads.set(random_values<float>(19UL * 32, step));
      wide.grads.set(random_values<float>(17UL * 32, step));
      opt.set_has_gradient("odd", step != 1);  // Its scale still moves.
      CHECK(opt.cross_check().empty());
    }
    CHECK(opt.updates() == 4);
    check_refused([&] { return opt.fp8_weights("plain"); }, {"'plain' has no fp8 copy"});
  }
}

TEST_CASE("the update writes the cast of the weights that it stores, on every path") {
  check_copies<Fp8Optimizer, half>(no_recovery);
  check_copies<SmallestOptimizer, bfloat16>();
}

TEST_CASE("a copy changes no weight and no slot") {
  auto const run = [](auto make, keel::TensorOptions const& options) {
    Tensor<half> const tensor(random_values<half>(1000, 1));
    keel::Parameters<half> params;
    tensor.add_to(params, "w", options);
    auto opt = make(params);
    tensor.grads.set(random_values<half>(1000, 2));
    for (int step = 0; step < 2; ++step) opt.step();
    return std::vector{tensor.weights.floats(), opt.master("w"), opt.slot("w", 0),
                       opt.slot("w", 1)};
  };
  CHECK(run([](auto& params) { return Fp8Optimizer(backend(), params); },
            {.fp8 = Fp8Copy::per_tensor}) ==
        run([](auto& params) { return Plain<half, keel::AdamW>(backend(), params); }, {}));
}

TEST_CASE("weights that outgrow their scale cost one step, which writes their copy again") {
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Tensor<half> const tensor(std::vector<half>(600, 0x1p-10F));
    keel::Parameters<half> params;
    tensor.add_to(params, "w", {.fp8 = Fp8Copy::per_tensor});
    Fp8Optimizer opt(path, params, keel::AdamW{.lr = 0.1}, no_recovery);
    std::vector<half> grads(600);
    for (std::size_t i = 0; i < 600; i += 4) grads[i] = 1;
    tensor.grads.set(grads);
    CHECK(opt.step().cause == keel::Cause::none);
    std::vector<float> const weights = opt.master("w");

    keel::StepReport const report = opt.step();
    CHECK((report.cause == keel::Cause::fp8_saturation && !report.applied()));
    CHECK((report.tensor == "w" && report.fp8_share == 0.25));
    CHECK(opt.master("w") == weights);
    CHECK(copy_of(opt, "w") == CopyBytes::of(weights, 224 / largest_of(weights)));
    CHECK(opt.step().applied());
  }
}

TEST_CASE("weights that start as zeros come back from their first update with its scale of 1") {
  Tensor<half> const tensor{std::vector<half>(64)};
  keel::Parameters<half> params;
  tensor.add_to(params, "w", {.fp8 = Fp8Copy::per_tensor});
  Fp8Optimizer opt(backend(), params, no_recovery);
  tensor.grads.fill(1);
  opt.step();
  CopyBytes const written = copy_of(opt, "w");
  auto const state = run_state(opt);
  auto const histories = state->scale_histories();
  state->finish_load(true);
  REQUIRE(copy_of(opt, "w").scale > 1);
  state->set_scale_histories(histories);
  CHECK((written.scale == 1 && copy_of(opt, "w") == written));
}

TEST_CASE("weights that an outlier flushes to zero are reported, but zeros are not") {
  for (Backend const& path : paths()) {
    INFO(describe(path));
    std::vector<half> values(600);
    for (std::size_t i = 0; i < 600; i += 2) values[i] = 1e-3F;
    values[599] = 60000;
    Tensor<half> const tensor(values);
    keel::Parameters<half> params;
    tensor.add_to(params, "w", {.fp8 = Fp8Copy::per_tensor});
    Fp8Optimizer opt(path, params, no_recovery);
    for (int step = 0; step < 2; ++step) {
      keel::StepReport const report = opt.step();
      CHECK((report.cause == keel::Cause::fp8_underflow && report.applied()));
      check_mentions(explain(report), {"50% of 'w' was flushed to zero", "each block"});
    }
  }
}

TEST_CASE("edited weights get a fresh copy, in which a NaN stays one") {
  Tensor<half> const tensor(random_values<half>(64, 1));
  Tensor<half> const blocks(random_values<half>(64, 1));
  keel::Parameters<half> params;
  tensor.add_to(params, "w", {.fp8 = Fp8Copy::per_tensor});
  blocks.add_to(params, "blocks", {.fp8 = Fp8Copy::mxfp8});
  Fp8Optimizer opt(backend(), params, no_recovery);
  tensor.weights.fill(0x1p-8F);
  opt.refresh_master("w");
  CHECK(copy_of(opt, "w") == CopyBytes::of(tensor.weights.floats(), 224 * 0x1p8F));

  tensor.weights.poke(3, infinity());
  blocks.weights.poke(40, not_a_number());
  opt.refresh_masters();
  CHECK((copy_of(opt, "w").codes[3] == 0x7f && copy_of(opt, "w").scale == 224 * 0x1p8F));
  CHECK(copy_of(opt, "blocks").codes[40] == 0x7f);
  CHECK(opt.step().cause == keel::Cause::fp8_non_finite);
}

TEST_CASE("a copy or a scale that cannot be kept is refused") {
  Tensor<half> const tensor{std::vector<half>(40)};
  keel::Parameters<half> params;
  check_refused([&] { tensor.add_to(params, "w", {.fp8 = Fp8Copy::mxfp8}); },
                {"'w'", "{40}", "multiple of 32"});
  check_refused([&] { tensor.add_to(params, "w", {.frozen = true, .fp8 = Fp8Copy::per_tensor}); },
                {"'w' is frozen"});
  params.declare_scale<keel::e4m3>("x");
  check_refused([&] { return params.declare_scale<keel::e5m2>("x"); }, {"'x' is added twice"});
  check_refused([&] { tensor.add_to(params, "x"); }, {"'x' is added twice"});
  check_refused([&] { return params.declare_scale<keel::e5m2>(""); }, {"empty name"});
  auto const without_policy = [&] { return Plain<half, keel::AdamW>(backend(), params); };
  check_refused(without_policy, {"the scale 'x'", "keel::Fp8"});
  tensor.add_to(params, "w", {.fp8 = Fp8Copy::per_tensor});
  check_refused(without_policy, {"'w'", "keel::Fp8"});

  auto const with = [&](keel::Fp8 policy) { return Fp8Optimizer(backend(), params, policy); };
  check_refused([&] { return with({.history = 0}); }, {"Fp8.history", "is 0"});
  check_refused([&] { return with({.margin = 17}); }, {"Fp8.margin", "is 17"});
  check_refused([&] { return with({.max_saturated = -1}); }, {"Fp8.max_saturated", "-1"});
  check_refused([&] { return with({.max_flushed = 2}); }, {"Fp8.max_flushed", "2"});
  check_refused([&] { return with({}).fp8_scale(keel::ScaleId<keel::e5m2>{0}); }, {"ScaleId"});
  check_refused([&] { return with({}).fp8_scale(keel::ScaleId<keel::e4m3>{}); }, {"ScaleId"});
}

}  // namespace test

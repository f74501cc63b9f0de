#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/low_precision.hpp"

namespace test {

/// Values of both signs, whose sizes span many powers of two inside each block.
template <keel::Element T>
std::vector<T> spread_values(std::size_t count, unsigned seed) {
  std::vector<T> values = random_values<T>(count, seed);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = i % 11 == 0 ? 0 : std::ldexp(float{values[i]}, -static_cast<int>(i * seed % 23));
  return values;
}

/// Every pairing of weights and gradients, at awkward sizes and alignments.
template <class Opt, keel::Element T, keel::StatePolicy State>
  requires std::destructible<Opt>
void check_int8_paths(State state) {
  std::vector<char> first;
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Tensor<T> const aligned(random_values<T>(4096 + 300, 1));
    Tensor<T> const odd(random_values<T>(777, 2), 1);
    Tensor<T> const tiny(random_values<T>(5, 3));
    Tensor<T, float> const wide_grads(random_values<T>(600, 4));
    Tensor<float> const wide(random_values<float>(545, 5));
    keel::Parameters<T> params;
    aligned.add_to(params, "aligned");
    odd.add_to(params, "odd");
    tiny.add_to(params, "tiny");
    wide_grads.add_to(params, "wide_grads");
    wide.add_to(params, "wide");
    Opt opt(path, params, state);
    for (unsigned step = 1; step <= 3; ++step) {
      for (auto const* tensor : {&aligned, &odd, &tiny})
        tensor->grads.set(spread_values<T>(tensor->grads.span().size(), step));
      wide_grads.grads.set(spread_values<float>(600, step));
      wide.grads.set(spread_values<float>(545, step));
      CHECK(opt.cross_check().empty());
    }
    REQUIRE(opt.updates() == 3);
    if (first.empty()) first = tensor_state(opt);
    CHECK((tensor_state(opt) == first));
  }
}

TEST_CASE("8-bit state has one element's bits on every path") {
  check_int8_paths<Int8Optimizer, bfloat16>(keel::Int8State{.seed = 7});
  check_int8_paths<SmallestOptimizer, bfloat16>(keel::StochasticInt8State{.seed = 7});
}

// Its two kernels would add a minute to nvcc's build.
#if !defined(__CUDACC__)
TEST_CASE("8-bit state serves fp16 weights, and groups with one slot or none") {
  std::vector<Tensor<half>> tensors;
  keel::Parameters<half> params;
  for (std::string const name : {"", "momentum", "plain"}) {
    tensors.emplace_back(std::vector<half>(100, 1.0F)).add_to(params, name + ".w", {.group = name});
    tensors.back().grads.fill(-2);
  }
  keel::Optimizer opt{backend(), params, keel::Int8State{},
                      keel::Group{"momentum", keel::Sgd{.lr = 0x1p-14, .momentum = 0.5}},
                      keel::Group{"plain", keel::Sgd{.lr = 0x1p-14}}};
  for (int step = 0; step < 2; ++step) CHECK(opt.cross_check().empty());
  CHECK(opt.slot("momentum.w", 0) == std::vector<float>(100, -3));
  CHECK(opt.master("momentum.w") == std::vector<float>(100, 1 + 5 * 0x1p-14F));
  CHECK(opt.master("plain.w") == std::vector<float>(100, 1 + 4 * 0x1p-14F));
}
#endif

TEST_CASE("8-bit state takes at most 4.2 bytes a parameter, or 2.2 with no remainder") {
  constexpr std::int64_t count = 1 << 20;
  Single<bfloat16> const model{std::vector<bfloat16>(count)};
  CHECK(keel::state_bytes(model.params, keel::Int8State{}) <= count * 42 / 10);
  CHECK(keel::state_bytes(model.params, keel::StochasticInt8State{}) <= count * 22 / 10);
}

TEST_CASE("an 8-bit moment is a neighbour of the exact one, and the first step is fp32 state's") {
  constexpr std::size_t count = 1000;
  Single<bfloat16> const model(random_values<bfloat16>(count, 1));
  Single<bfloat16> const twin(random_values<bfloat16>(count, 1));
  std::vector<bfloat16> grads = random_values<bfloat16>(count, 2);
  for (bfloat16& grad : grads) grad += grad < 0 ? -0.01F : 0.01F;
  model.grads.set(grads);
  twin.grads.set(grads);
  Int8Optimizer opt(backend(), model.params);
  Plain<bfloat16, keel::AdamW> exact(backend(), twin.params);
  opt.step();
  exact.step();
  CHECK(same_bits(opt.master("w"), exact.master("w")));
  for (int const slot : {0, 1}) {
    std::vector<float> const stored = opt.slot("w", slot);
    std::vector<float> const wanted = exact.slot("w", slot);
    int wrong = 0;
    for (std::size_t i = 0; i < count; ++i) {
      double const step = std::ldexp(1.0, std::ilogb(wanted[i]) - 3);
      double const below = std::floor(wanted[i] / step) * step;
      wrong += stored[i] == below || stored[i] == below + step ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("an 8-bit second moment decays in the mean, though each change is far below a level") {
  constexpr std::size_t count = 1024;
  constexpr int steps = 60;
  Single<bfloat16> const model{std::vector<bfloat16>(count)};
  Int8Optimizer opt(backend(), model.params, keel::AdamW{.beta2 = 0.995});
  auto const mean = [&] {
    std::vector<float> const values = opt.slot("w", 1);
    return std::accumulate(values.begin(), values.end(), 0.0) / count;
  };
  model.grads.fill(3);
  opt.step();
  double const start = mean();
  check_near(start, 9 * 0.005, 0.01);
  model.grads.fill(0);
  for (int step = 0; step < steps; ++step) opt.step_async();
  check_near(mean(), start * std::pow(0.995, steps), 0.02);
}

TEST_CASE(
    "small gradients in a block that spans 10^6 get no step longer than fp32 state's longest") {
  constexpr std::size_t count = 256;
  constexpr keel::AdamW rule{.lr = 0.01, .eps = 1e-30, .weight_decay = 0};
  Single<bfloat16> const model{std::vector<bfloat16>(count)};
  Int8Optimizer opt(backend(), model.params, rule);
  std::vector<bfloat16> grads(count);
  for (std::size_t i = 0; i < count; ++i)
    grads[i] = std::pow(10.0, -6.0 * static_cast<double>(i % 32) / 31);
  model.grads.set(grads);
  std::vector<float> before(count);
  double longest = 0;
  for (int step = 0; step < 40; ++step) {
    opt.step();
    std::vector<float> const now = opt.master("w");
    for (std::size_t i = 0; i < count; ++i) longest = std::max<double>(longest, before[i] - now[i]);
    before = now;
  }
  // Under a steady gradient fp32 state steps by the rate. Both moments wander by a few levels.
  CHECK(longest < 1.5 * rule.lr);
  CHECK(std::ranges::min(opt.slot("w", 1)) > 0);
  // Gradients down to 10^-4 of the largest learn as fast as it does.
  for (std::size_t i = 0; i <= 20; ++i) check_near(before[i], -40 * rule.lr, 0.2);
  CHECK(before[31] < 0);
}

TEST_CASE("a row that is rarely used keeps its second moment beside a busy one") {
  constexpr keel::AdamW rule{.lr = 0.01, .beta2 = 0.9, .eps = 1e-30, .weight_decay = 0};
  // Rows of 8, so that one block holds a busy row, a rare one and two that are never used.
  Single<bfloat16> const model{std::vector<bfloat16>(32)};
  Single<bfloat16> const twin{std::vector<bfloat16>(32)};
  Int8Optimizer opt(backend(), model.params, rule);
  Plain<bfloat16, keel::AdamW> exact(backend(), twin.params, rule);
  for (int step = 0; step < 100; ++step) {
    std::vector<bfloat16> grads(32);
    std::fill_n(grads.begin(), 8, 1.0F);
    if (step % 50 == 0) std::fill_n(grads.begin() + 8, 8, 1e-3F);
    model.grads.set(grads);
    twin.grads.set(grads);
    opt.step_async();
    exact.step_async();
  }
  std::vector<float> const weights = opt.master("w");
  // Its momentum fades out of the block's range sooner than its second moment, so it moves less.
  for (std::size_t i = 8; i < 16; ++i) {
    float const share = weights[i] / exact.master("w")[i];
    CHECK((share > 0.5F && share < 1));
  }
  CHECK(opt.slot("w", 1)[8] > 0);
  CHECK(std::ranges::count(weights, 0.0F) == 16);
}

TEST_CASE("a block with a result that is not finite keeps all its state, and no other block does") {
  constexpr std::size_t count = 300;
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Tensor<float> const tensor(random_values<float>(count, 1));
    keel::Parameters<bfloat16> params;
    tensor.add_to(params, "w");
    Int8Optimizer opt(path, params, keel::Options{.zero_grads = true});
    tensor.grads.set(random_values<float>(count, 2));
    opt.step();
    for (std::int64_t const index : {40, 299}) tensor.weights.poke(index, infinity());
    std::vector const before{opt.master("w"), opt.slot("w", 0), opt.slot("w", 1)};
    tensor.grads.fill(8);
    keel::StepReport const report = error_of([&] { return opt.step(); }).report();
    CHECK((report.cause == keel::Cause::non_finite_update && report.index == 40 &&
           report.rejected == 2));
    std::vector const after{opt.master("w"), opt.slot("w", 0), opt.slot("w", 1)};
    int wrong = 0;
    for (std::size_t array = 0; array < 3; ++array) {
      for (std::size_t i = 0; i < count; ++i)
        wrong += (after[array][i] == before[array][i]) == (i / 32 == 1 || i / 32 == 9) ? 0 : 1;
    }
    CHECK(wrong == 0);
    CHECK(tensor.grads.floats() == std::vector<float>(count));
  }
}

}  // namespace test

#include <algorithm>
#include <cmath>

#include "support/model.hpp"

namespace test {

/// Compiled for the baseline processor, and called from code for any other.
template <keel::math::Value V>
[[gnu::noinline]] KEEL_HD V squared(V x) {
  return x * x;
}

/// Adagrad with a bounded step, in plain operators and with no request to be inlined.
struct BoundedAdagrad {
  double lr = 0.1;

  static constexpr int slots = 1;
  using Coefficients = float;

  [[nodiscard]] KEEL_HD static float prepare(keel::RuleStep step) {
    return static_cast<float>(step.lr);
  }

  template <keel::math::Value V>
  KEEL_HD static void apply(float rate, V& weight, V grad, V* slot) {
    namespace math = keel::math;
    slot[0] = slot[0] * 0.75F + squared(math::abs(grad));
    weight = weight + rate * math::max(math::min(-grad / math::sqrt(slot[0]), 0.9F), -0.9F);
  }
};

/// Returns whatever it was last told, however absurd.
struct LossAsScale {
  using State = double;

  [[nodiscard]] static State start() { return 1; }
  [[nodiscard]] KEEL_HD static double scale(State state) { return state; }
  KEEL_HD static void observe(State& state, keel::StepFacts const& facts, keel::Cause /*cause*/) {
    if (facts.has_loss) state = facts.loss;
  }
};

struct RejectThirdStep {
  using State = int;

  [[nodiscard]] static State start() { return 0; }
  KEEL_HD static keel::Cause inspect(State& seen, keel::StepFacts const& /*facts*/) {
    return ++seen == 3 ? keel::Cause::rejected : keel::Cause::none;
  }
};

struct SignOfLoss {
  KEEL_HD static double clip_factor(keel::StepFacts const& facts) {
    return facts.loss < 0 ? -1 : 1;
  }
};

using OwnOptimizer =
    keel::Optimizer<Backend, float, RejectThirdStep, LossAsScale, SignOfLoss, BoundedAdagrad>;

TEST_CASE("a user's rule rounds each operation once on every path") {
  auto const start = random_values<float>(1003, 1);
  std::vector<float> expected = start;
  std::vector<float> sums(start.size());
  for (unsigned const seed : {2U, 3U}) {
    auto const grads = random_values<float>(start.size(), seed);
    for (std::size_t i = 0; i < start.size(); ++i) {
      using keel::math::mul;
      sums[i] = mul(sums[i], 0.75F) + mul(grads[i], grads[i]);
      expected[i] += mul(0.1F, std::clamp(-grads[i] / std::sqrt(sums[i]), -0.9F, 0.9F));
    }
  }
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Single<float> const model(start);
    OwnOptimizer opt{path, model.params};
    for (unsigned const seed : {2U, 3U}) {
      model.grads.set(random_values<float>(start.size(), seed));
      opt.step();
    }
    CHECK(same_bits(model.weights.get(), expected));
  }
}

TEST_CASE("a user's detector can reject steps but cannot admit a NaN") {
  Single<float> const model({1});
  OwnOptimizer opt{backend(), model.params};
  model.grads.fill(not_a_number());
  CHECK(keel::overflowed(opt.step().cause));
  model.grads.fill(1);
  for (bool const applied : {true, true, false, true}) CHECK(opt.step().applied() == applied);
}

TEST_CASE("a user's scale is held where it can be divided by") {
  Single<float> const model({1});
  model.grads.fill(1);
  OwnOptimizer opt{backend(), model.params};
  CHECK(opt.step(48).next_loss_scale == 48);
  CHECK(opt.step(0).next_loss_scale == 0x1p-126F);
  CHECK(opt.step(1e300).next_loss_scale == 0x1p126F);
}

TEST_CASE("a user's clip factor cannot turn the gradient round") {
  Single<float> const model({1});
  model.grads.fill(1);
  OwnOptimizer opt{backend(), model.params};
  REQUIRE(opt.step().applied());
  float const before = model.weights.get()[0];
  CHECK(opt.step(-1).clip_factor == 0);
  CHECK(model.weights.get()[0] == before);
}

}  // namespace test

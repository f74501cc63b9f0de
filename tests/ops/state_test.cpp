#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "support/state_arrays.hpp"

namespace test {

using keel::RandomBits;
using WithRemainder = StateArrays<keel::RemainderState>;
using Stochastic = StateArrays<keel::StochasticState>;

/// A gradient of -1 adds exactly `step` to the weight.
constexpr keel::AdamW adding(double step) {
  return {.lr = step, .beta1 = 0, .beta2 = 0, .eps = 0x1p-126, .weight_decay = 0};
}

std::vector<float> masters_of(WithRemainder const& stored) {
  std::vector<float> values;
  auto const remainders = stored.master.get();
  for (bfloat16 const weight : stored.weights.get()) {
    auto const rest = static_cast<std::int16_t>(remainders[values.size()].bits);
    values.push_back(std::bit_cast<float>(weight.bits * 65536U + static_cast<unsigned>(rest)));
  }
  return values;
}

double mean_of(std::vector<float> const& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

TEST_CASE("a weight and its remainder are the fp32 master, bit for bit") {
  for (unsigned seed = 0; std::size_t const count : {1U, 17U, 257U, 4097U, 70001U}) {
    auto const start = random_values<bfloat16>(count, ++seed);
    StateArrays<keel::Fp32State> const full(start);
    auto const train = [&](Backend const& path, auto const& stored) {
      for (unsigned step = 1; step <= 3; ++step) {
        stored.grads.set(random_values<bfloat16>(count, 10 * seed + step));
        keel::update_async(path, keel::AdamW{.lr = 0.01}, stored.view(), {.step = step});
      }
    };
    train(backend(), full);
    for (std::size_t offset = 0; Backend const& path : paths()) {
      INFO(describe(path) << ", count " << count);
      WithRemainder const split(start, 0, offset++ % 2 * 5);
      train(path, split);
      CHECK(same_bits(masters_of(split), full.master.get()));
      CHECK(same_bits(split.second.get(), full.second.get()));
    }
  }
}

TEST_CASE("every remainder survives a step, and a tie rounds away from zero") {
  std::vector<bfloat16> remainders(1 << 16);
  for (std::uint16_t bits = 0; bfloat16 & remainder : remainders) remainder.bits = bits++;
  for (Backend const& path : paths()) {
    INFO(describe(path));
    for (float const weight : {1.0F, -1.0078125F, 0x1p-126F}) {
      WithRemainder const split(std::vector<bfloat16>(remainders.size(), weight));
      split.master.set(remainders);
      keel::update_async(path, adding(0), split.view());
      CHECK(same_bits(split.master.get(), remainders));
      CHECK(std::ranges::count(split.weights.floats(), weight) == std::ssize(remainders));
    }
    WithRemainder const tie(std::vector<bfloat16>(300, 1), -1);
    keel::update_async(path, adding(0x1p-8), tie.view());
    CHECK(std::ranges::count(tie.weights.floats(), 1 + 0x1p-7F) == 300);
    CHECK(std::ranges::count(masters_of(tie), 1 + 0x1p-8F) == 300);
  }
}

TEST_CASE("a pruned weight ignores the negative remainder that it left behind") {
  for (Backend const& path : paths()) {
    for (float const zero : {0.0F, -0.0F}) {
      WithRemainder const split(std::vector<bfloat16>(300, zero), -1);
      split.master.fill(bfloat16::from_bits(0xfff0));
      CHECK(keel::update(path, adding(0.5), split.view()).rejected == 0);
      CHECK(std::ranges::count(masters_of(split), 0.5F) == 300);
    }
  }
}

TEST_CASE("no storage rounds a finite value to infinity") {
  bfloat16 const largest = std::numeric_limits<bfloat16>::max();
  auto const check = [&](Backend const& path, auto const& stored) {
    CHECK(keel::update(path, adding(0x1.8p119), stored.view()).saturated == 300);
    CHECK(std::ranges::count(stored.weights.floats(), float{largest}) == 300);
  };
  for (Backend const& path : paths()) {
    INFO(describe(path));
    check(path, WithRemainder(std::vector(300, largest), -1));
    check(path, Stochastic(std::vector(300, largest), -1));
    // This gradient's square lies between the largest bf16 and the largest float.
    Stochastic const huge(std::vector<bfloat16>(300, 1), 0x1p64F);
    CHECK(keel::update(path, adding(1), huge.view(), {.grad_multiplier = 0.9995}).rejected == 300);
    CHECK(mean_of(huge.second.floats()) == 0);
  }
}

TEST_CASE(
    "stochastic rounding: a quarter round up, uncorrelated over index, tensor, step and seed") {
  auto const generator = GENERATE(RandomBits::hash, RandomBits::quadratic);
  INFO(name_of(generator));
  constexpr std::size_t count = 1 << 20;
  std::vector<bfloat16> const ones(count, 1);
  Stochastic const a(ones, -1);
  Stochastic const b(ones, -1);
  auto const ups = [&](Stochastic const& stored) {
    std::vector<float> values = stored.weights.floats();
    stored.weights.set(ones);
    for (float& value : values) value = (value - 1) * 128;
    REQUIRE(std::ranges::count(values, 0.0F) + std::ranges::count(values, 1.0F) == count);
    return values;
  };
  keel::update_async(backend(), adding(0x1p-9), std::vector{a.view(), b.view()},
                     {.generator = generator});
  auto const base = ups(a);
  // The limits are 4.5 standard deviations.
  check_near(mean_of(base), 0.25, 0, 0.0019);
  auto const check_unrelated = [&](std::vector<float> const& other, std::size_t lag) {
    double sum = 0;
    for (std::size_t i = 0; i < count; ++i)
      sum += (base[i] - 0.25) * (other[(i + lag) % count] - 0.25);
    check_near(sum / count / 0.1875, 0, 0, 0.0044);
  };
  for (std::size_t const lag : {1U, 2U, 3U, 8U, 16U, 256U, 768U, 4096U, 65536U})
    check_unrelated(base, lag);
  check_unrelated(ups(b), 0);
  for (keel::UpdateOptions const options : std::vector<keel::UpdateOptions>{
           {.step = 2, .generator = generator}, {.seed = 1, .generator = generator}}) {
    keel::update_async(backend(), adding(0x1p-9), a.view(), options);
    auto const other = ups(a);
    for (std::size_t const lag : {std::size_t{0}, std::size_t{1}, count - 1})
      check_unrelated(other, lag);
  }
}

TEST_CASE("the slots' roundings are unrelated to each other, and over whole rows of a matrix") {
  auto const generator = GENERATE(RandomBits::hash, RandomBits::quadratic);
  constexpr std::size_t count = 1 << 18;
  Stochastic const stored(std::vector<bfloat16>(count, 1), -1);
  keel::update_async(backend(), adding(0x1p-9), stored.view(),
                     {.grad_multiplier = 1 + 0x1p-9, .generator = generator});
  std::vector<std::vector<float>> scores;  // With a mean of 0 and a variance of 1.
  for (auto const& [array, share] :
       {std::pair{&stored.weights, 0.25}, {&stored.first, 0.25}, {&stored.second, 0.5 + 0x1p-11}}) {
    for (float& value : scores.emplace_back(array->floats()))
      value = static_cast<float>(((std::abs(value) - 1) * 128 - share) /
                                 std::sqrt(share - share * share));
    check_near(mean_of(scores.back()), 0, 0, 0.0088);  // 4.5 standard deviations.
  }
  for (std::size_t a = 0; a < 3; ++a) {
    for (std::size_t b = a; b < 3; ++b) {
      for (std::size_t const lag : {0U, 1U, 4096U, 16384U, 32768U, 65536U}) {
        if (a == b && lag == 0) continue;
        INFO(name_of(generator) << ": arrays " << a << " and " << b << ", lag " << lag);
        double sum = 0;
        for (std::size_t i = 0; i < count; ++i) sum += scores[a][i] * scores[b][(i + lag) % count];
        check_near(sum / count, 0, 0, 0.0088);
      }
    }
  }
}

TEST_CASE("stochastic rounding gives the same bits on every path, and in every release") {
  std::size_t const count = 70001;
  auto const generator = GENERATE(RandomBits::hash, RandomBits::quadratic);
  for (std::size_t offset = 0; Backend const& path : paths()) {
    INFO(describe(path));
    Stochastic const stored(random_values<bfloat16>(count, 1), 0, offset++ % 2 * 5);
    for (unsigned step = 1; step <= 2; ++step) {
      stored.grads.set(random_values<bfloat16>(count, 1 + step));
      keel::update_async(path, keel::AdamW{}, stored.view(),
                         {.step = step, .seed = 7, .generator = generator});
    }
    std::uint64_t digest = 0;
    for (auto const* array : {&stored.weights, &stored.first, &stored.second}) {
      for (bfloat16 const value : array->get()) digest = digest * 1000003 + value.bits;
    }
    CHECK(digest == (generator == RandomBits::hash ? 0xcbc506aec7c38aa9U : 0x5fc18625119a141eU));
  }
}

TEST_CASE("small updates and slow decays survive in the mean") {
  // Each change is under half of a bf16's last place, so rounding to nearest would lose them all.
  auto const generator = GENERATE(RandomBits::hash, RandomBits::quadratic);
  constexpr int steps = 100;
  std::vector<bfloat16> const start(4096, 1.5F);
  Stochastic const rising(start, -1);
  Stochastic const fading(start);
  fading.second.fill(1.5F);
  for (int step = 1; step <= steps; ++step) {
    keel::UpdateOptions const options{.step = step, .generator = generator};
    keel::update_async(backend(), adding(1e-4), rising.view(), options);
    keel::update_async(backend(), keel::AdamW{.weight_decay = 0.1}, fading.view(), options);
  }
  check_near(mean_of(rising.weights.floats()) - 1.5, steps * 1e-4, 0.06);
  check_near(1.5 - mean_of(fading.weights.floats()), 1.5 - 1.5 * std::pow(1 - 1e-4, steps), 0.05);
  check_near(1.5 - mean_of(fading.second.floats()), 1.5 - 1.5 * std::pow(0.999, steps), 0.02);
}

TEST_CASE("an unknown generator is refused") {
  Stochastic const stored(std::vector<bfloat16>(4, 1));
  auto const unknown = std::bit_cast<RandomBits>(std::uint8_t{7});
  check_refused(
      [&] { keel::update(backend(), keel::AdamW{}, stored.view(), {.generator = unknown}); },
      {"UpdateOptions.generator", "is 7"});
}

TEST_CASE("a master that the storage has no use for is refused") {
  Stochastic const stored(std::vector<bfloat16>(4, 1));
  auto view = stored.view();
  view.master = stored.master.data();
  check_refused([&] { keel::update(backend(), keel::AdamW{}, view); },
                {"take no master under StochasticState"});
}

}  // namespace test

#include <algorithm>
#include <cmath>
#include <random>

#include <keel/policy/guards.hpp>

#include "support/catch.hpp"

namespace test {

struct GuardedRun {
  keel::AnyOf<keel::DivergenceGuard, keel::SpikeGuard> guards;
  decltype(guards)::State state = guards.start();
  std::mt19937 generator;
  std::int64_t steps = 0;

  explicit GuardedRun(unsigned seed) : generator(seed) {}

  /// Bell-shaped, with a standard deviation of 1, and the same with every standard library.
  double noise() {
    double sum = -6;
    for (int i = 0; i < 12; ++i) sum += static_cast<double>(generator()) * 0x1p-32;
    return sum;
  }

  keel::Finding step(double loss, double norm = 1) {
    return guards.inspect(state,
                          {.loss = loss, .has_loss = true, .grad_norm = norm, .step = ++steps});
  }

  /// How many steps had a cause.
  int flat(int count, double loss, double spread) {
    int raised = 0;
    for (int i = 0; i < count; ++i)
      raised += step(loss + spread * noise(), std::exp(0.25 * noise())).cause != keel::Cause::none
                    ? 1
                    : 0;
    return raised;
  }

  keel::detail::Counters counters() {
    keel::detail::Counters all;
    keel::detail::visit_fields(state, keel::detail::WriteFields{all, ""});
    return all;
  }
};

TEST_CASE("a flat noisy run raises nothing") {
  for (unsigned seed = 0; seed < 10; ++seed) {
    for (double const spread : {0.0, 0.02, 0.2, 0.5})
      CHECK(GuardedRun(seed).flat(2000, 2, spread) == 0);
  }
}

TEST_CASE("an endless window makes the divergence guard's noise a plain mean") {
  for (std::int64_t const window : {std::int64_t{1} << 62, std::int64_t{INT64_MAX}}) {
    keel::DivergenceGuard const guard{.window = window};
    auto state = keel::DivergenceGuard::start();
    for (std::int64_t step = 0; double const loss : {2, 3, 6}) {
      keel::Finding const finding =
          guard.inspect(state, {.loss = loss, .has_loss = true, .step = ++step});
      CHECK(finding.cause == keel::Cause::none);
    }
    CHECK(state.noise.level == 2);
  }
}

TEST_CASE("a finite climb is flagged as divergence while it lasts and is dated") {
  for (int const length : {50, 200, 3000}) {
    GuardedRun run(1);
    REQUIRE(run.flat(500, 2, 0.1) == 0);
    keel::Finding finding;
    double loss = 2;
    while (finding.cause != keel::Cause::divergence && loss < 9) {
      loss += 7.0 / length;
      finding = run.step(loss + 0.1 * run.noise());
    }
    CHECK(finding.cause == keel::Cause::divergence);
    CHECK(loss < 7);
    check_near(finding.usual, 2, 0.05);
    CHECK(finding.rising_since > 440);
    CHECK(finding.rising_since <= 500 + length / 50);
  }
}

TEST_CASE("a loss that doubles close to zero is no divergence") {
  GuardedRun run(1);
  for (int i = 0; i < 400; ++i) run.step(0.001 + 3 * std::exp(-i / 30.0));
  for (int i = 0; i < 400; ++i) CHECK(run.step(0.001 + 1e-5 * i).cause == keel::Cause::none);
}

TEST_CASE("a spike is rejected and leaves no trace in either guard") {
  GuardedRun spiked(2);
  GuardedRun clean(2);
  spiked.flat(100, 2, 0.05);
  clean.flat(100, 2, 0.05);
  CHECK(spiked.step(5).cause == keel::Cause::loss_spike);
  CHECK(spiked.step(2, 50).cause == keel::Cause::norm_spike);
  clean.steps = spiked.steps;
  spiked.flat(1, 2, 0.05);
  clean.flat(1, 2, 0.05);
  CHECK((spiked.counters() == clean.counters()));
}

TEST_CASE("an outlier that is let through hardly moves the level") {
  keel::detail::RobustLevel level{};
  for (int i = 0; i < 100; ++i) level.add(i % 2 == 0 ? 1.9 : 2.1, 32);
  level.add(1e30, 32);
  CHECK(level.level < 2.1);
}

TEST_CASE("new data is adopted and cannot lock a run out") {
  GuardedRun run(3);
  run.flat(200, 2, 0.05);
  for (int i = 0; i < 5; ++i) CHECK(run.step(6).cause == keel::Cause::loss_spike);
  keel::Finding const first = run.step(6);
  CHECK(first.adopted);
  CHECK(first.cause == keel::Cause::none);
  int adoptions = 0;
  for (int i = 0; i < 300; ++i) {
    keel::Finding const finding = run.step(6 + 0.05 * run.noise());
    REQUIRE(keel::detail::lets_through(finding.cause));
    adoptions += finding.adopted ? 1 : 0;
  }
  CHECK(adoptions == 1);
  CHECK(run.flat(300, 6, 0.05) == 0);
  CHECK(run.step(20).cause == keel::Cause::loss_spike);
}

TEST_CASE("bad settings of a guard are refused inside AnyOf") {
  check_refused(
      [] { keel::AnyOf{keel::SpikeGuard{}, keel::DivergenceGuard{.window = 1}}.validate(); },
      {"DivergenceGuard.window", "1"});
}

TEST_CASE("a level that has settled higher does not date later trouble") {
  for (double const level : {2.15, 6.0}) {
    GuardedRun run(4);
    run.flat(300, 2, 0.05);
    run.flat(5000, level, 0.05);
    keel::Finding finding;
    for (int i = 0; i < 500 && finding.cause != keel::Cause::divergence; ++i)
      finding = run.step(level + 0.01 * i + 0.05 * run.noise());
    CHECK(finding.cause == keel::Cause::divergence);
    CHECK(finding.rising_since > 5000);
  }
}

TEST_CASE("a very slow climb keeps its date") {
  GuardedRun run(4);
  run.flat(300, 2, 0.05);
  keel::Finding finding;
  for (int i = 0; i < 5000 && finding.cause != keel::Cause::divergence; ++i)
    finding = run.step(2 + 2e-4 * i + 0.05 * run.noise());
  CHECK(finding.cause == keel::Cause::divergence);
  CHECK(finding.rising_since < 700);
}

TEST_CASE("a loss that is constant and then noisy is no divergence, wherever it lies") {
  for (double const level : {0.0, -3.0, 2.0}) {
    for (double const spread : {0.02, 5.0}) {
      GuardedRun run(5);
      for (int i = 0; i < 100; ++i) run.step(level, 0);
      int skipped = 0;
      for (int i = 0; i < 300; ++i) {
        keel::Cause const cause = run.step(level + spread * run.noise()).cause;
        REQUIRE(cause != keel::Cause::divergence);
        skipped += cause != keel::Cause::none ? 1 : 0;
      }
      CHECK(skipped <= (spread < 1 ? 0 : 5));
    }
  }
}

TEST_CASE("adding a constant to every loss changes no verdict") {
  auto const verdicts = [](unsigned seed, double shift) {
    GuardedRun run(seed);
    std::vector<keel::Cause> causes;
    for (int i = 0; i < 900; ++i) {
      double const trend = 3 * std::exp(-i / 60.0) + 0.01 * std::max(i - 600, 0);
      double const loss =
          i < 40 && seed % 2 == 0 ? 3 : trend + 0.03 * run.noise() + (i % 170 == 169 ? 3 : 0);
      causes.push_back(run.step(loss + shift).cause);
    }
    return causes;
  };
  for (unsigned seed = 0; seed < 6; ++seed) {
    std::vector<keel::Cause> const plain = verdicts(seed, 0);
    CHECK(std::ranges::count(plain, keel::Cause::loss_spike) > 0);
    CHECK(std::ranges::count(plain, keel::Cause::divergence) > 0);
    for (double const shift : {-1000.0, -0.5, 40.0}) CHECK((verdicts(seed, shift) == plain));
  }
}

TEST_CASE("a small loss is guarded as a large one is") {
  GuardedRun run(6);
  REQUIRE(run.flat(300, 2e-3, 1e-4) == 0);
  CHECK(run.step(9e-3).cause == keel::Cause::loss_spike);
}

}  // namespace test

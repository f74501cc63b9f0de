// Policies that depend on the run so far, in an optimizer: ZClip, counted schedules, start_decay.

#include <cmath>
#include <numeric>

#include "support/model.hpp"

#if defined(__CUDACC__)
#include "support/graph.cuh"
#endif

namespace test {
namespace {

/// A user's schedule: 1 / (1 + count), and 1/1024 of that once its decay is started.
struct Harmonic {
  std::int64_t cut_at = INT64_MAX;

  [[nodiscard]] KEEL_HD static Harmonic decaying_from(std::int64_t count) { return {count}; }
  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t count) const {
    return (count < cut_at ? 1 : 0x1p-10) / static_cast<double>(1 + count);
  }
};

/// Skips a step after the clip has seen it.
struct NormLimit {
  struct State {};
  [[nodiscard]] static State start() { return {}; }
  [[nodiscard]] KEEL_HD static keel::Cause inspect(State& /*state*/, keel::StepFacts const& facts) {
    return facts.grad_norm > 100 ? keel::Cause::norm_spike : keel::Cause::none;
  }
};

using Remembering =
    keel::Optimizer<Backend, half, keel::AdamW, NormLimit, keel::ZClip, keel::Counted<Harmonic>>;

/// ZClip's factors as its authors' formula gives them.
std::vector<double> zclip_factors(std::vector<double> const& norms, double max_norm) {
  double const first = std::accumulate(norms.begin(), norms.begin() + 25, 0.0) / 25;
  double mean = first;
  double variance = 0;
  std::vector<double> factors;
  for (double const norm : norms) {
    double clipped = norm;
    if (factors.size() < 25) {
      variance += std::pow(norm - first, 2) / 25;
    } else {
      double const z = (norm - mean) / (std::sqrt(variance) + 1e-6);
      if (z > 2.5) clipped = mean + 2.5 * 2.5 * std::sqrt(variance) / z;
      mean = 0.97 * mean + 0.03 * clipped;
      variance = 0.97 * variance + 0.03 * std::pow(clipped - mean, 2);
    }
    clipped = std::min(clipped, max_norm);
    factors.push_back(norm > clipped ? clipped / (norm + 1e-6) : 1);
  }
  return factors;
}

}  // namespace

TEST_CASE("ZClip follows its formula, and learns nothing from a skipped step") {
  std::vector<double> norms(60);
  for (int i = 0; double& norm : norms) {
    norm = (i % 13 == 12 ? i / 4.0 : 1) + (i * 7 % 5) / 16.0;
    ++i;
  }
  for (double const max_norm : {1.125, 100.0}) {
    std::vector<double> const expected = zclip_factors(norms, max_norm);
    REQUIRE(expected[51] < 0.25);
    keel::ZClip const clip{.max_norm = max_norm};
    keel::ZClip::State on_host = keel::ZClip::start();
    Single<half> const model({1});
    Remembering opt{backend(), model.params, clip, keel::AdamW{.beta1 = 0}};
    for (std::size_t i = 0; i < norms.size(); ++i) {
      if (i % 10 == 3) {
        model.grads.fill(not_a_number());
        CHECK_FALSE(opt.step().applied());
        model.grads.fill(500);
        CHECK_FALSE(opt.step().applied());
      }
      model.grads.fill(static_cast<float>(norms[i]));
      double const factor = opt.step().clip_factor;
      check_near(factor, expected[i], 1e-12);
      CHECK(factor == clip.clip_factor(on_host, {.grad_norm = norms[i]}));
      check_near(opt.slot("w", 0)[0], norms[i] * expected[i], 1e-6);
    }
  }
}

TEST_CASE("ZClip's history begins with the first gradient that is not zero") {
  keel::ZClip const clip{.warmup = 2};
  keel::ZClip::State state = keel::ZClip::start();
  for (double const norm : {0.0, 0.0, 0.0, 0.5, 0.25, 0.5})
    CHECK(clip.clip_factor(state, {.grad_norm = norm}) == 1);
  CHECK(clip.clip_factor(state, {.grad_norm = 0.875}) < 1);
}

TEST_CASE("ZClip refuses bad settings") {
  auto const refuses = [](keel::ZClip const& clip, char const* setting) {
    check_refused([&] { keel::AnyClip(clip).validate(); }, {setting});
  };
  refuses({.max_norm = 0}, "ZClip.max_norm");
  refuses({.threshold = not_a_number()}, "ZClip.threshold");
  refuses({.smoothing = 1}, "ZClip.smoothing");
  refuses({.warmup = 1}, "ZClip.warmup");
}

TEST_CASE("an optimizer's schedule counts the tokens that it is told of") {
  Single<half> const model({1});
  Remembering opt{backend(), model.params, keel::AdamW{.lr = 1},
                  keel::Counted{keel::ScheduleUnit::tokens, Harmonic{}}};
  opt.set_batch(2);
  check_refused([&] { opt.step_async(); }, {"counts tokens", "set_batch"});
  check_refused([&] { opt.set_batch(2, -7); }, {"set_batch's tokens", "-7"});
  opt.set_batch(2, 3);
  CHECK(opt.step().lr == 1);
  opt.set_batch(1, 4);
  CHECK_FALSE(opt.step(not_a_number()).applied());
  CHECK(opt.step().lr == 0.25);
  opt.start_decay();
  opt.set_batch(0, 8);
  CHECK(opt.step().lr == 0x1p-13);
  opt.start_decay();
  opt.set_batch(5, 8);
  keel::StepReport const last = opt.step();
  CHECK((last.attempts == 5 && last.tokens == 8 && last.decay_start == 7));
  CHECK((last.total_tokens == 23 && last.total_samples == -1));
}

TEST_CASE("start_decay is refused by a schedule that has none to start") {
  Single<half> const model({1});
  Full<half, keel::AdamW> opt{backend(), model.params, no_decay};
  check_refused([&] { opt.start_decay(); }, {"start_decay", "WarmupStableDecay"});
  CHECK_FALSE(keel::AnySchedule(keel::WarmupStableDecay{}).can_start_decay());
  CHECK(keel::AnySchedule(keel::WarmupStableDecay{.decay = 1}).can_start_decay());
}

#if defined(__CUDACC__)

TEST_CASE("replays of a graph see set_batch and start_decay, in stream order") {
  Single<half> const model({1});
  Remembering opt{backend(), model.params, keel::AdamW{.lr = 1},
                  keel::Counted{keel::ScheduleUnit::samples, Harmonic{}}};
  opt.set_batch(1);
  Graph const graph(backend().stream, [&] { opt.step_async(); });
  for (int step = 0; step < 5; ++step) {
    if (step == 1) opt.set_batch(2);
    if (step == 3) opt.start_decay();
    graph.replay();
  }
  keel::StepReport const report = opt.report();
  CHECK((report.decay_start == 5 && report.total_samples == 9 && report.lr == 0x1p-13));
}

#endif

}  // namespace test

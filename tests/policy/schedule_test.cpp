#include <algorithm>
#include <cstdint>
#include <map>

#include <keel/policy/any.hpp>

#include "support/catch.hpp"
#include "support/reference.hpp"

namespace test {

template <keel::Schedule S>
void check_rates(S schedule, double peak, std::vector<double> const& expected) {
  schedule.validate();
  REQUIRE_FALSE(expected.empty());
  for (std::int64_t update = 0; double const rate : expected) {
    INFO("update " << update);
    check_near(peak * schedule.rate_factor(update++), rate, 1e-12, 1e-15 * peak);
  }
}

void check_transformers(Reference const& c) {
  std::int64_t const warmup = c["config"]["num_warmup_steps"].integer();
  std::int64_t const total = c["config"]["num_training_steps"].integer();
  std::vector<double> expected = c["lr"].numbers();
  if (c["schedule"].text() == "linear") {
    check_rates(keel::LinearDecay{warmup, total}, c["optimizer_lr"].number(), expected);
    return;
  }
  REQUIRE(c["schedule"].text() == "cosine");
  // A deliberate difference: past its end the peer climbs again, and keel holds the floor.
  if (std::int64_t const end = std::max(total, warmup + 1); end + 1 < std::ssize(expected)) {
    CHECK(*std::max_element(expected.begin() + end, expected.end()) > 0);
    std::fill(expected.begin() + end, expected.end(), 0);
  }
  check_rates(keel::CosineDecay{warmup, total}, c["optimizer_lr"].number(), expected);
}

void check_fairseq(Reference const& c) {
  Reference const config = c["config"];
  double const peak = config["lr"].number();
  std::int64_t const warmup = config["warmup_updates"].integer();
  if (c["schedule"].text() == "polynomial_decay") {
    check_rates(keel::PolynomialDecay{.warmup = warmup,
                                      .total = config["total_num_update"].integer(),
                                      .floor = config["end_learning_rate"].number() / peak,
                                      .power = config["power"].number()},
                peak, c["lr"].numbers());
    return;
  }
  REQUIRE(c["schedule"].text() == "inverse_sqrt");
  keel::InverseSqrtDecay const schedule{warmup,
                                        std::max(0.0, config["warmup_init_lr"].number()) / peak};
  if (c["error"].is_null()) {
    check_rates(schedule, peak, c["lr"].numbers());
  } else {
    check_refused([&] { schedule.validate(); }, {"InverseSqrtDecay.warmup"});
  }
}

TEST_CASE("schedules follow transformers and fairseq", "[reference]") {
  int checked = 0;
  for (Reference const& c : Reference::load("lr_schedules.json")["cases"].items()) {
    INFO(c["name"].text());
    std::string const peer = c["peer"].text();
    if (peer != "transformers" && peer != "fairseq") continue;
    peer == "fairseq" ? check_fairseq(c) : check_transformers(c);
    ++checked;
  }
  CHECK(checked > 0);
}

TEST_CASE("WarmupStableDecay follows transformers", "[reference]") {
  using Curve = keel::WarmupStableDecay::Curve;
  std::map<std::string, Curve> const curves{
      {"linear", Curve::linear}, {"cosine", Curve::cosine}, {"1-sqrt", Curve::one_minus_sqrt}};
  int checked = 0;
  for (Reference const& c : Reference::load("wsd_ema.json")["wsd"].items()) {
    INFO(c["name"].text());
    Reference const config = c["config"];
    keel::WarmupStableDecay schedule{.warmup = config["num_warmup_steps"].integer(),
                                     .decay = config["num_decay_steps"].integer(),
                                     .floor = config["min_lr_ratio"].number(),
                                     .warmup_curve = curves.at(config["warmup_type"].text()),
                                     .decay_curve = curves.at(config["decay_type"].text())};
    keel::WarmupStableDecay const open = schedule;
    schedule.stable = config["num_stable_steps"].is_null()
                          ? config["num_training_steps"].integer() - open.warmup - open.decay
                          : config["num_stable_steps"].integer();
    if (schedule.stable < 0) {  // A deliberate difference: the peer accepts it.
      check_refused([&] { schedule.validate(); }, {"WarmupStableDecay.stable", "-4"});
      continue;
    }
    for (keel::AnySchedule const any :
         {schedule, open.decaying_from(open.warmup + schedule.stable)})
      check_rates(any, c["optimizer_lr"].number(), c["lr"].numbers());
    ++checked;
  }
  CHECK(checked == 14);
}

TEST_CASE("a decay that is started early falls from where the rate is") {
  keel::WarmupStableDecay const schedule{
      .warmup = 4, .stable = 1, .decay = 2, .decay_curve = keel::WarmupStableDecay::Curve::linear};
  for (auto const& [start, rates] :
       std::map<std::int64_t, std::vector<double>>{{2, {0, 0.25, 0.5, 0.25, 0, 0}},
                                                   {4, {0, 0.25, 0.5, 0.75, 1, 0.5, 0}},
                                                   {6, {0, 0.25, 0.5, 0.75, 1, 1, 0.5, 0}}}) {
    for (std::int64_t update = 0; double const rate : rates)
      CHECK(schedule.decaying_from(start).rate_factor(update++) == rate);
  }
  CHECK(schedule.decaying_from(2).total() == 4);
  keel::WarmupStableDecay const open{.warmup = 4, .decay = 2};
  CHECK(open.total() == 0);
  CHECK(open.describe().find("open_ended") != std::string::npos);
}

TEST_CASE("a counted schedule has one unit, and its own checks") {
  using enum keel::ScheduleUnit;
  keel::AnySchedule const any = keel::Counted{tokens, keel::LinearDecay{.total = 5'000'000'000}};
  CHECK(any.rate_factor(2'500'000'000) == 0.5);
  check_mentions(any.describe(), {"LinearDecay.total = 5000000000", "Counted.unit = tokens"});
  check_refused([&] { return keel::AnySchedule(keel::Counted{samples, any}); },
                {"is samples", "already counts tokens"});
  check_refused([] { keel::Counted{samples, keel::LinearDecay{}}.validate(); },
                {"LinearDecay.total"});
}

TEST_CASE("schedules start and end where their settings say") {
  check_rates(keel::ConstantRate{.warmup = 2, .start = 0.5}, 1, {0.5, 0.75, 1, 1});
  check_rates(keel::LinearDecay{.warmup = 1, .total = 3, .floor = 0.2}, 1, {0, 1, 0.6, 0.2, 0.2});
  check_rates(keel::CosineDecay{.total = 3, .floor = 0.2}, 1, {1, 0.8, 0.4, 0.2, 0.2, 0.2});
}

}  // namespace test

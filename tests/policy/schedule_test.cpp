#include <algorithm>
#include <cstdint>

#include <keel/policy/schedule.hpp>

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

TEST_CASE("schedules start and end where their settings say") {
  check_rates(keel::ConstantRate{.warmup = 2, .start = 0.5}, 1, {0.5, 0.75, 1, 1});
  check_rates(keel::LinearDecay{.warmup = 1, .total = 3, .floor = 0.2}, 1, {0, 1, 0.6, 0.2, 0.2});
  check_rates(keel::CosineDecay{.total = 3, .floor = 0.2}, 1, {1, 0.8, 0.4, 0.2, 0.2, 0.2});
}

}  // namespace test

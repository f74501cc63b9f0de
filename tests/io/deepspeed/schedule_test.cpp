#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "io/deepspeed/support.hpp"

namespace test {

keel::DeepSpeedConfig scheduled(std::string_view type, std::string_view params, double lr = 1,
                                keel::DeepSpeedOptions const& options = {}) {
  return with(concat(R"("optimizer": {"type": "Adam", "params": {"lr": )", lr,
                     R"(}}, "scheduler": {"type": ")", type, R"(", "params": {)", params, "}}"),
              options);
}

void check_config_rates(keel::DeepSpeedConfig const& config, std::vector<double> const& expected) {
  REQUIRE_FALSE(expected.empty());
  double const peak = std::get<keel::AdamW>(config.rule).lr;
  for (std::int64_t update = 0; double const rate : expected) {
    INFO("update " << update);
    check_near(peak * config.schedule.rate_factor(update++), rate, 1e-12, 1e-15 * peak);
  }
}

TEST_CASE("a config's schedule gives DeepSpeed's rates", "[reference]") {
  int checked = 0;
  for (Reference const& c : Reference::load("lr_schedules.json")["cases"].items()) {
    if (c["peer"].text() != "deepspeed") continue;
    INFO(c["name"].text());
    auto const config =
        scheduled(c["schedule"].text(),
                  members_of(c["config"],
                             {"warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type",
                              "total_num_steps", "warmup_min_ratio", "cos_min_ratio"}),
                  c["optimizer_lr"].number());
    if (c["error"].is_null()) {
      check_config_rates(config, c["lr"].numbers());
    } else {
      CHECK(c["config"]["warmup_num_steps"].integer() == 0);
      CHECK(config.schedule.rate_factor(0) == 1);
    }
    ++checked;
  }
  CHECK(checked > 0);
}

TEST_CASE("a warm-up of 0 steps means none") {
  std::string const none = R"("warmup_num_steps": 0, "total_num_steps": 4, "warmup_max_lr": 1)";
  check_config_rates(scheduled("WarmupLR", none), {1, 1, 1});
  check_config_rates(scheduled("WarmupDecayLR", none), {1, 1, 0.75, 0.5, 0.25, 0, 0});
  check_config_rates(scheduled("WarmupCosineLR", R"("warmup_num_steps": 0, "total_num_steps": 3,
                                                    "cos_min_ratio": 0.2)"),
                     {1, 0.8, 0.4, 0.2, 0.2});
}

TEST_CASE("an overriding rate and length move the whole schedule") {
  std::string const params = R"("warmup_min_lr": 1, "warmup_max_lr": 4, "warmup_num_steps": 2,
                                "total_num_steps": 1000)";
  check_mentions(one_text(scheduled("WarmupDecayLR", params).warnings),
                 {"peak rate is 4", "optimizer.params.lr has no effect"});
  auto const config =
      scheduled("WarmupDecayLR", params, 1, {.overrides = {.lr = 8, .total_steps = 4}});
  check_config_rates(config, {2, 2, 8, 8, 5, 2, 2});
  CHECK(config.steps == 4);
}

TEST_CASE("a schedule that cannot work is refused or warned of") {
  check_refused([] { return scheduled("WarmupCosineLR", ""); }, {"total_num_steps"});
  check_refused([] { return scheduled("WarmupLR", R"("warmup_num_steps": -1)"); }, {"steps", "-1"});
  check_refused([] { return scheduled("WarmupLR", R"("warmup_min_lr": 1)", 0); }, {"peak rate"});
  check_mentions(
      one_text(scheduled("WarmupLR", "", 1, {.defaults = {.total_steps = 200}}).warnings),
      {"warm-up of 1000", "200"});
}

TEST_CASE("the portable logarithm agrees with the standard library") {
  for (std::int64_t count = 1; count < std::int64_t{1} << 62; count += count / 50 + 1) {
    check_near(keel::math::log2i(count), std::log2(static_cast<double>(count)), 1e-15);
  }
}

}  // namespace test

#include "support/model.hpp"

namespace test {

template <std::copyable Policy>
void check_invalid(Policy policy, std::string_view name, std::string_view value) {
  check_refused([&] { policy.validate(); }, {name, "but is " + std::string(value)});
}

TEST_CASE("bad settings are refused with their name and value") {
  using namespace keel;
  double const inf = infinity();
  double const nan = not_a_number();
  check_invalid(AdamW{.lr = -1}, "AdamW.lr", "-1");
  check_invalid(AdamW{.lr = nan}, "AdamW.lr", "nan");
  check_invalid(AdamW{.beta2 = 1}, "AdamW.beta2", "1");
  check_invalid(AdamW{.eps = 0}, "AdamW.eps", "0");
  check_invalid(Adam{.weight_decay = inf}, "Adam.weight_decay", "inf");
  check_invalid(Sgd{.momentum = -0.5}, "Sgd.momentum", "-0.5");
  check_refused([] { Sgd{.nesterov = true}.validate(); }, {"Sgd.nesterov", "momentum"});
  check_invalid(Lion{.beta1 = 2}, "Lion.beta1", "2");
  check_invalid(StaticScale{.value = 0}, "StaticScale.value", "0");
  check_invalid(StaticScale{.value = inf}, "StaticScale.value", "inf");
  check_invalid(DynamicScale{.initial = inf}, "DynamicScale.initial", "inf");
  check_invalid(DynamicScale{.initial = nan}, "DynamicScale.initial", "nan");
  check_invalid(DynamicScale{.initial = 0.5}, "DynamicScale.initial", "0.5");
  check_invalid(DynamicScale{.window = 0}, "DynamicScale.window", "0");
  check_invalid(DynamicScale{.hysteresis = 0}, "DynamicScale.hysteresis", "0");
  check_invalid(DynamicScale{.floor = 0}, "DynamicScale.floor", "0");
  check_invalid(DynamicScale{.cap = inf}, "DynamicScale.cap", "inf");
  check_invalid(DynamicScale{.growth = 1}, "DynamicScale.growth", "1");
  check_invalid(DynamicScale{.backoff = 1}, "DynamicScale.backoff", "1");
  check_invalid(ClipNorm{.max_norm = 0}, "ClipNorm.max_norm", "0");
  check_invalid(ConstantRate{.warmup = -1}, "ConstantRate.warmup", "-1");
  check_invalid(CosineDecay{.warmup = 10}, "CosineDecay.total", "0");
  check_invalid(LinearDecay{.total = 9, .floor = 2}, "LinearDecay.floor", "2");
  check_invalid(PolynomialDecay{.total = 9, .power = -1}, "PolynomialDecay.power", "-1");
}

TEST_CASE("an optimizer checks every setting when it is built") {
  Single<half> const model({1});
  auto const build = [&](keel::AdamW rule, keel::DynamicScale scale, keel::ClipNorm clip,
                         keel::LinearDecay schedule, keel::Options options, int threads) {
    return Full<half, keel::AdamW>{{threads}, model.params, rule, scale, clip, schedule, options};
  };
  check_refused([&] { build({.lr = -1}, {}, {}, no_decay, {}, 0); }, {"AdamW.lr"});
  check_refused([&] { build({}, {.window = 0}, {}, no_decay, {}, 0); }, {"DynamicScale.window"});
  check_refused([&] { build({}, {}, {0}, no_decay, {}, 0); }, {"ClipNorm.max_norm"});
  check_refused([&] { build({}, {}, {}, {}, {}, 0); }, {"LinearDecay.total"});
  check_refused([&] { build({}, {}, {}, no_decay, {.skip_budget = 0}, 0); }, {"skip_budget"});
  check_refused([&] { build({}, {}, {}, no_decay, {}, -2); }, {"Cpu.threads", "-2"});
}

TEST_CASE("the deduced type is the one that can be spelled") {
  using Deduced = decltype(keel::Optimizer{keel::Cpu{}, keel::Parameters<half>{}, keel::Sgd{}});
  STATIC_REQUIRE(std::same_as<Deduced, keel::Optimizer<keel::Cpu, half, keel::Sgd>>);
  STATIC_REQUIRE(std::same_as<keel::Optimizer<keel::Cpu, half>::rule_type, keel::AdamW>);
  STATIC_REQUIRE(std::is_nothrow_move_constructible_v<Deduced>);
}

}  // namespace test

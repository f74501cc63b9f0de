#include <algorithm>
#include <functional>
#include <string>

#include <keel/policy/any_scale.hpp>

#include "support/catch.hpp"
#include "support/reference.hpp"

namespace test {

/// Runs a scaler alone over every case of a file, until the peer throws or leaves keel's range.
void check_follows(std::string const& peer,
                   std::function<keel::AnyScale(Reference const&)> const& make) {
  std::size_t compared = 0;
  for (Reference const& item : Reference::load("loss_scale_" + peer + ".json")["cases"].items()) {
    INFO(peer << " " << item["name"].text());
    std::vector<double> const scales = item["scale"].numbers();
    keel::AnyScale const policy = make(item["config"]);
    policy.validate();
    auto state = policy.start();
    for (std::size_t step = 0; char const overflow : item["overflow"].text()) {
      INFO("step " << step);
      policy.observe(state, {}, overflow == '1' ? keel::Cause::scale_too_high : keel::Cause::none);
      REQUIRE(keel::AnyScale::exhausted(state) == (step == scales.size()));
      if (step == scales.size()) break;
      double const theirs = scales[step++];
      REQUIRE(policy.scale(state) == std::clamp(theirs, 0x1p-126, 0x1p126));
      ++compared;
      if (theirs != policy.scale(state)) break;
    }
  }
  CHECK(compared > 500);
}

TEST_CASE("the PyTorch scale follows GradScaler", "[reference]") {
  check_follows("torch", [](Reference const& c) {
    return keel::TorchScale{c["init_scale"].number(), c["growth_interval"].integer(),
                            c["growth_factor"].number(), c["backoff_factor"].number()};
  });
}

TEST_CASE("the DeepSpeed scale follows both of its rules", "[reference]") {
  for (bool const late : {true, false}) {
    check_follows(late ? "deepspeed" : "deepspeed_0_17_0", [&](Reference const& c) {
      return keel::DeepSpeedScale{c["init_scale"].number(),
                                  c["scale_window"].integer(),
                                  c["delayed_shift"].integer(),
                                  c["min_scale"].number(),
                                  c["consecutive_hysteresis"].flag(),
                                  c["raise_error_at_min_scale"].flag(),
                                  late};
    });
  }
}

TEST_CASE("an endless window never raises the DeepSpeed scale") {
  keel::DeepSpeedScale const policy{.window = INT64_MAX};
  auto state = policy.start();
  policy.observe(state, {}, keel::Cause::none);
  CHECK(policy.scale(state) == policy.initial);
}

TEST_CASE("the fairseq scale follows its scaler", "[reference]") {
  check_follows("fairseq", [](Reference const& c) {
    keel::FairseqScale policy{.initial = c["init_scale"].number(),
                              .window = c["scale_window"].integer(),
                              .factor = c["scale_factor"].number(),
                              .tolerance = c["tolerance"].number(),
                              .minimum = c["min_loss_scale"].number()};
    if (!c["threshold"].is_null()) policy.floor = c["threshold"].number();
    return policy;
  });
}

TEST_CASE("the Megatron scale follows its scaler", "[reference]") {
  check_follows("megatron", [](Reference const& c) {
    return keel::MegatronScale{c["initial_scale"].number(), c["growth_interval"].integer(),
                               c["hysteresis"].integer(),   c["min_scale"].number(),
                               c["growth_factor"].number(), c["backoff_factor"].number()};
  });
}

TEST_CASE("bad settings of a scale chosen at run time are refused by their own names") {
  auto const check = [](keel::AnyScale const& policy, std::string_view name) {
    check_refused([&] { policy.validate(); }, {name});
  };
  check(keel::TorchScale{.window = 0}, "TorchScale.window");
  check(keel::DeepSpeedScale{.floor = 0}, "DeepSpeedScale.floor");
  check(keel::FairseqScale{.factor = 1}, "FairseqScale.factor");
  check(keel::MegatronScale{.backoff = 1}, "MegatronScale.backoff");
  check(keel::HeadroomScale{.initial = 1000}, "HeadroomScale.initial must be a power of two");
  check(keel::StaticScale{.value = 0}, "StaticScale.value");
}

}  // namespace test

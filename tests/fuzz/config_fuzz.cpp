// Any bytes are either refused with a message, or become policies that an engine accepts.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include <keel/io/deepspeed.hpp>

namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void check(keel::AnyDeepSpeedConfig const& config) {
  std::visit([](auto const& rule) { rule.validate(); }, config.rule);
  config.scale.validate();
  config.clip.validate();
  config.schedule.validate();
  keel::Sharding::from(config.sharding);
  require(config.batch.samples >= 1 && config.batch.micro >= 1);
  for (std::int64_t const update : {std::int64_t{0}, std::int64_t{2}, std::int64_t{1} << 60}) {
    double const factor = config.schedule.rate_factor(update);
    require(factor >= 0 && keel::math::is_finite(factor));
  }
  for (keel::DeepSpeedSetting const& setting : config.settings) {
    require(setting.value != "inf" && setting.value != "nan");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(std::uint8_t const* data, std::size_t size) {
  // The length picks the options, so that an input stays a plain config.
  keel::DeepSpeedValues const values{.global_batch = 37,
                                     .precision = keel::DType::f16,
                                     .zero_stage = 2,
                                     .offload = true,
                                     .lr = 0.01,
                                     .total_steps = 100};
  keel::DeepSpeedOptions options{.world = 1 + static_cast<int>(size % 7),
                                 .allow_unresolved = size % 5 != 0};
  if (size % 3 == 1) options.defaults = values;
  if (size % 3 == 2) options.overrides = values;
  keel::AnyDeepSpeedConfig config;
  try {
    config =
        keel::parse_any_deepspeed({reinterpret_cast<char const*>(data), size}, options, "input");
  } catch (std::invalid_argument const& error) {
    std::string_view const message = error.what();
    require(message.starts_with("keel: input: ") && message.find('\n') == std::string_view::npos);
    return 0;
  }
  check(config);
  return 0;
}

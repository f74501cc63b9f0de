#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include <keel/io/detail/deepspeed/source.hpp>

// The fp16 and bf16 sections: the precision, and the loss scale that goes with it.
namespace keel::detail::deepspeed {

inline DType read_precision(Source& source) {
  std::string_view const fp16_key = source.name_in_use({"fp16.enabled", "fp16"});
  std::string_view const bf16_key =
      source.name_in_use({"bf16.enabled", "bf16", "bfloat16.enabled", "bfloat16"});
  std::optional<bool> const fp16 = source.written<bool>(fp16_key);
  std::optional<bool> const bf16 = source.written<bool>(bf16_key);
  auto const settle = [&](DType precision, Origin origin) {
    source.record_word("precision", name_of(precision), origin);
    return precision;
  };
  if (auto const forced = source.options.overrides.precision) {
    if (fp16 && fp16 != (forced == DType::f16))
      source.overridden(fp16_key, to_json(*fp16), name_of(*forced));
    if (bf16 && bf16 != (forced == DType::bf16))
      source.overridden(bf16_key, to_json(*bf16), name_of(*forced));
    return settle(*forced, Origin::program);
  }
  if (fp16 == true && bf16 == true) refuse(fp16_key, " and ", bf16_key, " are both true; keep one");
  if (fp16 == true || bf16 == true) {
    return settle(fp16 == true ? DType::f16 : DType::bf16, Origin::file);
  }
  if (!source.is_auto(fp16_key) && !source.is_auto(bf16_key)) {
    return settle(DType::f32, fp16 || bf16 ? Origin::file : Origin::implied);
  }
  if (auto const usual = source.options.defaults.precision) {
    bool const off = (usual == DType::f16 ? fp16 : bf16) == false;
    return settle(off ? DType::f32 : *usual, off ? Origin::file : Origin::program);
  }
  for (std::string_view const key : {fp16_key, bf16_key}) {
    if (source.is_auto(key)) source.record(key, Found{false, Origin::unresolved});
  }
  // With fp16 as the stand-in, its settings are checked too.
  return source.is_auto(fp16_key) ? DType::f16 : DType::bf16;
}

/// A scale that cannot rise can only fall, and under ZeRO the end of its fall is the run's.
inline void warn_of_long_window(Source& source, DeepSpeedScale const& scale) {
  auto const steps = source.config.steps;
  if (!steps || scale.window < *steps) return;
  source.warn("fp16.loss_scale_window is ", scale.window, ", and the run has only ", *steps,
              " steps: with a growth window longer than the run, the loss scale can only fall");
  if (!scale.raise_at_floor || scale.consecutive_hysteresis) return;
  auto const falls = static_cast<std::int64_t>(std::ceil(std::log2(scale.initial / scale.floor)));
  source.config.warnings.back() +=
      concat(", and ", scale.hysteresis + falls, " overflows, however far apart, end the run");
}

/// After the precision, the stage and the run's length.
inline AnyScale read_scale(Source& source) {
  if (source.config.precision != DType::f16) return NoScale{};
  double const fixed = source.real("fp16.loss_scale", 0, [](std::string_view key, double value) {
    if (value != 0) check_scale(concat(key, ", unless it is 0,"), value);
  });
  if (fixed != 0) return StaticScale{.value = fixed};

  DeepSpeedScale scale;
  std::int64_t const power = source.whole_within("fp16.initial_scale_power", 16, -126, 126);
  scale.initial = std::ldexp(1.0, static_cast<int>(power));
  scale.window = source.whole("fp16.loss_scale_window", scale.window, 1);
  // A minimum of 0 asks for none.
  scale.floor = greatest(source.real("fp16.min_loss_scale", 1, check_coefficient), min_scale);
  if (scale.floor > scale.initial) {
    source.warn("fp16.min_loss_scale is ", scale.floor, ", but fp16.initial_scale_power ", power,
                " starts below it, at ", scale.initial, "; keel starts at the minimum");
    scale.initial = scale.floor;
  }
  if (source.config.sharding.stage == 0) {
    scale.hysteresis = 1;
    scale.raise_at_floor = false;
  } else {
    // DeepSpeed's counter treats 0 as it does 1.
    scale.hysteresis = greatest<std::int64_t>(source.whole_within("fp16.hysteresis", 2, 0), 1);
    scale.consecutive_hysteresis = source.flag("fp16.consecutive_hysteresis", false);
  }
  warn_of_long_window(source, scale);
  return scale;
}

}  // namespace keel::detail::deepspeed

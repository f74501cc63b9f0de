#pragma once

#include <cstdint>
#include <string>

#include <keel/policy/scale.hpp>

// Scales that follow other trainers' step for step, with those trainers' defaults. Like keel's own,
// they leave the scale alone when a step is given a loss that is not finite.
namespace keel {

/// PyTorch's `GradScaler`. It has no floor.
struct TorchScale {
  double initial = 65536;
  std::int64_t window = 2000;  ///< `growth_interval`.
  double growth = 2;
  double backoff = 0.5;

  using State = detail::SteppedScale::State;

  [[nodiscard]] static char const* name() { return "TorchScale"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(
        name(),
        {{"initial", initial}, {"window", window}, {"growth", growth}, {"backoff", backoff}});
  }
  void validate() const { detail::check_stepped(name(), initial, rule()); }
  [[nodiscard]] State start() const { return rule().start(initial); }
  [[nodiscard]] KEEL_HD double scale(State const& state) const { return rule().scale(state); }
  KEEL_HD void observe(State& state, StepFacts const& /*facts*/, Cause cause) const {
    rule().observe(state, cause);
  }

 private:
  friend class AnyScale;

  [[nodiscard]] KEEL_HD detail::SteppedScale rule() const {
    return {.growth = growth, .backoff = backoff, .window = window, .single = true};
  }
};

/// DeepSpeed's `DynamicLossScaler`, which serves its ZeRO stages. Its rule for fp16 without ZeRO is
/// this one with a hysteresis of 1 and `raise_at_floor` off.
struct DeepSpeedScale {
  double initial = 65536;
  std::int64_t window = 1000;
  std::int64_t hysteresis = 2;
  double floor = 1;
  bool consecutive_hysteresis = false;  ///< Whether each clean step restores the hysteresis.
  bool raise_at_floor = true;           ///< Whether a fall that is due at the floor ends the run.
  bool late_growth = true;  ///< The first rise takes one more step, as from version 0.17.1 on.

  using State = detail::SteppedScale::State;

  [[nodiscard]] static char const* name() { return "DeepSpeedScale"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"initial", initial},
                                      {"window", window},
                                      {"hysteresis", hysteresis},
                                      {"floor", floor},
                                      {"consecutive_hysteresis", consecutive_hysteresis},
                                      {"raise_at_floor", raise_at_floor},
                                      {"late_growth", late_growth}});
  }
  void validate() const { detail::check_stepped(name(), initial, rule()); }
  [[nodiscard]] State start() const { return rule().start(initial); }
  [[nodiscard]] KEEL_HD double scale(State const& state) const { return rule().scale(state); }
  KEEL_HD void observe(State& state, StepFacts const& /*facts*/, Cause cause) const {
    rule().observe(state, cause);
  }
  [[nodiscard]] KEEL_HD static bool exhausted(State const& state) { return state.exhausted != 0; }

 private:
  friend class AnyScale;

  [[nodiscard]] KEEL_HD detail::SteppedScale rule() const {
    return {.floor = floor,
            .backoff = 0.5,
            .window = window,
            .delay = late_growth ? 1 : 0,
            .hysteresis = hysteresis,
            .clean_clears = consecutive_hysteresis,
            .ends_at_floor = raise_at_floor};
  }
};

/// fairseq's `DynamicLossScaler`.
struct FairseqScale {
  double initial = 32768;
  std::int64_t window = 2000;
  double factor = 2;     ///< What a rise multiplies the scale by, and a fall divides it by.
  double tolerance = 0;  ///< The share of overflowing steps that lowers the scale.
  double floor = detail::min_scale;  ///< `threshold`.
  double minimum = 1e-4;             ///< `min_loss_scale`: reaching it ends the run.

  using State = detail::SteppedScale::State;

  [[nodiscard]] static char const* name() { return "FairseqScale"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"initial", initial},
                                      {"window", window},
                                      {"factor", factor},
                                      {"tolerance", tolerance},
                                      {"floor", floor},
                                      {"minimum", minimum}});
  }
  void validate() const {
    using detail::check_setting;
    check_setting("FairseqScale.factor", factor, factor > 1, "above 1");
    check_setting("FairseqScale.tolerance", tolerance, tolerance >= 0 && tolerance <= 1,
                  "between 0 and 1");
    check_setting("FairseqScale.minimum", minimum, minimum >= 0, "at least 0");
    detail::check_stepped(name(), initial, rule());
  }
  [[nodiscard]] State start() const { return rule().start(initial); }
  [[nodiscard]] KEEL_HD double scale(State const& state) const { return rule().scale(state); }
  KEEL_HD void observe(State& state, StepFacts const& /*facts*/, Cause cause) const {
    rule().observe(state, cause);
  }
  [[nodiscard]] KEEL_HD static bool exhausted(State const& state) { return state.exhausted != 0; }

 private:
  friend class AnyScale;

  [[nodiscard]] KEEL_HD detail::SteppedScale rule() const {
    return {.floor = floor,
            .growth = factor,
            .divisor = factor,
            .window = window,
            .tolerance = tolerance,
            .rise_clears = false,
            .fall_clears = true,
            .ends_at = minimum};
  }
};

/// Megatron-LM's `DynamicGradScaler`.
struct MegatronScale {
  double initial = 0x1p32;
  std::int64_t window = 1000;  ///< `growth_interval`.
  std::int64_t hysteresis = 2;
  double floor = 1;
  double growth = 2;
  double backoff = 0.5;

  using State = detail::SteppedScale::State;

  [[nodiscard]] static char const* name() { return "MegatronScale"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"initial", initial},
                                      {"window", window},
                                      {"hysteresis", hysteresis},
                                      {"floor", floor},
                                      {"growth", growth},
                                      {"backoff", backoff}});
  }
  void validate() const { detail::check_stepped(name(), initial, rule()); }
  [[nodiscard]] State start() const { return rule().start(initial); }
  [[nodiscard]] KEEL_HD double scale(State const& state) const { return rule().scale(state); }
  KEEL_HD void observe(State& state, StepFacts const& /*facts*/, Cause cause) const {
    rule().observe(state, cause);
  }

 private:
  friend class AnyScale;

  [[nodiscard]] KEEL_HD detail::SteppedScale rule() const {
    return {.floor = static_cast<float>(floor),
            .growth = static_cast<float>(growth),
            .backoff = static_cast<float>(backoff),
            .window = window,
            .hysteresis = hysteresis,
            .single = true};
  }
};

static_assert(ScalePolicy<TorchScale> && ScalePolicy<DeepSpeedScale> && ScalePolicy<FairseqScale> &&
              ScalePolicy<MegatronScale>);

}  // namespace keel

#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include <keel/policy/rules.hpp>
#include <keel/policy/sharding.hpp>

namespace keel {

/// How a meeting moves the last one's weights G, given the mean d of G - w over the replicas.
enum class OuterRule : std::uint8_t {
  bmuf,           ///< s = momentum * s + lr * d, and w = G - s.
  bmuf_nesterov,  ///< The same, but w = G - (1 + momentum) * s: fairseq's `use_nbm`.
  diloco,         ///< s = momentum * s + d, and w = G - lr * (d + momentum * s).
};

/// The enumerator's name.
constexpr char const* name_of(OuterRule rule) {
  if (rule == OuterRule::bmuf) return "bmuf";
  return rule == OuterRule::diloco ? "diloco" : "bmuf_nesterov";
}

/// The `ShardingStrategy` whose ranks train alone, each with all of the state, and meet every so
/// many steps. By default a meeting averages their weights.
struct LocalSteps {
  std::int64_t every = 50;  ///< Ranks meet after each multiple of so many steps, applied or not.
  OuterRule rule = OuterRule::diloco;
  double lr = 1;  ///< The outer rate. As in fairseq, BMUF with no momentum ignores it.
  double momentum = 0;
  /// If above 0, the first meeting follows this step. It gives all ranks rank 0's weights, and
  /// starts the update rule's state afresh unless that is averaged.
  std::int64_t warmup = 0;
  /// Also averages the update rule's slots, which must be fp32: fairseq's `average_sync`.
  bool average_slots = false;
  /// The most elements in one collective, but at least 4,096 for each rank.
  std::int64_t bucket_elements = detail::default_bucket;

  static constexpr int stage = 0;                           ///< Nothing is sharded.
  static constexpr Reduction reduction = Reduction::plain;  ///< Gradients never leave their rank.
  static constexpr bool offload = false;                    ///< Meetings run on the back end.
  static constexpr std::int64_t digest_every = 0;           ///< Replicas are meant to differ.

  /// fairseq's `--use-bmuf`, with its defaults.
  static constexpr LocalSteps bmuf(std::int64_t steps = 50, std::int64_t warmup_steps = 500) {
    return {.every = steps, .rule = OuterRule::bmuf, .momentum = 0.875, .warmup = warmup_steps};
  }

  /// DiLoCo's outer Nesterov step, with its paper's settings.
  static constexpr LocalSteps diloco(std::int64_t steps = 500) {
    return {.every = steps, .rule = OuterRule::diloco, .lr = 0.7, .momentum = 0.9};
  }

  /// Whether ranks meet after a step, counted from 1.
  [[nodiscard]] constexpr bool meets_after(std::int64_t step) const {
    return step == warmup || (step > warmup && step % every == 0);
  }

  void validate() const {
    detail::check_at_least("LocalSteps.every", every, 1);
    if (rule > OuterRule::diloco)
      detail::refuse("LocalSteps.rule must be an OuterRule, but is ", static_cast<int>(rule));
    detail::check_coefficient("LocalSteps.lr", lr);
    detail::check_beta("LocalSteps.momentum", momentum);
    detail::check_at_least("LocalSteps.warmup", warmup, 0);
  }

  [[nodiscard]] std::string describe() const {
    return describe_settings("LocalSteps", {{"every", every},
                                            {"rule", name_of(rule)},
                                            {"lr", lr},
                                            {"momentum", momentum},
                                            {"warmup", warmup},
                                            {"average_slots", average_slots}});
  }
};

static_assert(ShardingStrategy<LocalSteps>);

namespace detail {

/// Whether an engine with these arguments takes local steps. No other compiles their kernels.
template <class... Settings>
concept TakesLocalSteps = (std::derived_from<Settings, LocalSteps> || ...);

}  // namespace detail
}  // namespace keel

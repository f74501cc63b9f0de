#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <keel/math/tensor_rule.hpp>
#include <keel/policy/rules.hpp>

namespace keel::detail {

/// Under a limit of 0 no weight would move.
inline void check_max_trust(std::string_view name, double value) {
  check_setting(name, value, value > 0 && value <= max_coefficient,
                "above 0 and at most 2^126, which is no limit");
}

}  // namespace keel::detail

namespace keel {

/// Where `Lamb` makes up for moments that start at zero.
enum class BiasCorrection : std::uint8_t {
  moments,  ///< In the direction, as timm and NVIDIA do. The trust ratio then cancels most of it.
  rate,     ///< In the rate, as DeepSpeed does.
  none,
};

/// The enumerator's name.
constexpr char const* name_of(BiasCorrection correction) {
  if (correction == BiasCorrection::none) return "none";
  return correction == BiasCorrection::rate ? "rate" : "moments";
}

/// Adam's direction plus the decay, times each tensor's trust ratio: the norm of its weights over
/// the norm of that direction, or 1 if either is 0. The defaults are timm's, whose clip at 1 is
/// `ClipNorm` here. Slots: first and second moment.
struct Lamb {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0.01;
  BiasCorrection bias_correction = BiasCorrection::moments;
  bool always_adapt = false;  ///< Otherwise a tensor with no decay has the ratio 1.
  double min_trust = 0;
  double max_trust = detail::max_coefficient;  ///< timm's `trust_clip` is 1.
  bool eps_inside_sqrt = false;

  static constexpr int slots = 2;
  static constexpr unsigned second_moments = 0b10;

  /// One tensor's settings for one step.
  struct alignas(16) Coefficients {
    detail::Average first;
    detail::Average second;
    float first_correction;
    float second_correction;
    float inner_eps;
    float outer_eps;
    float decay;
    float step_size;
    float min_trust;
    float max_trust;
  };

  [[nodiscard]] static char const* name() { return "Lamb"; }
  [[nodiscard]] std::string describe() const {
    return detail::describe_adam(name(), *this) +
           describe_settings(name(), {{"bias_correction", name_of(bias_correction)},
                                      {"always_adapt", always_adapt},
                                      {"min_trust", min_trust},
                                      {"max_trust", max_trust},
                                      {"eps_inside_sqrt", eps_inside_sqrt}});
  }
  void validate() const {
    detail::check_adam(name(), *this);
    if (bias_correction > BiasCorrection::none)
      detail::refuse("Lamb.bias_correction is the unknown ", static_cast<int>(bias_correction));
    detail::check_max_trust("Lamb.max_trust", max_trust);
    detail::check_setting("Lamb.min_trust", min_trust, min_trust >= 0 && min_trust <= max_trust,
                          detail::concat("between 0 and max_trust, ", max_trust));
  }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    double const first = 1 / (1 - math::powi(beta1, step.step));
    double const second = 1 / (1 - math::powi(beta2, step.step));
    bool const in_moments = bias_correction == BiasCorrection::moments;
    bool const in_rate = bias_correction == BiasCorrection::rate;
    double const decay = step.decay ? weight_decay : 0;
    bool const adapts = always_adapt || decay != 0;
    return {detail::Average::with(beta1),
            detail::Average::with(beta2),
            static_cast<float>(in_moments ? first : 1),
            static_cast<float>(in_moments ? second : 1),
            static_cast<float>(eps_inside_sqrt ? eps : 0),
            static_cast<float>(eps_inside_sqrt ? 0 : eps),
            static_cast<float>(decay),
            static_cast<float>(in_rate ? step.lr * first / math::sqrt(second) : step.lr),
            static_cast<float>(adapts ? min_trust : 1),
            static_cast<float>(adapts ? max_trust : 1)};
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static V direction(Coefficients const& c, V weight, V grad, V* slot) {
    slot[0] = c.first(slot[0], grad);
    slot[1] = c.second(slot[1], grad * grad);
    V const root = math::sqrt(math::fma(c.second_correction, slot[1], V(c.inner_eps)));
    return math::fma(c.first_correction, slot[0] / (root + c.outer_eps), c.decay * weight);
  }

  [[nodiscard]] KEEL_HD static Coefficients adapt(Coefficients c, DirectionNorms norms) {
    if (!math::is_finite(norms.direction)) {
      c.step_size = static_cast<float>(norms.direction);  // The update rejects the whole tensor.
    } else if (norms.weight > 0 && norms.direction > 0) {
      auto const trust = detail::greatest<double>(norms.weight / norms.direction, c.min_trust);
      c.step_size = static_cast<float>(c.step_size * detail::least<double>(trust, c.max_trust));
    }
    return c;
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot) {
    weight = math::fma(-c.step_size, direction(c, weight, grad, slot), weight);
  }
};

static_assert(TensorRule<Lamb>);

}  // namespace keel

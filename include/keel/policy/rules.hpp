#pragma once

#include <string>
#include <string_view>

#include <keel/math/elementary.hpp>
#include <keel/math/update.hpp>
#include <keel/policy/detail/describe.hpp>

namespace keel {
namespace detail {

/// Rates and decays become floats, so they have to fit one.
inline constexpr double max_coefficient = 0x1p126;

inline void check_coefficient(std::string_view name, double value) {
  check_setting(name, value, value >= 0 && value <= max_coefficient, "between 0 and 2^126");
}

inline void check_beta(std::string_view name, double value) {
  check_setting(name, value, value >= 0 && value < 1, "at least 0 and below 1");
}

template <UpdateRule Rule>
int slots_used([[maybe_unused]] Rule rule) {
  if constexpr (requires { rule.slots_used(); }) {
    check_at_least("a rule's slots_used()", rule.slots_used(), 0);
    return least<int>(rule.slots_used(), Rule::slots);
  } else {
    static_assert(
        !requires { &Rule::slots_used; },
        "keel: a rule's `slots_used` must be a function that takes no argument.");
    return Rule::slots;
  }
}

template <UpdateRule Rule>
KEEL_HD constexpr double max_gradient() {
  if constexpr (requires { Rule::max_gradient; }) {
    return Rule::max_gradient;
  } else {
    return 0x1p63;
  }
}

/// An exponential moving average's two weights, each rounded from double.
struct Average {
  float old_weight;
  float new_weight;

  KEEL_HD static Average with(double beta) {
    return {static_cast<float>(beta), static_cast<float>(1 - beta)};
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE V operator()(V average, V sample) const {
    return math::fma(old_weight, average, new_weight * sample);
  }
};

template <class R>
concept AdamSettings = requires(R rule) { rule.beta1 + rule.beta2 + rule.eps + rule.weight_decay; };

/// What `Adam` and `AdamW` share: all but where the decay enters.
struct alignas(16) AdamCoefficients {
  Average first;
  Average second;
  float step_size;
  float root_correction;
  float eps;
  float decay;

  template <AdamSettings Rule>
  KEEL_HD static AdamCoefficients of(Rule const& rule, RuleStep step, double decay) {
    return {Average::with(rule.beta1),
            Average::with(rule.beta2),
            static_cast<float>(step.lr / (1 - math::powi(rule.beta1, step.step))),
            static_cast<float>(1 / math::sqrt(1 - math::powi(rule.beta2, step.step))),
            static_cast<float>(rule.eps),
            step.decay ? static_cast<float>(decay) : 0.0F};
  }

  /// Advances both moments and returns the direction, to be multiplied by `step_size`.
  template <math::Value V>
  KEEL_HD KEEL_INLINE V direction(V grad, V* slot) const {
    slot[0] = first(slot[0], grad);
    slot[1] = second(slot[1], grad * grad);
    return slot[0] / math::fma(math::sqrt(slot[1]), root_correction, V(eps));
  }
};

template <AdamSettings Rule>
void check_adam(std::string_view name, Rule const& rule) {
  check_coefficient(concat(name, ".lr"), rule.lr);
  check_beta(concat(name, ".beta1"), rule.beta1);
  check_beta(concat(name, ".beta2"), rule.beta2);
  check_setting(concat(name, ".eps"), rule.eps, rule.eps >= 0x1p-126 && rule.eps <= max_coefficient,
                "between 2^-126 and 2^126");
  check_coefficient(concat(name, ".weight_decay"), rule.weight_decay);
}

template <AdamSettings Rule>
std::string describe_adam(std::string_view name, Rule const& rule) {
  return describe_settings(name, {{"lr", rule.lr},
                                  {"beta1", rule.beta1},
                                  {"beta2", rule.beta2},
                                  {"eps", rule.eps},
                                  {"weight_decay", rule.weight_decay}});
}

}  // namespace detail

/// Adam with decoupled weight decay. The defaults are PyTorch's. Slots: first and second moment.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;

  static constexpr int slots = 2;
  static constexpr unsigned second_moments = 0b10;
  using Coefficients = detail::AdamCoefficients;

  [[nodiscard]] static char const* name() { return "AdamW"; }
  [[nodiscard]] std::string describe() const { return detail::describe_adam(name(), *this); }
  void validate() const { detail::check_adam(name(), *this); }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    return Coefficients::of(*this, step, step.lr * weight_decay);
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot) {
    weight -= math::fma(c.step_size, c.direction(grad, slot), c.decay * weight);
  }
};

/// Adam with L2 decay, which joins the gradient after clipping. The defaults are PyTorch's.
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;

  static constexpr int slots = 2;
  static constexpr unsigned second_moments = 0b10;
  using Coefficients = detail::AdamCoefficients;

  [[nodiscard]] static char const* name() { return "Adam"; }
  [[nodiscard]] std::string describe() const { return detail::describe_adam(name(), *this); }
  void validate() const { detail::check_adam(name(), *this); }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    return Coefficients::of(*this, step, weight_decay);
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot) {
    weight = math::fma(-c.step_size, c.direction(math::fma(c.decay, weight, grad), slot), weight);
  }
};

/// Gradient descent with L2 decay and PyTorch's momentum. Without momentum it holds no slot.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;

  static constexpr int slots = 1;
  static constexpr unsigned second_moments = 0;
  static constexpr double max_gradient = 0x1p126;

  /// One tensor's settings for one step.
  struct Coefficients {
    float lr;
    float momentum;
    float decay;
    bool nesterov;
  };

  [[nodiscard]] int slots_used() const { return momentum != 0 ? 1 : 0; }

  [[nodiscard]] static char const* name() { return "Sgd"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"lr", lr},
                                      {"momentum", momentum},
                                      {"weight_decay", weight_decay},
                                      {"nesterov", nesterov}});
  }
  void validate() const {
    detail::check_coefficient("Sgd.lr", lr);
    detail::check_beta("Sgd.momentum", momentum);
    detail::check_coefficient("Sgd.weight_decay", weight_decay);
    if (nesterov && momentum == 0) detail::refuse("Sgd.nesterov needs momentum, which is 0");
  }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    return {static_cast<float>(step.lr), static_cast<float>(momentum),
            step.decay ? static_cast<float>(weight_decay) : 0.0F, nesterov};
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot) {
    grad = math::fma(c.decay, weight, grad);
    slot[0] = math::fma(c.momentum, slot[0], grad);
    weight = math::fma(-c.lr, c.nesterov ? math::fma(c.momentum, slot[0], grad) : slot[0], weight);
  }
};

/// Steps by the sign of a moving average, with decoupled weight decay. Slot: that average.
struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;   ///< The average's weight in the direction of a step.
  double beta2 = 0.99;  ///< Its weight in the next average.
  double weight_decay = 0;

  static constexpr int slots = 1;
  static constexpr unsigned second_moments = 0;
  static constexpr double max_gradient = 0x1p126;

  /// One tensor's settings for one step.
  struct Coefficients {
    detail::Average direction;
    detail::Average memory;
    float lr;
    float decay;
  };

  [[nodiscard]] static char const* name() { return "Lion"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(
        name(), {{"lr", lr}, {"beta1", beta1}, {"beta2", beta2}, {"weight_decay", weight_decay}});
  }
  void validate() const {
    detail::check_coefficient("Lion.lr", lr);
    detail::check_beta("Lion.beta1", beta1);
    detail::check_beta("Lion.beta2", beta2);
    detail::check_coefficient("Lion.weight_decay", weight_decay);
  }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    return {detail::Average::with(beta1), detail::Average::with(beta2), static_cast<float>(step.lr),
            step.decay ? static_cast<float>(step.lr * weight_decay) : 0.0F};
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot) {
    weight -= math::fma(c.lr, math::sign(c.direction(slot[0], grad)), c.decay * weight);
    slot[0] = c.memory(slot[0], grad);
  }
};

static_assert(UpdateRule<AdamW> && UpdateRule<Adam> && UpdateRule<Sgd> && UpdateRule<Lion>);

}  // namespace keel

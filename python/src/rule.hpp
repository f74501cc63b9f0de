#pragma once

#include <cstdint>
#include <string>

#include <keel/policy/rules.hpp>

namespace keel::python {

enum class RuleKind : std::uint8_t {
  adamw,
  adam,
  sgd,
  lion,
  unscale,  ///< For a scaler: the step only divides the gradients by the scale.
};

/// One of PyTorch's rules, chosen at run time, so that one kernel serves all but the commonest.
struct AnyRule {
  double lr = 0;  ///< First, because a rate that is a tensor is copied here.
  RuleKind kind = RuleKind::adamw;
  double beta1 = 0;  ///< SGD's momentum.
  double beta2 = 0;  ///< SGD's dampening.
  double eps = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  static constexpr int slots = 2;
  static constexpr unsigned second_moments = AdamW::second_moments;

  struct DampedSgd {
    Sgd::Coefficients plain;
    float damping;  ///< The share of the gradient that the momentum does not take.
  };

  struct Coefficients {
    union {
      AdamW::Coefficients adam;
      DampedSgd sgd;
      Lion::Coefficients lion;
    };
    RuleKind kind;
    float sign;  ///< Of the gradient. The update applies it along with the loss scale.
  };

  [[nodiscard]] int slots_used() const {
    if (kind == RuleKind::unscale) return 0;
    if (kind == RuleKind::sgd) return sgd().slots_used();
    return kind == RuleKind::lion ? Lion::slots : AdamW::slots;
  }

  /// PyTorch keeps the groups' settings, so nothing reads a description of them.
  [[nodiscard]] static std::string describe() { return {}; }

  void validate() const {
    if (kind == RuleKind::adamw) adam<AdamW>().validate();
    if (kind == RuleKind::adam) adam<Adam>().validate();
    if (kind == RuleKind::lion) lion().validate();
    if (kind != RuleKind::sgd) return;
    sgd().validate();
    detail::check_setting("Sgd.dampening", beta2, beta2 >= 0 && beta2 <= 1, "between 0 and 1");
    if (nesterov && beta2 != 0) detail::refuse("Sgd.nesterov needs a dampening of 0, not ", beta2);
  }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    Coefficients c{};
    c.kind = kind;
    c.sign = maximize ? -1.0F : 1.0F;
    if (kind == RuleKind::adamw) c.adam = adam<AdamW>().prepare(step);
    if (kind == RuleKind::adam) c.adam = adam<Adam>().prepare(step);
    if (kind == RuleKind::lion) c.lion = lion().prepare(step);
    // PyTorch starts the momentum as the whole first gradient.
    if (kind == RuleKind::sgd)
      c.sgd = {sgd().prepare(step), step.step > 1 && beta1 != 0 ? static_cast<float>(beta2) : 0.0F};
    return c;
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot) {
    if (c.kind == RuleKind::sgd) {
      Sgd::Coefficients plain = c.sgd.plain;
      grad = math::fma(plain.decay, weight, grad);
      plain.decay = 0;
      Sgd::apply(plain, weight, math::fma(-c.sgd.damping, grad, grad), slot);
    } else if (c.kind == RuleKind::lion) {
      Lion::apply(c.lion, weight, grad, slot);
    } else if (c.kind == RuleKind::adam) {
      Adam::apply(c.adam, weight, grad, slot);
    } else {
      AdamW::apply(c.adam, weight, grad, slot);
    }
  }

 private:
  template <detail::AdamSettings Rule>
  [[nodiscard]] KEEL_HD Rule adam() const {
    return {lr, beta1, beta2, eps, weight_decay};
  }
  [[nodiscard]] KEEL_HD Sgd sgd() const { return {lr, beta1, weight_decay, nesterov}; }
  [[nodiscard]] KEEL_HD Lion lion() const { return {lr, beta1, beta2, weight_decay}; }
};

static_assert(UpdateRule<AnyRule>);

}  // namespace keel::python

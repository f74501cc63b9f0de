#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include <keel/policy/lamb.hpp>
#include <keel/policy/muon.hpp>

namespace keel::python {

enum class RuleKind : std::uint8_t {
  adamw,
  adam,
  sgd,
  lion,
  unscale,  ///< For a scaler: the step only divides the gradients by the scale.
  lamb,
  muon,  ///< Only a `MuonRule` has it.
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
  bool bias_correction = true;  ///< This and the next three are LAMB's.
  bool grad_averaging = true;   ///< Otherwise the first moment takes the whole gradient.
  bool always_adapt = false;
  bool trust_clip = false;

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
      Lamb::Coefficients lamb;
      Muon::Coefficients muon;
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
    if (kind == RuleKind::lamb) lamb().validate();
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
    if (kind == RuleKind::lamb) c.lamb = lamb().prepare(step);
    if (kind == RuleKind::lamb && !grad_averaging) c.lamb.first.new_weight = 1;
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
    } else if (c.kind == RuleKind::lamb) {
      Lamb::apply(c.lamb, weight, grad, slot);
    } else {
      AdamW::apply(c.adam, weight, grad, slot);
    }
  }

  // The tensor pass, which only LAMB's tensors take.

  template <math::Value V>
  KEEL_HD KEEL_INLINE static V direction(Coefficients const& c, V weight, V grad, V* slot) {
    return Lamb::direction(c.lamb, weight, grad, slot);
  }
  [[nodiscard]] KEEL_HD static Coefficients adapt(Coefficients c, DirectionNorms norms) {
    if (c.kind == RuleKind::lamb) c.lamb = Lamb::adapt(c.lamb, norms);
    return c;
  }

 private:
  template <detail::AdamSettings Rule>
  [[nodiscard]] KEEL_HD Rule adam() const {
    return {lr, beta1, beta2, eps, weight_decay};
  }
  [[nodiscard]] KEEL_HD Sgd sgd() const { return {lr, beta1, weight_decay, nesterov}; }
  [[nodiscard]] KEEL_HD Lion lion() const { return {lr, beta1, beta2, weight_decay}; }
  [[nodiscard]] KEEL_HD Lamb lamb() const {
    Lamb rule{lr, beta1, beta2, eps, weight_decay};
    if (!bias_correction) rule.bias_correction = BiasCorrection::none;
    rule.always_adapt = always_adapt;
    if (trust_clip) rule.max_trust = 1;
    return rule;
  }
};

/// `Muon` with `AnyRule`'s coefficients. It is a step's second type of rule, since its tensors are
/// updated one at a time.
struct MuonRule : Muon {
  using Coefficients = AnyRule::Coefficients;

  [[nodiscard]] static std::string describe() { return {}; }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    Coefficients c{};
    c.kind = RuleKind::muon;
    c.sign = 1;
    c.muon = Muon::prepare(step);
    return c;
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static V direction(Coefficients const& c, V weight, V grad, V* slot) {
    return Muon::direction(c.muon, weight, grad, slot);
  }
  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot,
                                        V direction) {
    Muon::apply(c.muon, weight, grad, slot, direction);
  }
};

/// Both of those, for the one update kernel that they share.
struct EveryRule : AnyRule {
  static constexpr bool direction_is_optional = true;

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot,
                                        V direction) {
    if (c.kind == RuleKind::muon) {
      MuonRule::apply(c, weight, grad, slot, direction);
    } else {
      AnyRule::apply(c, weight, grad, slot);
    }
  }
};

static_assert(TensorRule<AnyRule> && TensorRule<MuonRule> && detail::Transforms<EveryRule>);

/// A group's rule. Its index is that of its type in the step.
using GroupRule = std::variant<AnyRule, MuonRule>;

inline RuleKind kind_of(GroupRule const& rule) {
  auto const* const any = std::get_if<AnyRule>(&rule);
  return any != nullptr ? any->kind : RuleKind::muon;
}

inline int slots_of(GroupRule const& rule) {
  auto const* const any = std::get_if<AnyRule>(&rule);
  return any != nullptr ? any->slots_used() : Muon::slots;
}

}  // namespace keel::python

#pragma once

#include <cstdint>

#include <keel/core/config.hpp>

namespace keel {

/// What was wrong with a step. Later releases may add causes.
enum class Cause : std::uint8_t {
  none,
  scale_too_high,       ///< Gradients overflowed under a loss scale above 1.
  non_finite_gradient,  ///< Gradients are not finite although no scale magnifies them.
  non_finite_loss,      ///< The forward pass failed, which no loss scale can mend.
  non_finite_probe,     ///< A probed tensor was not finite, though loss and gradients were.
  corrupt_weights,      ///< A weight was not finite before the step. Fatal.
  loss_spike,           ///< The loss is far above its recent level.
  norm_spike,           ///< The gradient norm is far above its recent level.
  divergence,           ///< The loss has climbed for many steps. The step is applied.
  underflow,            ///< The largest gradient of a format was subnormal. The step is applied.
  empty_batch,          ///< No rank had a valid token.
  gradient_too_large,   ///< Finite, but past what the rule's arithmetic can hold.
  rejected,             ///< A detector of the user's refused the step.
  invalid_rate,         ///< The learning rate was negative or not finite. Fatal.
  non_finite_update,    ///< Some elements had no finite result and kept their state. Fatal.
  replicas_differ,      ///< The ranks' copies of the weights have drifted apart. Fatal.
  abandoned,            ///< A pass was left unfinished, as by an exception.
  fp8_non_finite,       ///< A cast met a value that is not finite, though nothing else did.
  fp8_saturation,       ///< Too much of a tensor was past its delayed scale's range.
  fp8_calibration,      ///< Too much of one was flushed under an empty or outdated history.
  fp8_underflow,        ///< Too much of one was flushed to zero. The step is applied.
};

/// Whether the gradients were at fault for not being finite: what lowers a dynamic scale.
KEEL_HD constexpr bool overflowed(Cause cause) {
  return cause == Cause::scale_too_high || cause == Cause::non_finite_gradient;
}

/// The enumerator's name.
constexpr char const* name_of(Cause cause) {
  switch (cause) {
    case Cause::none:
      return "none";
    case Cause::scale_too_high:
      return "scale_too_high";
    case Cause::non_finite_gradient:
      return "non_finite_gradient";
    case Cause::non_finite_loss:
      return "non_finite_loss";
    case Cause::non_finite_probe:
      return "non_finite_probe";
    case Cause::corrupt_weights:
      return "corrupt_weights";
    case Cause::loss_spike:
      return "loss_spike";
    case Cause::norm_spike:
      return "norm_spike";
    case Cause::divergence:
      return "divergence";
    case Cause::underflow:
      return "underflow";
    case Cause::empty_batch:
      return "empty_batch";
    case Cause::gradient_too_large:
      return "gradient_too_large";
    case Cause::rejected:
      return "rejected";
    case Cause::invalid_rate:
      return "invalid_rate";
    case Cause::non_finite_update:
      return "non_finite_update";
    case Cause::replicas_differ:
      return "replicas_differ";
    case Cause::abandoned:
      return "abandoned";
    case Cause::fp8_non_finite:
      return "fp8_non_finite";
    case Cause::fp8_saturation:
      return "fp8_saturation";
    case Cause::fp8_calibration:
      return "fp8_calibration";
    case Cause::fp8_underflow:
      return "fp8_underflow";
  }
  return "unknown";
}

namespace detail {

/// Whether a step with this cause is applied all the same.
KEEL_HD constexpr bool lets_through(Cause cause) {
  return cause == Cause::none || cause == Cause::divergence || cause == Cause::underflow ||
         cause == Cause::fp8_underflow;
}

/// Whether a step was skipped only because a delayed scale did not suit its tensor.
KEEL_HD constexpr bool was_misscaled(Cause cause) {
  return cause == Cause::fp8_saturation || cause == Cause::fp8_calibration;
}

/// Whether the fault lies in a tensor that was cast to fp8.
KEEL_HD constexpr bool blames_cast(Cause cause) {
  return cause >= Cause::fp8_non_finite && cause <= Cause::fp8_underflow;
}

/// Whether this cause ends the run at once.
KEEL_HD constexpr bool is_fatal(Cause cause) {
  return cause == Cause::invalid_rate || cause == Cause::non_finite_update ||
         cause == Cause::corrupt_weights || cause == Cause::replicas_differ;
}

/// Whether a weight that is not finite could be behind this cause.
KEEL_HD constexpr bool suspects_weights(Cause cause) {
  return overflowed(cause) || cause == Cause::non_finite_loss || cause == Cause::non_finite_probe;
}

/// Whether the largest gradient is the one to look at.
KEEL_HD constexpr bool blames_peak(Cause cause) {
  return cause == Cause::gradient_too_large || cause == Cause::norm_spike;
}

}  // namespace detail
}  // namespace keel

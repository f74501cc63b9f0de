#pragma once

#include <charconv>
#include <cstddef>
#include <memory>
#include <ostream>
#include <stdexcept>
#include <string>

#include <keel/core/detail/error.hpp>
#include <keel/core/report.hpp>

// Reports in words. The wording may change, so programs should read the fields.
namespace keel {
namespace detail {

/// Four significant digits, which is all that a person wants.
[[gnu::cold]] inline std::string brief(double value) {
  if (!is_finite(value)) return concat(value);
  char digits[32];
  return {digits,
          std::to_chars(digits, digits + sizeof digits, value, std::chars_format::general, 4).ptr};
}

[[gnu::cold]] inline std::string describe_cause(StepReport const& r) {
  std::string const tensor = r.tensor.empty() ? "a tensor" : concat("'", r.tensor, "'");
  std::string const place = r.index >= 0 ? concat(tensor, " at index ", r.index) : tensor;
  std::string const values =
      concat(r.non_finite, " non-finite gradient value(s), the first in ", place);
  std::string const share = concat(brief(100 * r.fp8_share), "% of ", tensor);
  switch (r.cause) {
    case Cause::none:
      break;
    case Cause::scale_too_high:
      return concat("the loss scale is too high: ",
                    r.non_finite > 0 ? values : "a probed gradient is not finite");
    case Cause::non_finite_gradient:
      return concat(values, "; ",
                    r.loss_scale < r.first_loss_scale ? "lower scales did not help"
                                                      : "no scale magnifies them");
    case Cause::non_finite_loss:
      return concat("the loss is ", r.loss, ", so the forward pass failed");
    case Cause::non_finite_probe:
      if (r.non_finite > 0) return "the forward pass failed, and spoiled the gradients";
      return "a probed tensor is not finite, though the loss and the gradients are";
    case Cause::corrupt_weights:
      return concat(r.non_finite, " weight(s) were already not finite, the first in ", place);
    case Cause::loss_spike:
      return concat("the loss has jumped from its usual ", brief(r.usual));
    case Cause::norm_spike:
      return concat("the gradient norm has jumped from its usual ", brief(r.usual), " to ",
                    brief(r.grad_norm), ", and is largest in ", tensor);
    case Cause::divergence:
      return concat("the run is diverging: the loss has climbed from ", brief(r.usual),
                    " since step ", r.diverged_at);
    case Cause::underflow:
      return "gradients are underflowing";
    case Cause::empty_batch:
      return "the batch has no valid token";
    case Cause::gradient_too_large:
      return concat("a gradient of ", static_cast<float>(r.max_grad), " in ", tensor,
                    " is too large for the update rule");
    case Cause::rejected:
      return "the detector rejected it";
    case Cause::invalid_rate:
      return concat("the learning rate is ", r.lr);
    case Cause::non_finite_update:
      return concat(r.non_finite,
                    " element(s) had no finite result and were left as they were, the first in ",
                    place);
    case Cause::replicas_differ:
      return "the weights differ from rank 0's";
    case Cause::abandoned:
      return "the update was abandoned";
    case Cause::fp8_non_finite:
      return concat(share, " was not finite when it was cast to fp8");
    case Cause::fp8_saturation:
      return concat(share, " saturated in fp8, so its scale backs off");
    case Cause::fp8_calibration:
      return concat(share, " was flushed to zero in fp8, under a scale that did not suit it");
    case Cause::fp8_underflow:
      return concat(share, " was flushed to zero in fp8");
  }
  return {};
}

[[gnu::cold]] inline std::string describe_source(StepReport const& r) {
  constexpr std::size_t shown = 8;
  std::string text;
  if (!r.probe.empty()) text += concat("; first bad probe '", r.probe, "'");
  if (!r.probe.empty() && r.probe_index >= 0) text += concat(" at index ", r.probe_index);
  if (r.rank >= 0) text += concat("; on rank ", r.rank);
  if (r.micro_batch >= 0) text += concat(", micro-batch ", r.micro_batch);
  for (std::size_t i = 0; i < least(r.suspect_samples.size(), shown); ++i)
    text += concat(i == 0 ? ", sample(s) " : " ", r.suspect_samples[i]);
  if (r.suspect_samples.size() > shown)
    text += concat(" and ", r.suspect_samples.size() - shown, " more");
  return text;
}

[[gnu::cold]] inline std::string describe_action(StepReport const& r) {
  if (r.dropped_action == Action::retry) return "; a retry was asked for, but cannot help";
  if (r.dropped_action == Action::roll_back)
    return "; a rollback was asked for, but no snapshot is from before the trouble";
  if (r.action == Action::retry) return "; the batch will be run again";
  if (r.action == Action::out_of_budget) return "; the recovery budget is spent";
  if (r.action == Action::none) return {};
  return concat("; rolled back to the state after step ", r.restored_step,
                ", leaving out the samples since, with the rate times ", brief(r.rate_cut));
}

[[gnu::cold]] inline char const* remedy_for(StepReport const& r) {
  switch (r.cause) {
    case Cause::none:
      break;
    case Cause::scale_too_high:
      return r.fatal
                 ? "The scale did not fall far enough: lower its floor, or use keel::HeadroomScale."
                 : "A few such steps are normal with a dynamic scale. Lower a static one.";
    case Cause::non_finite_gradient:
      if (!r.fatal && r.next_loss_scale < r.loss_scale)
        return "The lower scale mends that if they are only large. If not, check that tensor's "
               "backward pass.";
      return r.has_loss ? "No loss scale can mend that: check that tensor's backward pass, and "
                          "that gradients are cleared after a skipped step."
                        : "No loss scale can mend that. Give step the loss, so that keel can tell "
                          "whether the forward or the backward pass fails.";
    case Cause::non_finite_loss:
      return "No loss scale can mend that: look for bad inputs, and for activations that outgrow "
             "their format. Probes name the first, and their audit lists what to hold in fp32.";
    case Cause::non_finite_probe:
      return "Look at the code that makes that tensor. If it may hold infinities, as masked scores "
             "do, do not probe it.";
    case Cause::corrupt_weights:
      return "Look for code that writes to that weight, or a bad file that it came from, and "
             "resume from a checkpoint.";
    case Cause::loss_spike:
    case Cause::norm_spike:
      return "Look at those samples. If spikes are frequent, lower the learning rate.";
    case Cause::divergence:
      return "Resume from before that step at a lower learning rate, or let keel::Rollback do so. "
             "No loss scale or seed mends it.";
    case Cause::underflow:
      return "Raise the loss scale, or use keel::HeadroomScale.";
    case Cause::empty_batch:
      return "Check the targets, and the token counts given to begin.";
    case Cause::gradient_too_large:
      return "Add keel::ClipNorm, or find what makes that gradient explode.";
    case Cause::rejected:
      return "Check the detector's limits.";
    case Cause::invalid_rate:
      return "The rate, times the schedule's factor, must be finite and not negative.";
    case Cause::non_finite_update:
      return "Check that this weight was finite when it was loaded, and the learning rate.";
    case Cause::replicas_differ:
      return "Look for code that writes to the weights, a rate set on some ranks only, or a "
             "failing device.";
    case Cause::abandoned:
      return "See what the model threw there, that each pass calls finish, and that tokens given "
             "by pointer are in range. If memory ran out, use smaller micro-batches.";
    case Cause::fp8_non_finite:
      return "Look at the code that makes that tensor. No scale can mend that.";
    case Cause::fp8_saturation:
      return "A few such steps are normal. If they are frequent, raise Fp8.margin or Fp8.history, "
             "or cast that tensor with its current scale.";
    case Cause::fp8_calibration:
      return "That is normal in a run's first steps and after an outlier. The scale is now set.";
    case Cause::fp8_underflow:
      return "A few large values set its scale. Give it a scale for each block or the format e5m2, "
             "or keep it in bf16.";
  }
  return "";
}

}  // namespace detail

/// One line: what the ranks brought, and how far apart they were.
[[gnu::cold]] inline std::string to_string(Meeting const& m) {
  using detail::brief, detail::concat;
  std::string text = concat("the ranks met after step ", m.step, ": ", m.steps,
                            " step(s) with a global batch of ", brief(m.global_batch()));
  if (m.skips > 0) text += concat(", ", m.skips, " skip(s)");
  if (!m.undone) text += concat(", drift ", brief(m.drift), ", moved ", brief(m.moved));
  for (std::size_t i = 0; i < m.left_out.size(); ++i)
    text +=
        concat(i == 0 ? "; left out for weights that were not finite: rank " : ", ", m.left_out[i]);
  return m.undone ? text + "; with no finite result, all have the last meeting's weights again"
                  : text;
}

/// One line: what happened, and where.
[[gnu::cold]] inline std::string to_string(StepReport const& r) {
  using detail::concat;
  if (r.attempts == 0) return "no step yet";
  char const* const verb = r.action == Action::roll_back ? " undone" : " skipped";
  std::string text = concat("step ", r.attempts, r.applied() ? " applied" : verb);
  if (r.cause != Cause::none)
    text += concat(": ", detail::describe_cause(r), detail::describe_source(r));
  if (r.has_loss) text += concat("; loss ", static_cast<float>(r.loss));
  if (r.applied()) {
    text += concat("; gradient norm ", static_cast<float>(r.grad_norm), "; lr ",
                   static_cast<float>(r.lr));
  }
  text += concat("; loss scale ", r.loss_scale);
  if (r.next_loss_scale != r.loss_scale) text += concat(" -> ", r.next_loss_scale);
  if (r.skips_in_a_row > 1) text += concat("; ", r.skips_in_a_row, " skips in a row");
  if (r.high_skip_rate)
    text += concat("; ", detail::brief(100 * r.skip_rate), "% of recent steps were skipped");
  if (r.adopted) text += "; this level is now taken as the usual one";
  if (r.missing_samples > 0 && r.cause != Cause::abandoned) {
    text += concat("; only ", r.samples, " of the batch's ", r.samples + r.missing_samples,
                   " samples were run");
  }
  if (r.zero_rate) {
    text +=
        "; the learning rate stays at 0, so the schedule may be over: check its length, in the "
        "updates, samples or tokens that it counts";
  }
  if (r.zero_gradients) text += "; every gradient is zero";
  if (r.underflow && r.cause != Cause::underflow) text += "; gradients are underflowing";
  if (r.fp8_share > 0 && !detail::blames_cast(r.cause))
    text += concat("; ", detail::brief(100 * r.fp8_share), "% of ",
                   r.tensor.empty() ? "a tensor" : concat("'", r.tensor, "'"),
                   " was flushed to zero in fp8");
  if (r.saturated > 0) text += concat("; ", r.saturated, " weight(s) saturated");
  if (r.rejected > 0 && !r.fatal)
    text += concat("; ", r.rejected, r.applied() ? " result(s)" : " weight(s)", " were not finite");
  if (r.meeting) text += "; " + to_string(*r.meeting);
  return text + detail::describe_action(r);
}

/// Writes `to_string(report)`.
inline std::ostream& operator<<(std::ostream& out, StepReport const& report) {
  return out << to_string(report);
}

/// What to do about a report's cause. Empty if it has none.
[[gnu::cold]] inline std::string remedy(StepReport const& r) {
  // Overflows are the symptom of a divergence for as long as that same climb lasts.
  if (detail::suspects_weights(r.cause) && r.diverged_at > 0 && r.diverged_at == r.rising_since) {
    return detail::concat(
        "The run has been diverging since step ", r.diverged_at,
        ", which is the likely cause: resume from before it at a lower learning rate.");
  }
  return detail::remedy_for(r);
}

/// The line, the remedy and a table of the recent steps.
[[gnu::cold]] inline std::string explain(StepReport const& r) {
  using detail::brief, detail::concat;
  std::string text = to_string(r) + '.';
  if (r.cause != Cause::none) text += concat("\n", remedy(r), "\nRecent steps:");
  for (PastStep const& past : r.history) {
    text +=
        concat("\n  ", past.step, ":", r.has_loss ? concat(" loss ", brief(past.loss), ",") : "",
               " norm ", brief(past.grad_norm), ", scale ", past.loss_scale);
    if (past.cause != Cause::none) text += concat(", ", name_of(past.cause));
  }
  return text;
}

/// Ends a run that cannot go on. The optimizer's state stays whole and can still be saved.
class TrainingError : public std::runtime_error {
 public:
  explicit TrainingError(StepReport const& report)
      : std::runtime_error("keel: training cannot go on: " + explain(report)),
        report_(std::make_shared<StepReport const>(report)) {}

  /// The report of the step that ended the run.
  [[nodiscard]] StepReport const& report() const noexcept { return *report_; }

 private:
  std::shared_ptr<StepReport const> report_;  // Shared, so that copying the error cannot throw.
};

}  // namespace keel

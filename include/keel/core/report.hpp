#pragma once

#include <cstdint>
#include <memory>
#include <ostream>
#include <stdexcept>
#include <string>
#include <vector>

#include <keel/core/cause.hpp>
#include <keel/core/error.hpp>

namespace keel {

/// Statistics of gradients as they are stored, loss scale included.
struct GradStats {
  double norm = 0;                     ///< The L2 norm; not finite if any element is not.
  double max_abs = 0;                  ///< The largest finite magnitude.
  std::int64_t non_finite = 0;         ///< How many elements are infinite or NaN.
  std::int64_t first_non_finite = -1;  ///< The index of the first of them, or -1.
};

/// Statistics of several tensors. Indices in `total` run through the tensors in order.
struct ListStats {
  GradStats total;
  std::vector<GradStats> tensors;
};

namespace detail {

/// The part of a report that `decide` writes.
struct Outcome {
  Cause cause = Cause::none;
  bool updated = false;         ///< See `StepReport::applied`.
  bool stop = false;            ///< Some rank has asked for the run to stop.
  bool fatal = false;           ///< The run cannot go on: this report travels in a `TrainingError`.
  bool has_loss = false;        ///< Whether the step was given a loss.
  bool zero_gradients = false;  ///< Every gradient was zero.
  bool underflow = false;       ///< Even the largest gradient of one format was subnormal.
  std::int64_t attempts = 0;    ///< Steps so far, this one included.
  std::int64_t updates = 0;     ///< Steps applied so far: the schedule's index for the next one.
  std::int64_t skips = 0;
  std::int64_t samples = 0;  ///< In an engine's step, over all ranks.
  std::int64_t tokens = 0;
  std::int64_t skips_in_a_row = 0;
  std::int64_t non_finite = 0;  ///< Non-finite gradient elements, or results of the update.
  std::int64_t saturated = 0;   ///< This rank's weights that were held at their largest value.
  std::int64_t rejected = 0;    ///< This rank's elements that had no finite result.
  double loss = 0;
  double grad_norm = 0;  ///< Unscaled, before clipping.
  double max_grad = 0;   ///< The largest finite magnitude, unscaled, before clipping.
  double clip_factor = 1;
  double lr = 0;           ///< The rate of tensors in no group, schedule included.
  std::int32_t rank = -1;  ///< The rank at fault, where the cause tells; otherwise -1.
  float loss_scale = 1;
  float next_loss_scale = 1;
};

}  // namespace detail

/// What one step saw and did.
struct StepReport : detail::Outcome {
  std::string tensor;       ///< The tensor at fault, if the cause has one.
  std::int64_t index = -1;  ///< Its first element at fault, or -1.

  /// Whether the weights were updated. False before the first step.
  [[nodiscard]] bool applied() const { return updated; }
};

namespace detail {

inline std::string describe_cause(StepReport const& r) {
  std::string tensor = r.tensor.empty() ? "a tensor" : concat("'", r.tensor, "'");
  if (r.rank >= 0) tensor += concat(" on rank ", r.rank);
  std::string const place = r.index >= 0 ? concat(tensor, " at index ", r.index) : tensor;
  switch (r.cause) {
    default:
      break;
    case Cause::non_finite_loss:
      return concat("the loss is ", r.loss, ", so the forward pass failed");
    case Cause::non_finite_gradient:
      return concat(r.non_finite, " non-finite gradient value(s), the first in ", place);
    case Cause::gradient_too_large:
      return concat("a gradient of ", static_cast<float>(r.max_grad), " in ", tensor,
                    " is too large for the update rule");
    case Cause::rejected:
      return "the detector rejected it";
    case Cause::invalid_rate:
      return concat("the learning rate is ", r.lr);
    case Cause::non_finite_update:
      return concat(r.non_finite, " element(s) had no finite result and were left as they were, ",
                    "the first in ", place);
    case Cause::empty_batch:
      return "the batch has no valid token";
    case Cause::replicas_differ:
      return concat("the weights on rank ", r.rank, " differ from rank 0's");
  }
  return {};
}

inline char const* remedy(Cause cause) {
  switch (cause) {
    default:
      break;
    case Cause::non_finite_loss:
      return "No loss scale can mend that: look for activations that outgrow their format, and for "
             "bad inputs.";
    case Cause::non_finite_gradient:
      return "If the loss scale could not fall, lower it or its floor. Otherwise check that "
             "tensor's "
             "backward pass, and that gradients are cleared after a skipped step.";
    case Cause::gradient_too_large:
      return "Add keel::ClipNorm, or find what makes that gradient explode.";
    case Cause::rejected:
      return "Check the detector's limits.";
    case Cause::invalid_rate:
      return "The rate, times the schedule's factor, must be finite and not negative.";
    case Cause::non_finite_update:
      return "Check that this weight was finite when it was loaded, and the learning rate.";
    case Cause::empty_batch:
      return "Check the targets, and the token counts given to begin.";
    case Cause::replicas_differ:
      return "Look for code that writes to the weights, a rate set on some ranks only, or a "
             "failing device.";
  }
  return "";
}

}  // namespace detail

/// One line for people. Its wording may change, so programs should read the fields.
inline std::string to_string(StepReport const& r) {
  using detail::concat;
  if (r.attempts == 0) return "no step yet";
  std::string text = concat("step ", r.attempts, r.applied() ? " applied" : " skipped");
  if (r.cause != Cause::none) text += concat(": ", detail::describe_cause(r));
  if (r.has_loss) text += concat("; loss ", static_cast<float>(r.loss));
  if (r.applied()) {
    text += concat("; gradient norm ", static_cast<float>(r.grad_norm), "; lr ",
                   static_cast<float>(r.lr));
  }
  text += concat("; loss scale ", r.loss_scale);
  if (r.next_loss_scale != r.loss_scale) text += concat(" -> ", r.next_loss_scale);
  if (r.skips_in_a_row > 1) text += concat("; ", r.skips_in_a_row, " skips in a row");
  if (r.zero_gradients) text += "; every gradient is zero";
  if (r.underflow) text += "; gradients are underflowing";
  if (r.saturated > 0) text += concat("; ", r.saturated, " weight(s) saturated");
  if (r.rejected > 0 && !r.fatal) text += concat("; ", r.rejected, " result(s) were not finite");
  return text;
}

inline std::ostream& operator<<(std::ostream& out, StepReport const& report) {
  return out << to_string(report);
}

/// Ends a run that cannot go on. The optimizer's state stays whole and can still be read.
class TrainingError : public std::runtime_error {
 public:
  explicit TrainingError(StepReport const& report)
      : std::runtime_error(detail::concat("keel: training cannot go on: ", to_string(report), ". ",
                                          detail::remedy(report.cause))),
        report_(std::make_shared<StepReport const>(report)) {}

  /// The report of the step that ended the run.
  [[nodiscard]] StepReport const& report() const noexcept { return *report_; }

 private:
  std::shared_ptr<StepReport const> report_;  // Shared, so that copying the error cannot throw.
};

}  // namespace keel

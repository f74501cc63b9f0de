#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <keel/core/number.hpp>
#include <keel/math/cross_entropy.hpp>
#include <keel/ops/log_softmax.hpp>

namespace keel {

/// How the rows' losses become one. The mean is over the rows that are not ignored.
enum class LossReduction : std::uint8_t { mean, sum };

/// The settings of `cross_entropy`, and its optional arrays in the back end's memory.
struct CrossEntropyOptions {
  Number loss_scale = 1;  ///< Multiplies the gradient alone: a value, or `opt.loss_scale_ptr()`.
  std::int64_t ignore_index = -100;  ///< A row with this target has no loss and no gradient.
  double label_smoothing = 0;        ///< The share of the target that is spread over all classes.
  LossReduction reduction = LossReduction::mean;
  float* row_losses = nullptr;        ///< Receives each row's loss. Without it a call allocates.
  float const* row_scales = nullptr;  ///< Multiplies each row's gradient, if given.
  /// Adds this times the square of log(sum(exp(logits))) to each row's loss, and to its gradient
  /// what follows from that. It keeps the logits from drifting; PaLM uses 1e-4.
  double z_loss = 0;
  float* row_z_losses = nullptr;  ///< Receives the part of each row's loss that `z_loss` adds.
};

/// The type of a target: a signed integer of 32 or 64 bits.
template <class T>
concept ClassIndex = std::signed_integral<T> && (sizeof(T) == 4 || sizeof(T) == 8);

namespace detail {

template <LayerBackend B>
GradientFactor checked_factor(LayerCall<B>& call, CrossEntropyOptions const& options,
                              std::int64_t rows, CrossEntropyResult const* result) {
  Number const& scale = options.loss_scale;
  GradientFactor factor{1, scale.address, options.row_scales,
                        options.reduction == LossReduction::mean ? &result->tokens : nullptr};
  if (scale.address != nullptr) {
    call.reads("loss_scale", scale.address, 1);
  } else if (scale.given) {
    factor.loss_scale = positive_float(call.function(), "loss_scale", scale.value);
  }
  if (options.row_scales != nullptr) call.reads("row_scales", options.row_scales, rows);
  return factor;
}

template <LayerBackend B>
ZLoss checked_z_loss(LayerCall<B>& call, CrossEntropyOptions const& options, std::int64_t rows) {
  double const z = options.z_loss;
  check_setting("cross_entropy's z_loss", z, z == 0 || is_positive_float(z),
                "0, or positive and within fp32's normal range");
  if (options.row_z_losses != nullptr) call.writes("row_z_losses", options.row_z_losses, rows);
  return {static_cast<float>(z), options.row_z_losses};
}

template <LayerBackend B, Element DX, Element X, ClassIndex Index>
void run_cross_entropy(B backend, CrossEntropyResult* result, bool with_gradient, DX* dlogits,
                       X const* logits, Index const* targets, LogitShape shape,
                       CrossEntropyOptions const& options) {
  LayerCall call(backend, "cross_entropy");
  std::int64_t const count = count_logits(call, shape);
  if (shape.rows > max_columns) refuse("cross_entropy takes at most 2^30 rows, not ", shape.rows);
  double const smoothing = options.label_smoothing;
  check_setting("cross_entropy's label_smoothing", smoothing, smoothing >= 0 && smoothing <= 1,
                "between 0 and 1");
  call.check().uses("result", result, sizeof *result / 8, 8, true);
  call.check().uses("targets", targets, shape.rows, sizeof(Index), false);
  if (with_gradient) {
    call.writes("dlogits", dlogits, count);
    call.reads_or_shares("logits", logits, dlogits, count);
  } else {
    call.reads("logits", logits, count);
  }
  GradientFactor const factor = checked_factor(call, options, shape.rows, result);
  ZLoss const z_loss = checked_z_loss(call, options, shape.rows);
  bool const lent = options.row_losses != nullptr;
  if (lent) call.writes("row_losses", options.row_losses, shape.rows);
  Buffer<B> const scratch(call.device(),
                          lent ? 0 : static_cast<std::size_t>(shape.rows) * sizeof(float),
                          Lifetime::scratch);
  float* const losses = lent ? options.row_losses : static_cast<float*>(scratch.data());

  auto const rows = static_cast<int>(shape.rows);
  Targets const classes{targets, sizeof(Index) == 8, options.ignore_index,
                        static_cast<int>(shape.classes)};
  call.run(CountTargets{result, classes, rows}, {.items = 1, .width = rows});
  call.run(CrossEntropy<Native<DX>, Native<X>>{losses, native(dlogits), native(logits), classes,
                                               static_cast<int>(shape.padded_classes),
                                               static_cast<float>(smoothing), factor, z_loss},
           {.items = rows, .width = shape.padded_classes, .keeps = true});
  call.run(SumLosses{result, losses, rows, options.reduction == LossReduction::mean},
           {.items = 1, .width = rows});
}

/// Hands `enqueue` room for a result, waits, and refuses a bad target.
template <LayerBackend B, std::invocable<CrossEntropyResult*> Enqueue>
CrossEntropyResult await_loss(B backend, LogitShape shape, Enqueue enqueue) {
  Device<B> const device(backend);
  Results<B, CrossEntropyResult> const room(device);
  enqueue(room.get());
  CrossEntropyResult const result = fetch(device, room.get());
  if (result.bad_targets > 0) {
    refuse("cross_entropy's target in row ", result.first_bad_row, " is ", result.first_bad_target,
           ", which is neither ignore_index nor one of the ", shape.classes,
           " classes (bad targets: ", result.bad_targets, ")");
  }
  return result;
}

}  // namespace detail

/// The loss of `logits` against one target a row, and in `dlogits` the gradient of loss * scale.
/// `dlogits` may be `logits`. It is 0 in the padding and in ignored rows, which are never read.
///
/// On CUDA it only enqueues, and with `row_losses` it can be captured. `result` lies in the back
/// end's memory. A bad target is recorded there and makes the loss NaN, so a step on it is skipped.
/// @throws std::invalid_argument for a bad array, shape or option, or more than 2^30 rows.
template <detail::LayerBackend B, Element DX, Element X, ClassIndex Index>
void cross_entropy_async(B backend, CrossEntropyResult* result, DX* dlogits, X const* logits,
                         Index const* targets, LogitShape shape,
                         CrossEntropyOptions const& options = {}) {
  detail::run_cross_entropy(backend, result, true, dlogits, logits, targets, shape, options);
}

/// The same without a gradient.
template <detail::LayerBackend B, Element X, ClassIndex Index>
void cross_entropy_async(B backend, CrossEntropyResult* result, X const* logits,
                         Index const* targets, LogitShape shape,
                         CrossEntropyOptions const& options = {}) {
  detail::run_cross_entropy(backend, result, false, static_cast<X*>(nullptr), logits, targets,
                            shape, options);
}

/// `cross_entropy_async`, which waits and returns the result.
/// @throws std::invalid_argument also if a target is out of range. The outputs have then been
/// written.
template <detail::LayerBackend B, Element DX, Element X, ClassIndex Index>
CrossEntropyResult cross_entropy(B backend, DX* dlogits, X const* logits, Index const* targets,
                                 LogitShape shape, CrossEntropyOptions const& options = {}) {
  return detail::await_loss(backend, shape, [&](CrossEntropyResult* result) {
    cross_entropy_async(backend, result, dlogits, logits, targets, shape, options);
  });
}

/// The same without a gradient.
template <detail::LayerBackend B, Element X, ClassIndex Index>
CrossEntropyResult cross_entropy(B backend, X const* logits, Index const* targets, LogitShape shape,
                                 CrossEntropyOptions const& options = {}) {
  return detail::await_loss(backend, shape, [&](CrossEntropyResult* result) {
    cross_entropy_async(backend, result, logits, targets, shape, options);
  });
}

}  // namespace keel

#pragma once

#include <cstdint>

#include <keel/math/detail/layers/log_softmax.hpp>
#include <keel/ops/detail/layer_call.hpp>

// On CUDA these functions only enqueue, allocate nothing and can be captured.
namespace keel {

/// Row-major logits. The columns from `classes` on are padding, and are never read.
struct LogitShape {
  std::int64_t rows = 0;
  std::int64_t classes = 0;
  std::int64_t padded_classes = classes;  ///< The length of a row in memory.
};

namespace detail {

template <LayerBackend B>
std::int64_t count_logits(LayerCall<B> const& call, LogitShape shape) {
  check_at_least(concat(call.function(), "'s classes"), shape.classes, 1);
  check_at_least(concat(call.function(), "'s padded_classes"), shape.padded_classes, shape.classes);
  return call.count({shape.rows, shape.padded_classes});
}

}  // namespace detail

/// y = log(softmax(x)) along each row, and -inf in the padding. `y` may be `x`.
/// @throws std::invalid_argument for a bad array, no classes, or fewer `padded_classes` than that.
template <detail::LayerBackend B, Element Y, Element X>
void log_softmax(B backend, Y* y, X const* x, LogitShape shape) {
  using namespace detail;
  LayerCall call(backend, "log_softmax");
  std::int64_t const count = count_logits(call, shape);
  call.writes("y", y, count);
  call.reads_or_shares("x", x, y, count);
  call.run(LogSoftmax<Native<Y>, Native<X>>{native(y), native(x), static_cast<int>(shape.classes),
                                            static_cast<int>(shape.padded_classes)},
           {.items = shape.rows, .width = shape.padded_classes});
}

/// The gradient of x, from the forward pass's `y`, and 0 in the padding. `dx` may be `dy` or `y`.
/// Throws as `log_softmax` does.
template <detail::LayerBackend B, Element DX, Element DY, Element Y>
void log_softmax_backward(B backend, DX* dx, DY const* dy, Y const* y, LogitShape shape) {
  using namespace detail;
  LayerCall call(backend, "log_softmax_backward");
  std::int64_t const count = count_logits(call, shape);
  call.writes("dx", dx, count);
  call.reads_or_shares("dy", dy, dx, count);
  call.reads_or_shares("y", y, dx, count);
  call.run(
      LogSoftmaxBackward<Native<DX>, Native<DY>, Native<Y>>{native(dx), native(dy), native(y),
                                                            static_cast<int>(shape.classes),
                                                            static_cast<int>(shape.padded_classes)},
      {.items = shape.rows, .width = shape.padded_classes});
}

}  // namespace keel

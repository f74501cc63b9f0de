#pragma once

#include <cstdint>

#include <keel/math/detail/layers/softmax.hpp>
#include <keel/ops/mask.hpp>

// On CUDA these functions only enqueue, allocate nothing and can be captured.
namespace keel {

/// y = softmax(scale * x) over the keys that `mask` keeps, and 0 at the others, whatever x holds
/// there. A row with nothing kept is all 0. `y` may be `x`.
///
/// A row's bits depend neither on what is excluded before or after its kept keys nor on other rows.
/// So a padded or packed document has the bits of its own run.
/// @throws std::invalid_argument for a bad array, a mask that does not fit `shape`, or a `scale`
/// that is not a positive, normal float.
template <detail::LayerBackend B, Element Y, Element X>
void masked_softmax(B backend, Y* y, X const* x, AttentionShape shape, Mask const& mask,
                    double scale) {
  using namespace detail;
  LayerCall call(backend, "masked_softmax");
  std::int64_t const count = call.count(dims_of(shape));
  call.writes("y", y, count);
  call.reads_or_shares("x", x, y, count);
  call.run(
      MaskedSoftmax<Native<Y>, Native<X>>{native(y), native(x), MaskCheck::fit(call, mask, shape),
                                          positive_float(call.function(), "scale", scale)},
      {.items = count > 0 ? count / shape.keys : 0, .width = shape.keys, .keeps = true});
}

/// The gradient of x, from the forward pass's `y`, `mask` and `scale`. It is 0 at excluded
/// positions, whatever `dy` and `y` hold there. `dx` may be `dy` or `y`. Throws as `masked_softmax`
/// does.
template <detail::LayerBackend B, Element DX, Element DY, Element Y>
void masked_softmax_backward(B backend, DX* dx, DY const* dy, Y const* y, AttentionShape shape,
                             Mask const& mask, double scale) {
  using namespace detail;
  LayerCall call(backend, "masked_softmax_backward");
  std::int64_t const count = call.count(dims_of(shape));
  call.writes("dx", dx, count);
  call.reads_or_shares("dy", dy, dx, count);
  call.reads_or_shares("y", y, dx, count);
  void const* const out = dx;
  bool const in_place = out == dy || out == y;
  call.run(
      MaskedSoftmaxBackward<Native<DX>, Native<DY>, Native<Y>>{
          native(dx), native(dy), native(y), MaskCheck::fit(call, mask, shape),
          positive_float(call.function(), "scale", scale)},
      {.items = count > 0 ? count / shape.keys : 0,
       .width = shape.keys,
       .unread_bytes = in_place ? 0 : count * size_of(dtype_of<DX>)});
}

}  // namespace keel

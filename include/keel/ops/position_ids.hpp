#pragma once

#include <cstdint>

#include <keel/math/detail/layers/position_ids.hpp>
#include <keel/ops/mask.hpp>

namespace keel {

/// Gives each query the number of kept keys before it in its document, and each padded query 0.
/// `positions` has the shape {batch, queries}. On CUDA it only enqueues.
///
/// It takes the shape and mask that attention takes, so the two cannot disagree. Heads, windows
/// and causality play no part, and a `Mask::keep` must be the same for all heads and queries.
/// @throws std::invalid_argument for a bad array, a mask that does not fit, or more queries than
/// keys.
template <detail::LayerBackend B>
void position_ids(B backend, std::int32_t* positions, AttentionShape shape, Mask const& mask) {
  using namespace detail;
  LayerCall call(backend, "position_ids");
  std::int64_t const count = call.count({shape.batch, shape.queries});
  AttentionShape const padding{shape.batch, 1, 1, shape.keys};
  static_cast<void>(call.count(dims_of(padding)));
  if (shape.queries > shape.keys) {
    refuse("position_ids has ", shape.queries, " queries for only ", shape.keys, " keys");
  }
  if (count == 0) return;
  call.check().uses("positions", positions, count, sizeof(std::int32_t), true);
  KeyMask fitted = MaskCheck::fit(call, mask, padding);
  fitted.local = false;  // The one row stands for all of a sample's queries.
  call.run(PositionIds{positions, fitted, static_cast<int>(shape.queries)},
           {.items = shape.batch, .width = shape.keys});
}

}  // namespace keel

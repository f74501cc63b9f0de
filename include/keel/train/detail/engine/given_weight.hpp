#pragma once

#include <cstdint>

#include <keel/core/detail/record.hpp>
#include <keel/math/scalar.hpp>

// What a micro-batch counts for in its update's mean: its valid tokens, or their weights.
namespace keel::detail {

/// Weights are floats in the accumulation, where token counts have to be exact and products normal.
KEEL_HD inline bool usable_weight(double weight) {
  return math::is_finite(weight) && (weight == 0 || (weight >= 0x1p-40 && weight <= 0x1p24));
}

/// A back-end task that reads one which the host has not seen. It cannot refuse a bad one, so it
/// abandons the update.
struct TakeWeight {
  float const* from;
  float* to;
  Fault* abandoned;
  std::int64_t batch;

  KEEL_HD void once() const {
    bool const usable = usable_weight(*from);
    *to = usable ? *from : 0;
    if (!usable && !*abandoned) *abandoned = Fault::at(batch, false);
  }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

}  // namespace keel::detail

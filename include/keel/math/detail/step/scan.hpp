#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/access.hpp>

namespace keel::detail {

/// The `Body` that counts elements which are not finite as rejected, and writes nothing.
template <Element T>
struct FindNonFinite {
  T const* values;
  std::int64_t origin;

  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE typename Io::Value compute(Io io) const {
    return io.load(values);
  }
  KEEL_DETAIL_ANY_SPACE
  template <math::Value V>
  KEEL_HD KEEL_INLINE static bool accepts(V value) {
    return !V::arithmetic::any_above(value.floats, largest_bits(DType::f32));
  }
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE static void commit(Io /*io*/, typename Io::Value /*value*/) {}
  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& summary) const {
    if (!accepts(compute(io))) summary.reject(origin + io.index);
  }
};

/// Looks at the weights that the model reads, which are `T` or `float`.
template <Element T>
struct ScanWeights {
  using row_type = Segment;

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (std::same_as<T, float> || segment.weight_type == DType::f32) {
      loop(FindNonFinite<float>{static_cast<float const*>(segment.weights), segment.origin});
    } else {
      loop(FindNonFinite<T>{static_cast<T const*>(segment.weights), segment.origin});
    }
  }
};

}  // namespace keel::detail

#pragma once

#include <keel/math/access.hpp>

namespace keel::detail {

/// The `Body` that stores, for each element, whatever `source(io)` gives.
template <Element T, std::invocable<Access<Scalar>> Source>
struct Assign {
  T* to;
  Source source;

  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays() const { return source.arrays_with(to); }

  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE typename Io::Value compute(Io io) const {
    return source(io);
  }
  template <math::Value V>
  KEEL_HD KEEL_INLINE static bool accepts(V /*value*/) {
    return true;
  }
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, typename Io::Value value) const {
    io.store(to, value);
  }
  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& /*summary*/) const {
    io.store(to, source(io));
  }
};

struct Zeros {
  template <Element To>
  KEEL_HD KEEL_INLINE static auto arrays_with(To const* to) {
    return arrays_at(to);
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE typename Io::Value operator()(Io /*io*/) const {
    return 0.0F;
  }
};

template <Element T>
struct Loaded {
  T const* from;

  template <Element To>
  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays_with(To const* to) const {
    return arrays_at(to, from);
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE typename Io::Value operator()(Io io) const {
    return io.load(from);
  }
};

/// sum + weight * from, rounded once.
template <Element T>
struct Added {
  float const* sum;
  T const* from;
  float weight;

  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays_with(float const* to) const {
    return arrays_at(to, sum, from);
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE typename Io::Value operator()(Io io) const {
    auto const before = io.load(sum);
    return math::fma(weight, io.load(from), before);
  }
};

/// to = from.
template <Element To, Element From>
struct Cast {
  using row_type = Transfer;

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Transfer const& row, Loop const& loop) const {
    loop(Assign<To, Loaded<From>>{static_cast<To*>(row.to), {static_cast<From const*>(row.from)}});
  }
};

/// to += weight * from.
template <Element From>
struct Accumulate {
  using row_type = Transfer;

  float weight;

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Transfer const& row, Loop const& loop) const {
    auto* const sum = static_cast<float*>(row.to);
    loop(Assign<float, Added<From>>{sum, {sum, static_cast<From const*>(row.from), weight}});
  }
};

}  // namespace keel::detail

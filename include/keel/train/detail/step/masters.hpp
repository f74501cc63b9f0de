#pragma once

#include <concepts>

#include <keel/math/update.hpp>

namespace keel::detail {

/// Sets each segment's master from its weights.
template <StatePolicy State, Element T>
struct RefreshMasters {
  using row_type = Segment;

  struct Elements {
    T* weights;
    typename State::template Master<T>* master;

    template <ElementAccess Io>
    [[nodiscard]] KEEL_HD KEEL_INLINE typename Io::Value compute(Io io) const {
      return io.load(weights);
    }
    template <math::Value V>
    KEEL_HD KEEL_INLINE static bool accepts(V /*value*/) {
      return true;
    }
    template <ElementAccess Io>
    KEEL_HD KEEL_INLINE void commit(Io io, typename Io::Value value) const {
      State::store_weight(io, weights, master, value, value, RoundingRng{});
    }
    KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& /*summary*/) const {
      commit(io, compute(io));
    }
  };

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (segment.master == nullptr) return;
    loop(Elements{static_cast<T*>(segment.weights),
                  static_cast<typename State::template Master<T>*>(segment.master)});
  }
};

}  // namespace keel::detail

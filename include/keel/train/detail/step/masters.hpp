#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/update.hpp>

namespace keel::detail {

/// Sets each segment's master from its weights.
template <StatePolicy State, Element T>
struct RefreshMasters {
  using row_type = Segment;

  bool only_edited;  ///< Keep a master that still rounds to its weight.

  struct Elements {
    T* weights;
    typename State::template Master<T>* master;
    bool only_edited;

    template <math::Value V>
    struct Next {
      V value;
      V in_range;
    };

    KEEL_DETAIL_ANY_SPACE
    template <ElementAccess Io, math::Value V = typename Io::Value>
    [[nodiscard]] KEEL_HD KEEL_INLINE Next<V> compute(Io io) const {
      V const weight = io.load(weights);
      if (!only_edited) return {weight, weight};
      auto const limit = bit_cast<float>(std::uint32_t{largest_bits(dtype_of<T>)});
      V const old = State::load_weight(io, weights, master)();
      V const held = (math::max)((math::min)(old, limit), -limit);
      // Either neighbour passes at a tie, since policies break those differently.
      V allowed = math::fma(math::abs(held - math::round_to<T>(held)), 1 + 0x1p-20F, V(0x1p-126F));
      // Low bits that are left beside a weight of 0 make a subnormal number or a NaN.
      allowed = math::if_less(V(0x1p-126F), math::abs(old), allowed, 0.0F);
      V const distance = math::abs(held - weight);
      return {math::if_less(distance, allowed, old, weight),
              math::if_less(distance, allowed, held, weight)};
    }
    template <math::Value V>
    KEEL_HD KEEL_INLINE static bool accepts(Next<V> const& /*next*/) {
      return true;
    }
    KEEL_DETAIL_ANY_SPACE
    template <ElementAccess Io>
    KEEL_HD KEEL_INLINE void commit(Io io, Next<typename Io::Value> const& next) const {
      State::store_weight(io, weights, master, next.value, next.in_range, RoundingRng{});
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
                  static_cast<typename State::template Master<T>*>(segment.master), only_edited});
  }
};

}  // namespace keel::detail

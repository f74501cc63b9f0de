#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/step/update.hpp>

namespace keel::detail {

/// Every outer rule is linear in the replicas' mean change c, and in the momentum s:
///
///   s = decay * s - gain * c        w = G + direct * c - push * s
struct OuterCoefficients {
  float decay = 1;
  float gain = 0;
  float push = 0;
  float direct = 0;
};

/// A meeting's arrays, in which a segment starts at its `first_element`.
struct OuterArrays {
  float* anchor;    ///< G. An applied step leaves there how far this replica was from the mean.
  float* change;    ///< The sum of w - G over the replicas.
  float* momentum;  ///< Null if there is none.
};

template <StatePolicy State, Element W>
struct OuterBody {
  template <math::Value V>
  struct Next {
    V weight;
    V momentum;
    V deviation;
  };

  W* weights;
  typename State::template Master<W>* master;
  OuterArrays outer;
  OuterCoefficients c;
  float share;
  bool writes;
  std::int64_t origin;
  RoundingRng rng;

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io, math::Value V = typename Io::Value>
  [[nodiscard]] KEEL_HD KEEL_INLINE Next<V> compute(Io io) const {
    V const anchor = io.load(outer.anchor);
    V const mean = io.load(outer.change) * share;
    V momentum = 0.0F;
    if (outer.momentum != nullptr)
      momentum = math::fma(c.decay, io.load(outer.momentum), mean * -c.gain);
    V const own = State::load_weight(io, weights, master)();
    return {anchor + math::fma(c.direct, mean, momentum * -c.push), momentum, own - anchor - mean};
  }

  /// A momentum that is not finite spoils its weight, even through a `push` of 0.
  KEEL_DETAIL_ANY_SPACE
  template <math::Value V>
  KEEL_HD KEEL_INLINE static bool accepts(Next<V> const& next) {
    return !V::arithmetic::any_above(next.weight.floats, largest_bits(DType::f32));
  }

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, Next<typename Io::Value> const& next) const {
    if (!writes) return;
    auto const limit = bit_cast<float>(std::uint32_t{largest_bits(dtype_of<W>)});
    State::store_weight(io, weights, master, next.weight,
                        (math::max)((math::min)(next.weight, limit), -limit), rng);
    if (outer.momentum != nullptr) io.store(outer.momentum, next.momentum);
    io.store(outer.anchor, next.deviation);
  }

  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& summary) const {
    auto const next = compute(io);
    accepts(next) ? commit(io, next) : summary.reject(origin + io.index);
  }
};

/// A meeting's pass over segments whose weights are `T` or `float`. Unless it `writes`, it only
/// counts the results that would not be finite, so that a meeting is all or nothing.
template <StatePolicy State, Element T>
struct OuterStep {
  using row_type = Segment;

  OuterArrays outer;
  OuterCoefficients trained;
  OuterCoefficients held;  ///< For the tensors that `is_held` marks.
  std::uint8_t const* is_held;
  float share;  ///< Of each replica in the mean.
  TensorSettings const* tensors;
  RngSeed source;
  std::int64_t draw;  ///< Names the random bits, which must be the same on every rank.
  bool writes = false;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& row, Loop const& loop) const {
    if (std::same_as<T, float> || row.weight_type == DType::f32) {
      run<float>(row, loop);
    } else {
      run<T>(row, loop);
    }
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <Element W, BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(Segment const& row, Loop const& loop) const {
    TensorSettings const& tensor = tensors[row.tensor];
    std::int64_t const first = row.first_element;
    loop(
        OuterBody<State, W>{static_cast<W*>(row.weights),
                            static_cast<typename State::template Master<W>*>(row.master),
                            {outer.anchor + first, outer.change + first,
                             outer.momentum != nullptr ? outer.momentum + first : nullptr},
                            is_held[row.tensor] != 0 ? held : trained,
                            share,
                            writes,
                            row.origin,
                            RoundingRng::of(source, draw, tensor.key, row.origin - tensor.origin)});
  }
};

}  // namespace keel::detail

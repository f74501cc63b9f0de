#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/step/update.hpp>

// The average of the weights. It is always of what `State::load_weight` gives.
namespace keel::detail {

/// The two shares add up to 1 exactly, as rounded ones would not, and no difference can overflow.
template <math::Value V>
KEEL_HD KEEL_INLINE V moved_towards(V average, V weight, float rate) {
  return math::fma(rate, weight, math::fma(-rate, average, average));
}

/// The `Body` that moves the average of weights which stay as they are. A `rate` of 1 restarts it.
template <StatePolicy State, Element W>
struct AverageBody {
  W const* weights;
  typename State::template Master<W> const* master;
  float* average;
  float rate;

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE typename Io::Value compute(Io io) const {
    typename Io::Value const weight = State::load_weight(io, weights, master)();
    return rate == 1 ? weight : moved_towards(io.load(average), weight, rate);
  }
  template <math::Value V>
  KEEL_HD KEEL_INLINE static bool accepts(V value) {
    return FindNonFinite<float>::accepts(value);
  }
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, typename Io::Value value) const {
    io.store(average, value);
  }
  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& /*summary*/) const {
    if (auto const value = compute(io); accepts(value)) commit(io, value);
  }
};

/// Runs that over segments whose weights are `T` or `float`.
template <StatePolicy State, Element T>
struct MoveAverages {
  using row_type = Segment;

  float rate;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (std::same_as<T, float> || segment.weight_type == DType::f32) {
      run<float>(segment, loop);
    } else {
      run<T>(segment, loop);
    }
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <Element W, BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(Segment const& segment, Loop const& loop) const {
    using Master = typename State::template Master<W>;
    loop(AverageBody<State, W>{static_cast<W const*>(segment.weights),
                               static_cast<Master const*>(segment.master),
                               static_cast<float*>(segment.average), rate});
  }
};

/// Sets the averages to the weights, unless the run has made an update.
template <StatePolicy State, Element T>
struct StartAverages {
  using row_type = Segment;

  std::int64_t const* updates;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (*updates == 0) MoveAverages<State, T>{1}(segment, loop);
  }
};

/// An update that moves the average too, while the new weights are in registers. With `Optional`
/// the average may be null, so that one set of kernels serves runs with and without it.
template <Updating Update, bool Optional>
struct AveragingBody : Update {
  template <math::Value V>
  struct Pending {
    typename Update::template Next<V> next;
    V average;
  };

  float* average;
  float rate;

  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays() const { return Update::arrays().with(average); }

  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE Pending<typename Io::Value> compute(Io io) const {
    auto const before = start_load(io);
    return {Update::compute(io), before()};
  }
  template <math::Value V>
  [[nodiscard]] KEEL_HD KEEL_INLINE bool accepts(Pending<V> const& pending) const {
    return Update::accepts(pending.next);
  }
  template <ElementAccess Io, math::Value V>
  KEEL_HD KEEL_INLINE V commit(Io io, Pending<V> const& pending) const {
    V const stored = Update::commit(io, pending.next);
    if (moves()) io.store(average, moved_towards(pending.average, stored, rate));
    return stored;
  }

  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& summary) const
    requires(!BlockBody<Update>)
  {
    Update::one(io, summary);
    follow(io, summary);
  }
  KEEL_HD KEEL_INLINE void one_block(std::int64_t first, int count, ElementSummary& summary) const
    requires BlockBody<Update>
  {
    Update::one_block(first, count, summary);
    for (Access<Scalar> io{first}; io.index != first + count; ++io.index) follow(io, summary);
  }

 private:
  [[nodiscard]] KEEL_HD KEEL_INLINE bool moves() const { return !Optional || average != nullptr; }

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE auto start_load(Io io) const {
    if constexpr (Optional) {
      if (!moves()) return decltype(io.start_load(average)){};
    }
    return io.start_load(average);
  }
  KEEL_HD KEEL_INLINE void follow(Access<Scalar> io, ElementSummary& summary) const {
    using Follower = AverageBody<typename Update::state_type, typename Update::weight_type>;
    if (moves()) Follower{this->weights, this->master, average, rate}.one(io, summary);
  }
};

/// Has the update bodies that it is given move a segment's average.
template <BodyLoop Loop, bool Optional = false>
struct AveragingLoop {
  using is_body_loop = void;

  Loop const& loop;
  float* average;
  float rate;

  KEEL_DETAIL_ANY_SPACE
  template <Body B>
  KEEL_HD KEEL_INLINE void operator()(B const& body) const {
    if constexpr (Updating<B>) {
      loop(AveragingBody<B, Optional>{body, average, rate});
    } else {
      loop(body);
    }
  }
};

/// A `DecidedUpdate` in which every average moves, even of a tensor that has no gradient.
template <RowOp Update>
struct AveragingUpdate : Update {
  float average_rate;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    using Follow = MoveAverages<typename Update::state_type, typename Update::weight_type>;
    if (this->decision->apply && !this->tensors[segment.tensor].active)
      Follow{average_rate}(segment, loop);
    Update::operator()(
        segment, AveragingLoop<Loop>{loop, static_cast<float*>(segment.average), average_rate});
  }
};

}  // namespace keel::detail

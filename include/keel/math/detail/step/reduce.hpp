#pragma once

#include <cstdint>

#include <keel/math/detail/step/transfer.hpp>

namespace keel::detail {

template <math::Value V>
KEEL_HD inline void note_piece(V const& values, std::int64_t batch, ElementSummary& summary) {
  std::uint32_t peak = 0;
  for (float const value : values.floats.lane) {
    std::uint32_t const magnitude = magnitude_bits(value);
    if (magnitude >= infinity_bits) {
      summary.reject(batch);
    } else {
      peak = greatest(peak, magnitude);
    }
  }
  summary.peak.offer(peak, batch);
}

/// The `Body` that adds weighted pieces to an fp32 sum, one after another, so that the order is
/// fixed. It notes which piece holds the largest value, and the first that is not finite.
template <Element G>
struct PieceSum {
  template <math::Value V>
  struct Pending {
    V total;
    V peak;
  };

  float* to;
  bool fresh;  ///< Whether to start from zero.
  G const* pieces;
  std::int64_t stride;
  float const* weights;
  int count;
  std::int64_t first_batch;

  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays() const {
    return arrays_at(to, pieces, count > 1 ? pieces + stride : pieces);
  }

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io, math::Value V = typename Io::Value>
  [[nodiscard]] KEEL_HD KEEL_INLINE Pending<V> compute(Io io) const {
    Pending<V> next{0.0F, 0.0F};
    if (!fresh) next.total = io.load(to);
    for (int i = 0; i < count; ++i) {
      // A piece with no tokens is left out, not multiplied by zero: it may hold NaN.
      if (weights[i] == 0) continue;
      V const piece = io.load(pieces + i * stride);
      next.total = math::fma(weights[i], piece, next.total);
      next.peak = V(V::arithmetic::peak(next.peak.floats, piece.floats));
    }
    return next;
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static bool accepts(Pending<V> const& /*next*/) {
    return true;
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, Pending<typename Io::Value> const& next) const {
    io.store(to, next.total);
  }

  /// A new peak is rare after the first few registers, so the pieces are seldom read again.
  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io, math::Value V>
  KEEL_HD KEEL_INLINE void note(Io io, Pending<V> const& next, ElementSummary& summary) const {
    // An equal peak counts too while an earlier piece could have it.
    std::uint32_t const key = summary.peak.key();
    bool const may_tie = key > 0 && summary.peak.batch() > first_batch;
    if (!V::arithmetic::any_above(next.peak.floats, may_tie ? key - 1 : key)) return;
    for (int i = 0; i < count; ++i) {
      if (weights[i] != 0) note_piece(io.load(pieces + i * stride), first_batch + i, summary);
    }
    // Lanes that each kept their own peak would find a new one many times as often.
    if constexpr (requires { V::arithmetic::team_max(summary.peak.word); })
      summary.peak.word = V::arithmetic::team_max(summary.peak.word);
  }

  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& summary) const {
    detail::commit(*this, io, compute(io), summary);
  }
};

/// `PieceSum` into the `grads` of segments, which lie in the array `sums` as each piece's elements
/// lie in that piece.
template <Element T>
struct AddPieces {
  using row_type = Segment;

  float* sums;
  bool fresh;  ///< Whether to overwrite the sums.
  void const* pieces;
  DType type;  ///< Of the pieces: `T`'s or fp32.
  std::int64_t stride;
  float const* weights;
  int count;
  std::int64_t first_batch = 0;  ///< The micro-batch of the first piece.

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (std::same_as<T, float> || type == DType::f32) {
      run<float>(static_cast<float*>(segment.grads), loop);
    } else {
      run<T>(static_cast<float*>(segment.grads), loop);
    }
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <Element G, BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(float* to, Loop const& loop) const {
    loop(PieceSum<G>{to, fresh, static_cast<G const*>(pieces) + (to - sums), stride, weights, count,
                     first_batch});
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/math/transfer.hpp>

namespace keel::detail {

/// Adds weighted pieces to an fp32 sum, one after another, so that the order is fixed.
template <Element G>
struct PieceSum {
  float const* sum;  ///< Null to start from zero.
  G const* pieces;
  std::int64_t stride;
  float const* weights;
  int count;

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE typename Io::Value operator()(Io io) const {
    typename Io::Value total = 0.0F;
    if (sum != nullptr) total = io.load(sum);
    for (int i = 0; i < count; ++i) {
      // A piece with no tokens is left out, not multiplied by zero: it may hold NaN.
      if (weights[i] != 0) total = math::fma(weights[i], io.load(pieces + i * stride), total);
    }
    return total;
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
    loop(Assign<float, PieceSum<G>>{
        to,
        {fresh ? nullptr : to, static_cast<G const*>(pieces) + (to - sums), stride, weights,
         count}});
  }
};

/// A piece of one of the user's arrays, and its place in a bucket.
struct BorrowedRow : Extent {
  void* users;  ///< Null for a tensor with no gradient, which packs as zeros.
  std::int64_t place;
};

enum class Move : std::uint8_t { pack, unpack, clear };

/// Moves the user's arrays of a bucket into one packed array or back, or clears them.
template <Element T>
struct Repack {
  using row_type = BorrowedRow;

  void* packed;
  DType type;
  Move move;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(row_type const& row, Loop const& loop) const {
    if (std::same_as<T, float> || type == DType::f32) {
      run(static_cast<float*>(row.users), static_cast<float*>(packed) + row.place, loop);
    } else {
      run(static_cast<T*>(row.users), static_cast<T*>(packed) + row.place, loop);
    }
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <Element U, BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(U* users, U* place, Loop const& loop) const {
    U* const to = move == Move::pack ? place : users;
    U const* const from = move == Move::pack ? users : place;
    if (to == nullptr) return;
    if (from == nullptr || move == Move::clear) {
      loop(Assign<U, Zeros>{to, {}});
    } else {
      loop(Assign<U, Loaded<U>>{to, {from}});
    }
  }
};

}  // namespace keel::detail

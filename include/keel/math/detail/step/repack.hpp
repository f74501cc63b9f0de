#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/step/transfer.hpp>

namespace keel::detail {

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

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/record.hpp>
#include <keel/math/lanes.hpp>

namespace keel::detail {

/// `Arithmetic` that can also widen elements from memory and narrow them back.
template <class A>
concept InstructionSet = Arithmetic<A> && requires(half* data, bfloat16* halves) {
  A::store(data, A::load(data));
  A::offsets();                          // Of each lane's element from the register's first.
  A::store_upper(halves, A::offsets());  // The upper 16 bits of each word.
};

/// A load that has been started, and that a call completes. A GPU thread waits for a 16-bit load as
/// it widens it, so a body starts all of its loads first.
template <InstructionSet A, Element T>
struct Loading {
  typename A::V floats;

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE static Loading start(T const* from) { return {A::load(from)}; }
  KEEL_HD KEEL_INLINE Lanes<A> operator()() const { return Lanes<A>(floats); }
};

/// The elements that a kernel body works on now: a register's worth, starting at `index`.
template <InstructionSet A>
struct Access {
  using Value = Lanes<A>;

  std::int64_t index;

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  [[nodiscard]] KEEL_HD KEEL_INLINE Value load(T const* array) const {
    return Value(A::load(array + index));
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  [[nodiscard]] KEEL_HD KEEL_INLINE Loading<A, T> start_load(T const* array) const {
    return Loading<A, T>::start(array + index);
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void store(T* array, Value value) const {
    A::store(array + index, value.floats);
  }

  /// For a value that is known to be no NaN, which some instruction sets narrow faster.
  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void store_finite(T* array, Value value) const {
    if constexpr (requires { A::store_finite(array, value.floats); }) {
      A::store_finite(array + index, value.floats);
    } else {
      store(array, value);
    }
  }
};

template <class Io>
concept ElementAccess = std::same_as<Io, Access<typename Io::Value::arithmetic>>;

/// The work on one row's elements.
///
/// `compute` reads a register's worth, and `commit` stores what it gave, if `accepts` allows. `one`
/// handles a single element whatever it holds, and serves for the other registers and for short
/// rows. Registers may overlap, so an element may be committed, and noted, twice.
template <class B>
concept Body = requires(B const body, Access<Scalar> io, Tally& tally) {
  { body.accepts(body.compute(io)) } -> std::same_as<bool>;
  body.commit(io, body.compute(io));
  body.one(io, tally);
};

/// Commits a register, and shows it to the body's optional `note`.
KEEL_DETAIL_ANY_SPACE
template <Body B, ElementAccess Io, std::copyable Pending>
KEEL_HD KEEL_INLINE void commit(B const& body, Io io, Pending const& pending, Tally& tally) {
  body.commit(io, pending);
  if constexpr (requires { body.note(io, pending, tally); }) body.note(io, pending, tally);
}

/// A back end's loop over part of a row.
template <class L>
concept BodyLoop = requires { typename L::is_body_loop; };

/// Chooses the `Body` for a row, in `op(row, loop)`, and hands it to the `BodyLoop`.
template <class Op>
concept RowOp = Row<typename Op::row_type> && std::is_trivially_copyable_v<Op>;

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/core/detail/record.hpp>
#include <keel/math/lanes.hpp>

namespace keel {
namespace detail {

/// `Arithmetic` that can also widen elements from memory and narrow them back.
template <class A>
concept InstructionSet = Arithmetic<A> && requires(A const set, bfloat16* data) {
  set.store(data, set.load(data));
  set.offsets();                         // Of each lane's element from the `Access`'s index.
  set.store_upper(data, set.offsets());  // The upper 16 bits of each word.
};

/// A load that has been started, and that a call completes. A GPU thread waits for a 16-bit load as
/// it widens it, so a body starts all of its loads first.
template <InstructionSet A, Element T>
struct Loading {
  typename A::V floats;

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE static Loading start(A set, T const* from) { return {set.load(from)}; }
  KEEL_HD KEEL_INLINE Lanes<A> operator()() const { return Lanes<A>(floats); }
};

/// An instruction set that says how its lanes fall into blocks. Any other holds at most one block.
template <class A>
concept HoldsBlocks = requires(A const set) { set.block_largest(set.offsets()); };

/// The elements that a kernel body works on now: a register's worth, starting at `index`.
template <InstructionSet A>
struct Access {
  using Value = Lanes<A>;

  std::int64_t index;
  [[no_unique_address]] A set = {};  ///< Empty, but for a GPU's tiles.

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  [[nodiscard]] KEEL_HD KEEL_INLINE Value load(T const* array) const {
    return Value(set.load(array + index));
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  [[nodiscard]] KEEL_HD KEEL_INLINE Loading<A, T> start_load(T const* array) const {
    return Loading<A, T>::start(set, array + index);
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void store(T* array, Value value) const {
    set.store(array + index, value.floats);
  }

  /// For a value that is known to be no NaN, which some instruction sets narrow faster.
  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void store_finite(T* array, Value value) const {
    if constexpr (requires { set.store_finite(array, value.floats); }) {
      set.store_finite(array + index, value.floats);
    } else {
      store(array, value);
    }
  }

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE void store_upper(bfloat16* array, typename A::W words) const {
    set.store_upper(array + index, words);
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void store_zeros(T* array) const {
    if constexpr (std::same_as<T, bfloat16>) {
      store_upper(array, A::splat_word(0));  // With no rounding.
    } else {
      store(array, 0.0F);
    }
  }

  // The rest is for a `BlockBody`.

  /// Starts to load a byte for each element. A call of the result gives their `Bits`.
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE auto start_codes(std::uint8_t const* array) const {
    if constexpr (requires { set.start_codes(array); }) {
      return set.start_codes(array + index);
    } else {
      return Bits<A>(set.load_codes(array + index));
    }
  }

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE void store_codes(std::uint8_t* array, Bits<A> codes) const {
    set.store_codes(array + index, codes.words);
  }

  /// With zeros in any lanes past the end of the row.
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits<A> inside(Bits<A> x) const {
    if constexpr (requires { set.inside(x.words); }) x.words = set.inside(x.words);
    return x;
  }

  /// Gives each element the largest word in its block. All are below 2^31.
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits<A> block_largest(Bits<A> x) const {
    if constexpr (HoldsBlocks<A>) {
      return Bits<A>(set.block_largest(inside(x).words));
    } else {
      return Bits<A>(A::spread_largest(x.words));
    }
  }

  /// Gives each element its block's entry.
  KEEL_DETAIL_ANY_SPACE
  template <std::unsigned_integral Word>
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits<A> load_by_block(Word const* array) const {
    if constexpr (HoldsBlocks<A>) {
      return Bits<A>(set.load_by_block(array + block()));
    } else {
      return array[block()];
    }
  }

  /// For words that are equal within each block.
  KEEL_DETAIL_ANY_SPACE
  template <std::unsigned_integral Word>
  KEEL_HD KEEL_INLINE void store_by_block(Word* array, Bits<A> x) const {
    if constexpr (HoldsBlocks<A>) {
      set.store_by_block(array + block(), x.words);
    } else {
      array[block()] = static_cast<Word>(A::first_word(x.words));
    }
  }

 private:
  [[nodiscard]] KEEL_HD KEEL_INLINE std::uint64_t block() const {
    return static_cast<std::uint64_t>(index) / block_size;
  }
};

}  // namespace detail

/// The elements that a `StatePolicy` is to move now: one, a SIMD register's or a CUDA thread's.
///
/// `Io::Value` is their `math::Value`. Given the start of an array of `float`, `half` or
/// `bfloat16`, `io.load(array)` widens them and `io.store(array, value)` rounds them to nearest.
/// `io.start_load(array)` does not wait for memory, and a call of its result gives the value.
template <class Io>
concept ElementAccess = std::same_as<Io, detail::Access<typename Io::Value::arithmetic>>;

namespace detail {

using keel::ElementAccess;

/// What some arrays have in common, from which a back end chooses how to move them.
template <class... T>
  requires((Element<T> || std::is_void_v<T>) && ...)
struct Arrays {
  static constexpr bool any_fp32 = (std::same_as<T, float> || ...);
  static constexpr bool all_bf16 = ((std::same_as<T, bfloat16> || std::is_void_v<T>) && ...);

  std::uintptr_t address_bits;  ///< Of all of them together, so it is aligned if each is.

  KEEL_HD KEEL_INLINE void include(void const* array) {
    address_bits |= reinterpret_cast<std::uintptr_t>(array);
  }

  template <Element More>
  [[nodiscard]] KEEL_HD KEEL_INLINE Arrays<T..., More> with(More const* array) const {
    return {address_bits | reinterpret_cast<std::uintptr_t>(array)};
  }
};

template <class... T>
  requires((Element<T> || std::is_void_v<T>) && ...)
KEEL_HD KEEL_INLINE Arrays<T...> arrays_at(T const*... arrays) {
  return {(reinterpret_cast<std::uintptr_t>(arrays) | ...)};
}

template <class B>
concept RegisterWork = requires(B const body, Access<Scalar> io) {
  { body.accepts(body.compute(io)) } -> std::same_as<bool>;
  body.commit(io, body.compute(io));
};

/// A `Body` whose registers hold whole blocks and never overlap. In place of `one` it has
/// `one_block(first, count, summary)`, where only a row's last block is short.
template <class B>
concept BlockBody = RegisterWork<B> && requires(B const body, ElementSummary& summary) {
  body.one_block(std::int64_t{}, block_size, summary);
};

/// The work on one row's elements.
///
/// `compute` reads a register's worth, and `commit` stores what it gave, if `accepts` allows. `one`
/// handles a single element whatever it holds, and serves for the other registers and for short
/// rows. Registers may overlap, so an element may be committed, and noted, twice. Lanes past the
/// end of a row read zeros. A body whose speed matters also has `arrays()`, which gives its
/// `Arrays`.
template <class B>
concept Body = BlockBody<B> ||
               (RegisterWork<B> && requires(B const body, Access<Scalar> io,
                                            ElementSummary& summary) { body.one(io, summary); });

template <class B>
concept NotingBody = Body<B> && requires(B const body, Access<Scalar> io, ElementSummary& summary) {
  body.note(io, body.compute(io), summary);
};

/// Commits a register, and shows it to the body's optional `note`.
KEEL_DETAIL_ANY_SPACE
template <Body B, ElementAccess Io, std::copyable Pending>
KEEL_HD KEEL_INLINE void commit(B const& body, Io io, Pending const& pending,
                                ElementSummary& summary) {
  body.commit(io, pending);
  if constexpr (NotingBody<B>) body.note(io, pending, summary);
}

/// What one thread's registers add to a `CastCounts`.
struct CastTally {
  std::uint32_t amax;
  std::uint32_t saturated;
  std::uint32_t flushed;
};

/// A `BlockBody` that keeps counts for its own row. It commits into a `CastTally`, which a loop
/// hands back as it ends, saying whether it began the row.
template <class B>
concept TallyingBody =
    BlockBody<B> && requires(B const body, CastTally tally) { body.add_tally(tally, true); };

KEEL_DETAIL_ANY_SPACE
template <BlockBody B, ElementAccess Io, std::copyable Pending>
KEEL_HD KEEL_INLINE void commit(B const& body, Io io, Pending const& pending, CastTally& tally) {
  if constexpr (TallyingBody<B>) {
    body.commit(io, pending, &tally);
  } else {
    body.commit(io, pending);
  }
}

/// The elements that `run_one` takes.
template <Body B>
inline constexpr int body_step = BlockBody<B> ? block_size : 1;

/// The slow way with the element or block at `index`, of a row that ends at `end`.
KEEL_DETAIL_ANY_SPACE
template <Body B>
KEEL_HD KEEL_INLINE void run_one(B const& body, std::int64_t index, std::int64_t end,
                                 ElementSummary& summary) {
  if constexpr (BlockBody<B>) {
    body.one_block(index, static_cast<int>(least<std::int64_t>(end - index, block_size)), summary);
  } else {
    body.one(Access<Scalar>{index}, summary);
  }
}

/// A back end's loop over part of a row.
template <class L>
concept BodyLoop = requires { typename L::is_body_loop; };

/// Chooses the `Body` for a row, in `op(row, loop)`, and hands it to the `BodyLoop`. One
/// with a member `stored_rows` promises that its table's row never travels by value.
template <class Op>
concept RowOp = Row<typename Op::row_type> && std::is_trivially_copyable_v<Op>;

}  // namespace detail
}  // namespace keel

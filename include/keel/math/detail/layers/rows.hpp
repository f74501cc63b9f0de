#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/math/access.hpp>

// What a formula over whole rows asks of a back end.
//
// The formulas' structs and vectors are not `const`, because g++ 12 would keep them in memory.
namespace keel::detail {

/// Every sum along a row adds column i to lane i mod `sum_lanes`, in order, and then folds the
/// lanes by halving: i with i + n/2. Moving a row only rotates the lanes, which changes no pair,
/// and padding adds exact zeros. So neither can change a sum's bits.
inline constexpr int sum_lanes = 1024;

/// Columns are counted in `int`, with room to step past the end.
inline constexpr std::int64_t max_columns = std::int64_t{1} << 30;

inline constexpr float lowest_float = -0x1.fffffep127F;

KEEL_HD KEEL_INLINE float minus_infinity() { return bit_cast<float>(opaque(0xff800000U)); }
KEEL_HD KEEL_INLINE float quiet_nan() { return bit_cast<float>(opaque(0x7fc00000U)); }

/// x itself, as it was rounded. The host's fast-math cannot regroup sums across its bits.
KEEL_DETAIL_ANY_SPACE
template <math::Value V>
KEEL_HD KEEL_INLINE V settled(V x) {
  return V(V::arithmetic::to_floats(V::arithmetic::to_words(x.floats)));
}

/// What some columns give to each of a pass's reductions.
template <math::Value V, int Count>
struct Terms {
  V term[Count];
};

template <math::Value V, std::same_as<V>... More>
KEEL_HD KEEL_INLINE Terms<V, 1 + sizeof...(More)> terms(V first, More... more) {
  return {{first, more...}};
}

/// `Sums` sums, then `Maxima` maxima. A maximum passes over NaN and is at least `lowest_float`.
template <int Sums, int Maxima>
struct Reductions {
  static constexpr int count = Sums + Maxima;

  KEEL_HD KEEL_INLINE static float identity(int k) { return k < Sums ? 0.0F : lowest_float; }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static V combine(int k, V a, V b) {
    return k < Sums ? a + b : (math::max)(a, b);
  }

  /// Combines with the identity.
  template <math::Value V>
  KEEL_HD KEEL_INLINE static V first(int k, V x) {
    return k < Sums ? x : (math::max)(V(lowest_float), x);
  }

  /// The sign of a zero is all that still depends on the path.
  KEEL_HD KEEL_INLINE static float finish(float x) { return math::add(x, 0.0F); }
};

/// What a row may hold: elements, or the bytes of a boolean mask.
template <class T>
concept RowItem = Element<T> || std::same_as<T, std::uint8_t>;

/// A few neighbouring columns. It has `load(row)`, `store(row, value)` and `expect(array, start)`.
/// The last is a hint, given by a pass that would leave the memory idle, that a later one needs
/// those columns.
template <class P>
concept Place = math::Value<typename P::Value>;

/// A function of a `Place`.
template <class F>
concept ColumnFunction = std::is_class_v<F> && std::copy_constructible<F>;

/// Whatever works on one row: a CPU thread, a warp or a block. All its threads call together.
///
///   over(begin, end)              the same team, on those columns
///   read(row)                     a `ColumnFunction` of the row, which may be null if never called
///   reread(row, spare)            the same, for a row that serves many others
///   keep(f)                       the same for what `f` computes; one at a time
///   reduce<Sums, Maxima>(f)       reduces the `Terms` that `f` gives, for all threads
///   each(f)                       calls `f` at every `Place`
///   write(row, width, fill, f)    stores `f`, and `fill` in the rest of [0, width)
///   streams                       whether `write` passes the caches by
///   sums(row, spare), flush(sums) column sums from zero, which have `add(place, value)`
///   given(answer, f)              `f(answer)`, for a question that loops in `f` would keep asking
///   once(f)                       one thread calls `f()`, after all earlier stores
///   count(f)                      the sum of the integers `f(column)`
///   number(test, f)               `f(column, rank)`: how many earlier columns pass `test(column)`,
///                                 or -1 if this one does not
///
/// A team with room holds what `read` and `keep` give. Another fetches or computes it at each call.
/// `spare` numbers the operation's `spare_rows`, which such a team keeps outside its registers.
template <class T>
concept RowTeam = requires(T const team) {
  { team.over(0, 0) } -> std::same_as<T>;
};

/// The teams that a GPU needs for an operation, so that no other kernel is compiled.
enum class Teams : std::uint8_t { by_width, warps, blocks };

/// Does one item of work, usually a row, in `op(team, item)`.
template <class Op>
concept TeamOp = std::is_trivially_copyable_v<Op> && std::same_as<decltype(Op::teams), Teams const>;

struct RowPlan {
  std::int64_t items;
  std::int64_t width;      ///< No item reaches past this column.
  std::int64_t depth = 1;  ///< The rows in an item.
  bool keeps = false;      ///< Whether the operation calls `keep`.
  /// What it gives to `write`, if that is not where it reads and it does not call `keep`.
  std::int64_t unread_bytes = 0;
};

/// Each back end specialises it, with `run(device, op, plan)` and `on_host`.
template <class B>
struct RowLoop;

/// A row that is fetched at each use.
template <RowItem T>
struct Fetched {
  T const* row;

  template <Place P>
  KEEL_HD KEEL_INLINE typename P::Value operator()(P at) const {
    return at.load(row);
  }
};

/// Column sums that live in memory.
struct StoredSums {
  float* row;

  template <Place P>
  KEEL_HD KEEL_INLINE void add(P at, typename P::Value x) const {
    at.store(row, at.load(row) + x);
  }
};

/// The `ColumnFunction` that is the same everywhere.
struct Constant {
  float value;

  template <Place P>
  KEEL_HD KEEL_INLINE typename P::Value operator()(P /*at*/) const {
    return value;
  }
};

}  // namespace keel::detail

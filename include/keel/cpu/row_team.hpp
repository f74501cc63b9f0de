#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include <keel/cpu/fold.hpp>
#include <keel/cpu/prefetch.hpp>
#include <keel/math/rows.hpp>

namespace keel::detail {

/// A register's worth of columns.
template <InstructionSet A>
struct CpuPlace : Access<A> {
  using Access<A>::load;

  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Lanes<A> load(std::uint8_t const* flags) const {
    return Lanes<A>(A::load_bytes(flags + this->index));
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void expect(T const* row) const {
    // Whole rows sent to the first level hold up the loads of the row in hand.
    if constexpr (A::width > 1) prefetch<Cache::second>(row, this->index * size_of(dtype_of<T>));
  }
};

/// The `RowTeam` of one thread. The cache holds its row, so `read` fetches at each use.
template <InstructionSet A>
struct CpuTeam {
  float* scratch;  ///< A row's worth, for `keep`.
  int begin = 0;
  int end = 0;

  [[nodiscard]] KEEL_INLINE CpuTeam over(int first, int last) const {
    return {scratch, first, last};
  }

  template <ColumnFunction F>
  KEEL_INLINE void each(F const& f) const {
    std::int64_t i = begin;
    if constexpr (A::width > 1) {
      for (std::int64_t const last = end - A::width; i <= last; i += A::width) f(CpuPlace<A>{{i}});
    }
    for (; i < end; ++i) f(CpuPlace<Scalar>{{i}});
  }

  template <RowItem T>
  [[nodiscard]] KEEL_INLINE Fetched<T> read(T const* row) const {
    return {row};
  }

  template <ColumnFunction F>
  [[nodiscard]] KEEL_INLINE Fetched<float> keep(F const& f) const {
    cover([&](auto at) KEEL_DETAIL_INLINED { at.store(scratch, f(at)); });
    return {scratch};
  }

  /// Lanes count from `begin`, which is one of the rotations that `sum_lanes` allows.
  template <int Sums, int Maxima, ColumnFunction F>
  [[nodiscard]] KEEL_INLINE Floats<Sums + Maxima> reduce(F const& f) const {
    using R = Reductions<Sums, Maxima>;
    // A short row's first halving is done as it is read, which halves the lanes to store and fold.
    int const columns = end - begin;
    int const span =
        columns > sum_lanes
            ? sum_lanes
            : greatest(static_cast<int>(std::bit_ceil(static_cast<unsigned>(columns))) / 2, 16);
    // The extra line is `fold`'s, and keeps the arrays from lying a multiple of 4 KiB apart.
    alignas(64) float lanes[R::count][sum_lanes + 16];
    Terms<Lanes<A>, R::count> tops;  // A maximum has no order to keep, so a register serves.
    KEEL_DETAIL_UNROLL
    for (int k = Sums; k < R::count; ++k) tops.term[k] = R::identity(k);

    auto const take = [&](auto at, std::int64_t first, bool fresh) KEEL_DETAIL_INLINED {
      auto found = f(at);
      decltype(at) const lane{{at.index - first}};
      KEEL_DETAIL_UNROLL
      for (int k = 0; k < Sums; ++k)
        lane.store(lanes[k], fresh ? found.term[k] : lane.load(lanes[k]) + found.term[k]);
      KEEL_DETAIL_UNROLL
      for (int k = Sums; k < R::count; ++k)
        tops.term[k] = R::combine(k, tops.term[k], spread(found.term[k]));
    };
    int first = begin;
    if (Sums > 0 && A::width > 1 && columns >= span) {
      for (std::int64_t i = 0; i < span; i += A::width) take(CpuPlace<A>{{begin + i}}, begin, true);
      first += span;
    } else {
      for (int k = 0; k < Sums; ++k) over(0, span).set(lanes[k], 0.0F);
    }
    for (; first < end; first += span) {
      over(first, least(first + span, end)).each([&](auto at) KEEL_DETAIL_INLINED {
        take(at, first, false);
      });
    }

    Floats<R::count> result;
    KEEL_DETAIL_UNROLL
    for (int k = 0; k < R::count; ++k) {
      if (k >= Sums) Access<A>{0}.store(lanes[k], tops.term[k]);
      result.lane[k] = k < Sums ? fold<A, false>(lanes[k], least(columns, span))
                                : fold<A, true>(lanes[k], A::width);
    }
    return result;
  }

  template <Element T, ColumnFunction F>
  KEEL_INLINE void write(T* row, int width, float fill, F const& f) const {
    each([&](auto at) KEEL_DETAIL_INLINED { at.store(row, f(at)); });
    over(0, begin).set(row, fill);
    over(end, width).set(row, fill);
  }

  [[nodiscard]] KEEL_INLINE StoredSums sums(float* row) const {
    if (row != nullptr) set(row, 0.0F);
    return {row};
  }
  static void flush(StoredSums /*sums*/) {}

  /// Compiles `f` for each answer, so that its loops need not ask again.
  template <std::invocable<bool> F>
  KEEL_INLINE static void given(bool answer, F const& f) {
    answer ? f(true) : f(false);
  }

  template <std::invocable F>
  KEEL_INLINE static void once(F const& f) {
    f();
  }

  template <std::invocable<int> F>
  [[nodiscard]] std::int64_t count(F const& f) const {
    std::int64_t total = 0;
    for (int i = begin; i < end; ++i) total += f(i);
    return total;
  }

  template <std::predicate<int> Test, std::invocable<int, int> F>
  void number(Test const& test, F const& f) const {
    for (int i = begin, rank = 0; i < end; ++i) f(i, test(i) ? rank++ : -1);
  }

 private:
  template <math::Value V>
  KEEL_INLINE static Lanes<A> spread(V x) {
    if constexpr (std::same_as<V, Lanes<A>>) {
      return x;
    } else {
      return x.floats.lane[0];
    }
  }

  /// `each` for work that may be done twice: the last register steps back, so there is no tail.
  template <ColumnFunction F>
  KEEL_INLINE void cover(F const& f) const {
    if (A::width == 1 || end - begin < A::width) {
      for (std::int64_t i = begin; i < end; ++i) f(CpuPlace<Scalar>{{i}});
      return;
    }
    std::int64_t const last = end - A::width;
    for (std::int64_t i = begin; i < end; i += A::width) f(CpuPlace<A>{{least(i, last)}});
  }

  template <Element T>
  KEEL_INLINE void set(T* row, float value) const {
    cover([&](auto at) KEEL_DETAIL_INLINED { at.store(row, value); });
  }
};

}  // namespace keel::detail

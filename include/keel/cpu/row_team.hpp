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

  [[nodiscard]] KEEL_HD KEEL_INLINE Lanes<A> load(std::uint8_t const* flags) const {
    Floats<A::width> wide;
    for (int i = 0; i < A::width; ++i) wide.lane[i] = static_cast<float>(flags[this->index + i]);
    return Lanes<A>(wide);
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void expect(T const* row) const {
    if constexpr (A::width > 1) prefetch(row, this->index * size_of(dtype_of<T>));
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
      for (; i + A::width <= end; i += A::width) f(CpuPlace<A>{{i}});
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
    // A maximum has no order to keep, so a few lanes serve.
    int const columns = end - begin;
    int const span =
        columns > sum_lanes
            ? sum_lanes
            : greatest(static_cast<int>(std::bit_ceil(static_cast<unsigned>(columns))) / 2, 16);
    constexpr int max_span = 64;
    // The extra line is `fold`'s, and keeps the arrays from lying a multiple of 4 KiB apart.
    alignas(64) float lanes[R::count][sum_lanes + 16];
    for (int k = Sums; k < R::count; ++k) {
      for (Access<A> at{0}; at.index != max_span; at.index += A::width)
        at.store(lanes[k], R::identity(k));
    }
    each([&](auto at) KEEL_DETAIL_INLINED {
      auto found = f(at);
      std::int64_t const offset = at.index - begin;
      KEEL_DETAIL_UNROLL
      for (int k = 0; k < R::count; ++k) {
        decltype(at) const lane{{offset & ((k < Sums ? span : max_span) - 1)}};
        if (k < Sums && offset < span) {
          lane.store(lanes[k], found.term[k]);
        } else {
          lane.store(lanes[k], R::combine(k, lane.load(lanes[k]), found.term[k]));
        }
      }
    });
    Floats<R::count> result;
    KEEL_DETAIL_UNROLL
    for (int k = 0; k < R::count; ++k) {
      result.lane[k] = k < Sums ? fold<A, false>(lanes[k], least(columns, span))
                                : fold<A, true>(lanes[k], max_span);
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

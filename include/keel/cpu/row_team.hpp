#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cpu/fold.hpp>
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
    each([&](auto at) KEEL_DETAIL_INLINED { at.store(scratch, f(at)); });
    return {scratch};
  }

  /// Lanes count from `begin`, which is one of the rotations that `sum_lanes` allows.
  template <int Sums, int Maxima, ColumnFunction F>
  [[nodiscard]] KEEL_INLINE Floats<Sums + Maxima> reduce(F const& f) const {
    using R = Reductions<Sums, Maxima>;
    // The extra line is `fold`'s, and keeps the arrays from lying a multiple of 4 KiB apart.
    alignas(64) float lanes[R::count][sum_lanes + 16];
    each([&](auto at) KEEL_DETAIL_INLINED {
      auto found = f(at);
      std::int64_t const offset = at.index - begin;
      decltype(at) const lane{{offset & (sum_lanes - 1)}};
      KEEL_DETAIL_UNROLL
      for (int k = 0; k < R::count; ++k) {
        if (offset < sum_lanes) {
          lane.store(lanes[k], R::first(k, found.term[k]));
        } else {
          lane.store(lanes[k], R::combine(k, lane.load(lanes[k]), found.term[k]));
        }
      }
    });
    Floats<R::count> result;
    KEEL_DETAIL_UNROLL
    for (int k = 0; k < R::count; ++k) {
      int const used = least(end - begin, int{sum_lanes});
      result.lane[k] = k < Sums ? fold<A, false>(lanes[k], used) : fold<A, true>(lanes[k], used);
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
  template <Element T>
  KEEL_INLINE void set(T* row, float value) const {
    each([&](auto at) KEEL_DETAIL_INLINED { at.store(row, value); });
  }
};

}  // namespace keel::detail

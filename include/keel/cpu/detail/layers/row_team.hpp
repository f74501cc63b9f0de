#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include <keel/cpu/detail/layers/stream_copy.hpp>
#include <keel/cpu/detail/simd/fold.hpp>
#include <keel/cpu/detail/simd/prefetch.hpp>
#include <keel/math/detail/layers/rows.hpp>

namespace keel::detail {

/// A register's worth of columns.
template <InstructionSet A>
struct CpuPlace : Access<A> {
  using Access<A>::load;

  /// Where a pass that went straight along the row would be now. Memory is quickest in that order.
  std::int64_t progress = this->index;

  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Lanes<A> load(std::uint8_t const* flags) const {
    return Lanes<A>(A::load_bytes(flags + this->index));
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void expect(T const* array, std::int64_t row_start) const {
    // Whole rows sent to the first level hold up the loads of the row in hand.
    if constexpr (A::width > 1)
      prefetch<Cache::second>(array, (row_start + progress) * size_of(dtype_of<T>));
  }
};

/// The `RowTeam` of one thread. The cache holds its row, so `read` fetches at each use.
template <InstructionSet A>
struct CpuTeam {
  float* scratch;  ///< A row's worth, for `keep` or else for a row that `write` streams.
  bool streams;
  int begin = 0;
  int end = 0;

  [[nodiscard]] KEEL_INLINE CpuTeam over(int first, int last) const {
    return {scratch, streams, first, last};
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

  template <Element T>
  [[nodiscard]] KEEL_INLINE Fetched<T> reread(T const* row, int /*spare*/) const {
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
    using Lot = Terms<Lanes<A>, R::count>;
    constexpr int width = A::width;
    // The extra line keeps the arrays from lying a multiple of 4 KiB apart.
    alignas(64) float lanes[R::count][sum_lanes + 16];
    Lot tops;  // A maximum has no order to keep, so a register serves.
    KEEL_DETAIL_UNROLL
    for (int k = Sums; k < R::count; ++k) tops.term[k] = R::identity(k);

    auto const take = [&](auto at) KEEL_DETAIL_INLINED {
      auto found = f(at);
      KEEL_DETAIL_UNROLL
      for (int k = Sums; k < R::count; ++k)
        tops.term[k] = R::combine(k, tops.term[k], spread(found.term[k]));
      return found;
    };
    auto const add_at = [&](auto at, std::int64_t index) KEEL_DETAIL_INLINED {
      auto found = take(at);
      decltype(at) const lane{{index}};
      KEEL_DETAIL_UNROLL
      for (int k = 0; k < Sums; ++k) lane.store(lanes[k], lane.load(lanes[k]) + found.term[k]);
    };

    int const columns = end - begin;
    int const size =
        greatest(static_cast<int>(std::bit_ceil(static_cast<unsigned>(columns))), width);
    int span = least(size, int{sum_lanes});
    if (Sums > 0 && width > 1 && size >= 4 * width && size <= sum_lanes) {
      // The first two halvings are done as the row is read, so only a quarter of its lanes go
      // through memory. Every lane has a column in each of the first two quarters.
      span = size / 4;
      int const whole = columns & -width;
      int const ragged = whole < columns ? whole & (span - 1) : -1;
      std::int64_t progress = begin - width;
      for (Access<A> lane{0}; lane.index != span; lane.index += width) {
        auto const quarter = [&](std::int64_t which) KEEL_DETAIL_INLINED {
          return take(CpuPlace<A>{{begin + lane.index + which * span}, progress += width});
        };
        Lot even = quarter(0);
        Lot odd = quarter(1);
        if (lane.index < whole - 2 * span) add_to<Sums>(even, quarter(2));
        if (lane.index < whole - 3 * span) add_to<Sums>(odd, quarter(3));
        KEEL_DETAIL_UNROLL
        for (int k = 0; k < Sums; ++k) {
          if (lane.index == ragged) [[unlikely]] {
            Access<A>{span}.store(lanes[k], even.term[k]);
            Access<A>{span + width}.store(lanes[k], odd.term[k]);
          }
          lane.store(lanes[k], even.term[k] + odd.term[k]);
        }
      }
      if (ragged >= 0) {
        // The columns of a register that is part full join their quarter before the halving.
        int const to = span + (whole < 3 * span ? 0 : width) - whole;
        for (int i = whole; i < columns; ++i) add_at(CpuPlace<Scalar>{{begin + i}}, to + i);
        for (int k = 0; k < Sums; ++k) {
          Access<A> const even{span};
          Access<A>{ragged}.store(lanes[k], even.load(lanes[k]) + even.load(lanes[k] + width));
        }
      }
    } else {
      for (int k = 0; k < Sums; ++k) over(0, span).set(lanes[k], 0.0F);
      for (int first = begin; first < end; first += span) {
        over(first, least(first + span, end)).each([&](auto at) KEEL_DETAIL_INLINED {
          add_at(at, at.index - first);
        });
      }
    }

    Floats<R::count> result;
    KEEL_DETAIL_UNROLL
    for (int k = 0; k < R::count; ++k) {
      result.lane[k] =
          k < Sums ? fold<A>(lanes[k], span) : fold_register<Sums, Maxima>(k, tops.term[k]);
    }
    return result;
  }

  template <Element T, ColumnFunction F>
  KEEL_INLINE void write(T* row, int width, float fill, F const& f) const {
    T* const out = streams ? reinterpret_cast<T*>(scratch) : row;
    each([&](auto at) KEEL_DETAIL_INLINED { at.store(out, f(at)); });
    over(0, begin).set(out, fill);
    over(end, width).set(out, fill);
    if (streams) stream_copy(row, out, static_cast<std::size_t>(width) * sizeof(T));
  }

  [[nodiscard]] KEEL_INLINE StoredSums sums(float* row, int /*spare*/) const {
    set(row, 0.0F);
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
  template <int Sums, int Count>
  KEEL_INLINE static void add_to(Terms<Lanes<A>, Count>& sums, Terms<Lanes<A>, Count> more) {
    KEEL_DETAIL_UNROLL
    for (int k = 0; k < Sums; ++k) sums.term[k] += more.term[k];
  }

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

#pragma once

#include <cstdint>

#include <keel/cpu/detail/simd/prefetch.hpp>
#include <keel/math/detail/casts/plan.hpp>

namespace keel::detail {

/// A rectangle of a matrix. It starts at the start of a block.
struct Patch {
  std::int64_t row;
  std::int64_t col;
  MatrixShape shape;

  [[nodiscard]] Patch transposed() const { return {col, row, shape.transposed()}; }
};

/// Where a patch's first item lies, and how many items later its next row starts.
template <class T>
struct Strided {
  T* first;
  std::int64_t stride;

  [[nodiscard]] KEEL_INLINE T* row(std::int64_t index) const { return first + index * stride; }
};

template <class T>
Strided<T> part_of(T* matrix, std::int64_t stride, std::int64_t row, std::int64_t col) {
  return {matrix + row * stride + col, stride};
}

/// How far down a patch prefetches, where its rows are apart in memory.
inline constexpr std::int64_t rows_ahead = 8;

/// Into the second-level cache, because rows a power of two apart share one set of the first.
KEEL_INLINE void prefetch_row(void const* row, std::int64_t bytes_ahead, std::int64_t bytes) {
  for (std::int64_t at = 0; at < bytes; at += 64) prefetch<Cache::second>(row, bytes_ahead + at);
}

/// A row is cast in runs of up to this many elements, which stay in the first-level cache.
inline constexpr int longest_run = 1024;

/// Runs are whole multiples of this, and so of registers, even once fp4 is packed. What is left of
/// a row goes through a copy that is padded with zeros.
template <Scaling S>
inline constexpr int run_granule = greatest(S::block, 32);

template <Scaling S>
KEEL_INLINE int run_length(std::int64_t left) {
  auto const length = static_cast<int>(least<std::int64_t>(left, longest_run));
  return length < run_granule<S> ? length : length / run_granule<S> * run_granule<S>;
}

/// The bits of the largest finite magnitude.
template <InstructionSet A, Element T>
KEEL_INLINE std::uint32_t finite_amax(T const* from, std::int64_t count) {
  constexpr std::int64_t step = 2 * A::width;
  std::uint32_t amax = 0;
  for (std::int64_t begin = 0; begin < count; begin += longest_run) {
    std::int64_t const end = least(begin + longest_run, count);
    std::int64_t at = begin;
    Bits<A> tops(0U);
    for (; at + step <= end; at += step) {
      prefetch(from + at, read_ahead_bytes);
      if constexpr (step * sizeof(T) > 64) prefetch(from + at, read_ahead_bytes + 64);
      Bits<A> const first(math::abs(Access<A>{at}.load(from)));
      tops = tops.at_least(first.at_least(Bits<A>(math::abs(Access<A>{at + A::width}.load(from)))));
    }
    std::uint32_t const top = A::largest_word(tops.words);
    if (top < infinity_bits) {
      amax = greatest(amax, top);
    } else {
      at = begin;
    }
    for (; at < end; ++at) {
      std::uint32_t const size = opaque(load_bits(from + at)) & magnitude_mask;
      if (size < infinity_bits) amax = greatest(amax, size);
    }
  }
  return amax;
}

/// Finds `finite_amax` of each of some rows.
template <Element T>
struct AmaxTask {
  Strided<T const> from;
  MatrixShape shape;
  std::uint32_t* amaxes;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    for (std::int64_t row = 0; row < shape.rows; ++row)
      amaxes[row] = finite_amax<A>(from.row(row), shape.cols);
  }
};

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <keel/cpu/detail/simd/prefetch.hpp>
#include <keel/math/detail/step/stats.hpp>

namespace keel::detail {

template <Element T>
[[gnu::noinline]] ChunkStats careful_stats(T const* chunk, int count) {
  ChunkStats columns[careful_columns];
  for (int i = 0; i < count; ++i) add_carefully(columns[i % careful_columns], chunk, i);
  for (std::ptrdiff_t left = careful_columns / 2; left > 0; left /= 2) {
    for (std::ptrdiff_t i = 0; i < left; ++i) {
      columns[i] = merge_columns(columns[2 * i], columns[2 * i + 1]);
    }
  }
  return columns[0];
}

/// The column sums and the peak of one chunk, in the order that math/detail/step/stats.hpp lays
/// down.
template <InstructionSet A, Element T>
class Columns {
 public:
  KEEL_INLINE Columns() {
    // A product, or g++ clears them with a string instruction, which is slow to start.
    V const zero = A::mul(A::splat(0), A::splat(0));
    for (V& sum : sums_) sum = zero;
  }

  /// Four lines at a time, because the sums do not all fit in registers.
  KEEL_INLINE void add_four_lines(T const* data) {
    for (std::ptrdiff_t column = 0; column < vectors; column += 2) {
      add_pair<4>(data + column * A::width, column);
      // Memory further on, in order: the stride here hides from hardware prefetchers.
      constexpr std::ptrdiff_t share = 4 * std::ptrdiff_t{line_bytes / vectors};
      KEEL_DETAIL_UNROLL
      for (std::ptrdiff_t at = 0; at < 2 * share; at += 64)
        prefetch(data, read_ahead_bytes + column * share + at);
    }
  }

  /// Any number of elements, from the start of a line.
  KEEL_INLINE void add_rest(T const* data, std::ptrdiff_t count) {
    constexpr std::ptrdiff_t pair = 2 * std::ptrdiff_t{A::width};
    std::ptrdiff_t done = 0;
    for (; done + pair <= count; done += pair) {
      prefetch(data + done, read_ahead_bytes);
      add_pair<1>(data + done, done / A::width & (vectors - 1));
    }
    if (done == count) return;
    T padded[pair];
    std::memset(padded, 0, sizeof padded);
    std::memcpy(padded, data + done,
                static_cast<std::size_t>((count - done) & (pair - 1)) * sizeof(T));
    add_pair<1>(padded, done / A::width & (vectors - 1));
  }

  KEEL_INLINE ChunkStats finish() {
    for (std::ptrdiff_t i = 0; i < vectors / 2; ++i) {
      V const first = sums_[2 * i];
      V const second = sums_[2 * i + 1];
      sums_[i] = splits ? A::add(first, second) : A::pair_sums(first, second);
    }
    for (std::ptrdiff_t left = vectors / 4; left > 0; left /= 2) {
      for (std::ptrdiff_t i = 0; i < left; ++i)
        sums_[i] = A::pair_sums(sums_[2 * i], sums_[2 * i + 1]);
    }
    V sum = A::load(sums_[0].lane);
    KEEL_DETAIL_UNROLL
    for (int left = A::width / 2; left > 0; left /= 2) sum = A::pair_sums(sum, sum);
    std::uint32_t peak = 0;
    auto const peaks = A::to_words(peak_);
    for (std::uint32_t const bits : peaks.lane) peak = greatest(peak, bits);
    return {sum.lane[0], peak};
  }

 private:
  using V = typename A::V;
  static constexpr int vectors = line_elements<T> / A::width;

  /// Whether two registers hold even and odd columns, which bf16 widens to in one step each.
  static constexpr bool splits = std::same_as<T, bfloat16> && A::width > 1;

  struct Two {
    V first;
    V second;
  };

  KEEL_INLINE static Two load_two(T const* from) {
    if constexpr (splits) {
      auto words = A::to_words(A::load(reinterpret_cast<float const*>(from)));
      return {A::to_floats(A::shift_left(words, 16)),
              A::to_floats(A::bit_and(words, A::splat_word(0x7fff0000U)))};
    } else {
      return {A::load(from), A::load(from + A::width)};
    }
  }

  /// Adds two registers' columns, of `Lines` lines.
  template <int Lines>
  KEEL_INLINE void add_pair(T const* from, std::ptrdiff_t column) {
    V first = sums_[column];
    V second = sums_[column + 1];
    KEEL_DETAIL_UNROLL
    for (std::ptrdiff_t line = 0; line < Lines; ++line) {
      auto [x, y] = load_two(from + line * line_elements<T>);
      first = A::fma(x, x, first);
      second = A::fma(y, y, second);
      // An odd column has already lost its sign.
      peak_ = splits ? A::peak(peak_, A::peak(y, x)) : A::peak(A::peak(peak_, x), y);
    }
    sums_[column] = first;
    sums_[column + 1] = second;
  }

  alignas(64) V sums_[vectors];
  V peak_ = A::splat(0);
};

/// Statistics of the chunks in elements [begin, end) of a segment.
template <Element T>
struct StatsTask {
  Segment const& segment;
  std::int64_t begin;
  std::int64_t end;
  ChunkStats* chunks;
  GradRecord& record;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    for (std::int64_t offset = begin; offset < end; offset += chunk_size) {
      ChunkStats stats;
      if (segment.grads != nullptr) {
        stats = chunk_stats<A>(static_cast<T const*>(segment.grads) + offset,
                               static_cast<int>(least(chunk_size, end - offset)));
        record.add(stats, segment, offset);
      }
      if (chunks != nullptr) chunks[segment.first_chunk + offset / chunk_size] = stats;
    }
  }

 private:
  template <InstructionSet A>
  KEEL_INLINE static ChunkStats chunk_stats(T const* chunk, int count) {
    [[maybe_unused]] constexpr int line = line_elements<T>;
    Columns<A, T> columns;
    int done = 0;
    if constexpr (A::width > 1) {
      for (; done + 4 * line <= count; done += 4 * line) columns.add_four_lines(chunk + done);
    }
    columns.add_rest(chunk + done, count - done);
    ChunkStats const stats = columns.finish();
    return fits_fp32(stats.peak) ? stats : careful_stats(chunk, count);
  }
};

}  // namespace keel::detail

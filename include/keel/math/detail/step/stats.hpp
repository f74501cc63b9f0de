#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <keel/core/detail/memory.hpp>
#include <keel/core/detail/record.hpp>
#include <keel/core/report.hpp>
#include <keel/math/scalar.hpp>

// The order of a chunk's sum of squares, which every back end follows so that all give one norm.
//
// A chunk is read as lines of 512 bytes. Each column adds its squares in line order, with fma, in
// fp32. The columns are then added as a balanced tree, neighbours first.
//
// If the chunk's peak shows that fp32 was not enough, or that a value is not finite, the chunk is
// read again, from cache, as 32 columns in fp64, which are added in the same kind of tree.
namespace keel::detail {

inline constexpr int line_bytes = 512;
inline constexpr int careful_columns = 32;

template <Element T>
inline constexpr int line_elements = line_bytes / static_cast<int>(sizeof(T));

/// Whether squares summed in fp32 are sound, given the chunk's largest magnitude. Below 2^56 a
/// chunk cannot overflow, and above 2^-40 whatever underflows is less than 2^-34 of the sum.
KEEL_HD constexpr bool fits_fp32(std::uint32_t peak) {
  return peak == 0 || (peak >= ((127U - 40) << 23) && peak < ((127U + 56) << 23));
}

/// Adds the element at `index` to its column of the careful pass.
template <Element T>
KEEL_HD KEEL_INLINE void add_carefully(ChunkStats& column, T const* chunk, int index) {
  std::uint32_t const bits = opaque(load_bits(chunk + index)) & magnitude_mask;
  if (bits >= infinity_bits) {
    auto const fault = static_cast<std::uint16_t>(2 * index + (bits > infinity_bits ? 1 : 0));
    column.first_fault = least(column.first_fault, fault);
    ++column.non_finite;
  } else {
    double const value = magnitude_value(bits);
    column.squares += value * value;  // The product is exact, so contraction cannot change it.
    column.peak = greatest(column.peak, bits);
  }
}

KEEL_HD KEEL_INLINE ChunkStats merge_columns(ChunkStats a, ChunkStats b) {
  return {a.squares + b.squares, greatest(a.peak, b.peak),
          static_cast<std::uint16_t>(a.non_finite + b.non_finite),
          least(a.first_fault, b.first_fault)};
}

KEEL_HD inline double norm_of(GradRecord const& record) {
  if (record.first_fault) return non_finite_double(record.first_fault.is_nan());
  return math::sqrt(record.squares.value());
}

/// `origin` is the position from which the first non-finite index counts.
inline GradStats summarise(GradRecord const& record, std::int64_t origin = 0) {
  return {norm_of(record), record.max_abs(), static_cast<std::int64_t>(record.non_finite),
          record.first_fault ? record.first_fault.position() - origin : -1};
}

/// One segment's record, from the chunk statistics of its whole table.
inline GradRecord segment_record(Segment const& segment, std::span<ChunkStats const> chunks) {
  GradRecord record{};
  for (std::int64_t i = 0; i * chunk_size < segment.count; ++i) {
    record.add(chunks[static_cast<std::size_t>(segment.first_chunk + i)], segment, i * chunk_size);
  }
  return record;
}

/// The same from chunks in a back end's memory, for a replica too. Waits.
template <Memory M>
GradRecord fetch_record(M const& memory, Segment segment, ChunkStats const* chunks) {
  auto const own = fetch(memory, chunks + segment.first_chunk, ceil_div(segment.count, chunk_size));
  segment.first_chunk = 0;
  segment.in_norm = true;
  return segment_record(segment, own);
}

}  // namespace keel::detail

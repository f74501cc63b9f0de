#pragma once

#include <cstdint>

#include <keel/core/detail/exact_sum.hpp>
#include <keel/core/table.hpp>

namespace keel::detail {

/// The place of a non-finite value, packed so that the largest word is the earliest place and zero
/// is none.
struct Fault {
  std::uint64_t word;

  KEEL_HD static Fault at(std::int64_t position, bool nan) {
    return {~((static_cast<std::uint64_t>(position) << 1) | (nan ? 1U : 0U))};
  }
  KEEL_HD explicit operator bool() const { return word != 0; }
  [[nodiscard]] KEEL_HD std::int64_t position() const {
    return static_cast<std::int64_t>(~word >> 1);
  }
  [[nodiscard]] KEEL_HD bool is_nan() const { return (~word & 1U) != 0; }
};

/// The highest key so far and the lowest micro-batch that has it, packed so that the largest word
/// leads and zero is none.
struct Leader {
  std::uint64_t word;

  KEEL_HD KEEL_INLINE void offer(std::uint32_t key, std::int64_t batch) {
    word = greatest(word, std::uint64_t{key} << 32 | ~static_cast<std::uint32_t>(batch));
  }
  [[nodiscard]] KEEL_HD std::uint32_t key() const { return static_cast<std::uint32_t>(word >> 32); }
  [[nodiscard]] KEEL_HD std::int64_t batch() const {
    return word != 0 ? std::int64_t{~static_cast<std::uint32_t>(word)} : -1;
  }
};

/// What one chunk of gradients holds. Sum and peak cover its finite values.
struct alignas(16) ChunkStats {
  static constexpr std::uint16_t no_fault = 0xffff;

  double squares = 0;
  std::uint32_t peak = 0;  ///< The largest magnitude, as the bits of a float.
  std::uint16_t non_finite = 0;
  std::uint16_t first_fault = no_fault;  ///< Twice the index, plus 1 for a NaN.
};

/// Statistics of any set of chunks. Every field merges exactly, so neither threads, blocks nor
/// ranks leave a trace in it. All-zero bytes are the empty record.
struct GradRecord {
  static constexpr int formats = 3;

  ExactSum squares;
  std::uint64_t non_finite;
  Fault first_fault;
  std::uint64_t peaks[formats];  ///< By `DType`: magnitude bits above the inverted tensor number.

  /// Adds the chunk that starts `offset` elements into `segment`.
  KEEL_DETAIL_ANY_SPACE
  template <Combine C = PlainCombine>
  KEEL_HD KEEL_INLINE void add(ChunkStats chunk, Segment const& segment, std::int64_t offset) {
    if (segment.in_norm) squares.add<C>(chunk.squares);
    C::maximum(peaks[static_cast<int>(segment.source_type)],
               (std::uint64_t{chunk.peak} << 32) | ~static_cast<std::uint32_t>(segment.tensor));
    if (chunk.non_finite == 0) return;
    C::add(non_finite, chunk.non_finite);
    std::int64_t const position = segment.origin + offset + chunk.first_fault / 2;
    C::maximum(first_fault.word, Fault::at(position, chunk.first_fault % 2 != 0).word);
  }

  /// The number of independent parts that `merge_part` takes.
  static constexpr int parts = ExactSum::digit_count + formats + 1;

  KEEL_DETAIL_ANY_SPACE
  template <Combine C = PlainCombine>
  KEEL_HD KEEL_INLINE void merge_part(GradRecord const& other, int part) {
    if (part < ExactSum::digit_count) {
      C::add(squares.digits[part], other.squares.digits[part]);
    } else if (int const format = part - ExactSum::digit_count; format < formats) {
      C::maximum(peaks[format], other.peaks[format]);
    } else {
      C::add(non_finite, other.non_finite);
      C::maximum(first_fault.word, other.first_fault.word);
    }
  }

  KEEL_HD void merge(GradRecord const& other) {
    for (int part = 0; part < parts; ++part) merge_part(other, part);
  }

  [[nodiscard]] KEEL_HD double max_abs() const {
    return magnitude_value(static_cast<std::uint32_t>(peak() >> 32));
  }

  /// The first tensor that holds `max_abs()`.
  [[nodiscard]] KEEL_HD std::int32_t peak_tensor() const {
    return static_cast<std::int32_t>(~static_cast<std::uint32_t>(peak()));
  }

  /// Whether the gradients of some format, divided by `weight`, are all below its normal range. All
  /// zero counts for fp16 alone, and only beside other gradients that are not.
  [[nodiscard]] KEEL_HD bool underflows(double weight) const {
    for (int format = 0; format < formats; ++format) {
      auto const dtype = static_cast<DType>(format);
      double const top = magnitude_value(static_cast<std::uint32_t>(peaks[format] >> 32));
      bool const vanished = dtype == DType::f16 && peaks[format] != 0 && max_abs() > 0;
      if ((top > 0 || vanished) && top < magnitude_value(smallest_normal_bits(dtype)) * weight)
        return true;
    }
    return false;
  }

  [[nodiscard]] KEEL_HD std::uint64_t peak() const {
    return greatest(peaks[0], greatest(peaks[1], peaks[2]));
  }
};

/// What an elementwise pass counts: what an update could not store as computed, what the pieces of
/// a sum held, or a hash. All-zero bytes are the empty summary.
struct ElementSummary {
  std::uint64_t saturated;
  std::uint64_t rejected;
  Fault first_rejected;
  std::uint64_t checksum;
  Leader peak;

  [[nodiscard]] KEEL_HD bool empty() const {
    return (saturated | rejected | checksum | peak.word) == 0;
  }

  KEEL_HD KEEL_INLINE void reject(std::int64_t position) {
    ++rejected;
    first_rejected.word = greatest(first_rejected.word, Fault::at(position, false).word);
  }

  KEEL_DETAIL_ANY_SPACE
  template <Combine C = PlainCombine>
  KEEL_HD KEEL_INLINE void merge(ElementSummary const& other) {
    C::add(saturated, other.saturated);
    C::add(rejected, other.rejected);
    C::add(checksum, other.checksum);
    C::maximum(first_rejected.word, other.first_rejected.word);
    C::maximum(peak.word, other.peak.word);
  }
};

}  // namespace keel::detail

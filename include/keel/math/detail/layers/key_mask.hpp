#pragma once

#include <cstdint>

#include <keel/math/detail/layers/rows.hpp>

namespace keel::detail {

/// Of numbers that are not negative. Many processors divide 32 bits several times as fast as 64.
KEEL_HD KEEL_INLINE std::int64_t quotient(std::int64_t a, std::int64_t b) {
  if ((a | b) >> 32 != 0) return a / b;
  return static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b);
}

/// The keys that one query may see: those in [begin, end) whose flag, if there are any, is set.
struct KeptKeys {
  int begin;
  int end;
  std::uint8_t const* flags;
  bool valid;  ///< False, with nothing kept, if a padding count is negative.
};

/// A `Mask` that has been checked against a shape.
struct KeyMask {
  std::int64_t heads = 1;
  std::int64_t queries = 1;
  int keys = 0;
  bool causal = false;
  std::int32_t const* left = nullptr;
  std::int32_t const* right = nullptr;
  std::uint8_t const* flags = nullptr;
  std::int64_t batch_stride = 0;  ///< Of `flags`. A stride is 0 where they are broadcast.
  std::int64_t head_stride = 0;
  std::int64_t query_stride = 0;

  [[nodiscard]] KEEL_HD KEEL_INLINE KeptKeys of_row(std::int64_t row) const {
    std::int64_t const matrix = quotient(row, queries);
    std::int64_t const query = row - matrix * queries;
    std::int64_t const sample = quotient(matrix, heads);
    int const leading = left != nullptr ? left[sample] : 0;
    int const trailing = right != nullptr ? right[sample] : 0;
    if (leading < 0 || trailing < 0) return {0, 0, nullptr, false};
    int const future = causal ? static_cast<int>(queries - 1 - query) : 0;
    int const end = greatest(keys - greatest(trailing, future), 0);
    std::int64_t const offset =
        sample * batch_stride + (matrix - sample * heads) * head_stride + query * query_stride;
    return {least(leading, end), end, flags != nullptr ? flags + offset : nullptr, true};
  }
};

}  // namespace keel::detail

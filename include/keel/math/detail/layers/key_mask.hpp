#pragma once

#include <cstdint>

#include <keel/math/detail/layers/documents.hpp>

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
  bool valid;  ///< False, with nothing kept, if a padding count or an offset is wrong.
};

/// The most keys that a query may see on each side of its own.
struct Reach {
  static constexpr int unlimited = max_columns - 1;

  int behind = unlimited;
  int ahead = unlimited;
};

/// A `Mask` that has been checked against a shape.
struct KeyMask {
  std::int64_t heads = 1;
  std::int64_t queries = 1;
  int keys = 0;
  bool causal = false;
  bool local = false;  ///< Whether there is a `window` or `documents`.
  Reach window = {};
  DocumentOffsets documents = {};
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
    int begin = leading;
    int end = greatest(keys - greatest(trailing, future), 0);
    if (local) {
      int const own = keys - static_cast<int>(queries - query);
      Document const document = documents.around(sample, own, keys);
      if (!document.valid) return {0, 0, nullptr, false};
      begin = greatest(begin, greatest(document.begin, own - window.behind));
      end = least(end, least(document.end, own + 1 + window.ahead));
    }
    std::int64_t const offset =
        sample * batch_stride + (matrix - sample * heads) * head_stride + query * query_stride;
    return {least(begin, end), end, flags != nullptr ? flags + offset : nullptr, true};
  }
};

}  // namespace keel::detail

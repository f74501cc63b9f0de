#pragma once

#include <cstdint>

#include <keel/math/detail/layers/rows.hpp>

namespace keel::detail {

/// The positions of one sample that a document holds.
struct Document {
  int begin;
  int end;
  bool valid;  ///< False if the offsets that should divide these positions are wrong.
};

/// Where packed documents start, counting through all samples, and where the last one ends.
struct DocumentOffsets {
  std::int32_t const* offsets = nullptr;  ///< Null if each sample is one document.
  int count = 0;                          ///< Of documents.
  int tokens = 0;                         ///< In all samples.

  /// The document at `position` of a sample with `length` positions. It always holds `position`.
  ///
  /// Each probe is held against the bounds so far. Disorder that could move a boundary so shows to
  /// some position, with no pass to look for it.
  [[nodiscard]] KEEL_HD KEEL_INLINE Document around(std::int64_t sample, int position,
                                                    int length) const {
    if (offsets == nullptr) return {0, length, true};
    int const first = static_cast<int>(sample) * length;
    int begin = 0;
    int end = tokens;
    bool valid = offsets[0] == begin && offsets[count] == end;
    for (int low = 0, high = count; valid && high - low > 1;) {
      int const middle = low + (high - low) / 2;
      int const offset = offsets[middle];
      if (offset < begin || offset > end) {
        valid = false;
      } else if (offset <= first + position) {
        low = middle;
        begin = offset;
      } else {
        high = middle;
        end = offset;
      }
    }
    return {greatest(begin - first, 0), least(end - first, length), valid};
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/math/detail/layers/key_mask.hpp>

namespace keel::detail {

/// Numbers the kept keys of each document, and stores the numbers of the last `queries` keys.
struct PositionIds {
  static constexpr Teams teams = Teams::blocks;

  std::int32_t* positions;
  KeyMask mask;  ///< With one row a sample, and not `local`.
  int queries;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& team, std::int64_t sample) const {
    KeptKeys const kept = mask.of_row(sample);
    int const first = mask.keys - queries;
    std::int32_t* const row = positions + sample * queries;
    for (int next = first; next < mask.keys;) {
      Document const document = mask.documents.around(sample, next, mask.keys);
      auto const is_kept = [&](int key) {
        return document.valid && key >= kept.begin && key < kept.end &&
               (kept.flags == nullptr || kept.flags[key] != 0);
      };
      team.over(document.begin, document.end).number(is_kept, [&](int key, int rank) {
        if (key >= first) row[key - first] = greatest(rank, 0);
      });
      next = document.end;
    }
  }
};

}  // namespace keel::detail

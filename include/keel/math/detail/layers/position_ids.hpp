#pragma once

#include <cstdint>

#include <keel/math/detail/layers/key_mask.hpp>

namespace keel::detail {

/// Numbers the kept keys of each sample, and stores the numbers of the last `queries` keys.
struct PositionIds {
  static constexpr Teams teams = Teams::blocks;

  std::int32_t* positions;
  KeyMask mask;  ///< With one row a sample.
  int queries;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& team, std::int64_t sample) const {
    KeptKeys const kept = mask.of_row(sample);
    int const first = mask.keys - queries;
    std::int32_t* const row = positions + sample * queries;
    auto const is_kept = [&](int key) {
      return key >= kept.begin && key < kept.end && (kept.flags == nullptr || kept.flags[key] != 0);
    };
    team.over(0, mask.keys).number(is_kept, [&](int key, int rank) {
      if (key >= first) row[key - first] = greatest(rank, 0);
    });
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/core/detail/bits.hpp>
#include <keel/core/table.hpp>
#include <keel/cuda/detail/tuning.cuh>

namespace keel::detail {

/// The elements that a warp holds at once.
inline constexpr int tile_size = 256;

/// How a table's chunks are dealt to warps.
///
/// 2^split warps share a chunk and take its tiles in turn, so a short chunk is shared as evenly as
/// a whole one. Each warp starts by reading its tensor's settings, which costs about as much as
/// half a tile. So whole waves take parts as large as fill the device, and only the chunks that
/// are left after them are cut finer.
struct Partition {
  std::int64_t size;    ///< Of all parts, one for each warp.
  std::int64_t coarse;  ///< The parts in whole waves.
  int coarse_split;
  int fine_split;

  /// The tiles that start at `first`, `first + stride` and so on in a chunk.
  struct Part {
    std::int64_t chunk;
    int first;
    int stride;
  };

  static Partition of(std::int64_t chunks, std::int64_t elements, int sm_count,
                      ElementwiseTuning const& tuning) {
    std::int64_t const wave = std::int64_t{sm_count} * tuning.warps_per_sm;
    int split = 0;
    auto const cut_for = [&](std::int64_t warps) {
      // Past a tile for each warp of the mean chunk, more warps would find nothing to do.
      while ((chunks << split) * tile_size < elements &&
             (chunks << split < warps || chunk_size >> split > tuning.most_tiles * tile_size))
        ++split;
      return split;
    };
    int const coarse = cut_for(wave);
    int const fine = cut_for(wave * tuning.tail_ratio);
    std::int64_t const early = ((chunks << coarse) / wave * wave) >> coarse;
    return {(early << coarse) + ((chunks - early) << fine), early << coarse, coarse, fine};
  }

  KEEL_HD KEEL_INLINE Part operator[](std::int64_t index) const {
    bool const late = index >= coarse;
    int const split = late ? fine_split : coarse_split;
    std::int64_t const place = late ? index - coarse : index;
    return {(late ? coarse >> coarse_split : 0) + (place >> split),
            (static_cast<int>(place) & ((1 << split) - 1)) * tile_size, tile_size << split};
  }
};

}  // namespace keel::detail

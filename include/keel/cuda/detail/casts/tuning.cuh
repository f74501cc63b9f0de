#pragma once

#include <cstdint>

#include <keel/cuda/detail/launch.cuh>
#include <keel/cuda/detail/tuning.cuh>

// How casts are launched. No result depends on any of it.
namespace keel::detail {

struct CastTuning {
  /// The blocks that must fit an SM, which caps the registers. Each has a whole tile's loads in
  /// flight: 32 KB of 16-bit values, or 64 KB of fp32.
  static constexpr int resident_narrow = 3;
  static constexpr int resident_wide = 2;
  /// Past this many blocks for each SM the grid stops growing, as each ends with atomics.
  /// `Cuda::max_blocks` lowers it, which is how bench/cuda/casts.cu tries others.
  static constexpr int most_tile_blocks = 32;
  static constexpr int most_row_blocks = 64;
  /// A thread's loads are neighbours, which meet in the first-level cache. A product reads the
  /// codes next.
  static constexpr CacheHint loads = CacheHint::normal;
  static constexpr CacheHint stores = CacheHint::normal;

  static std::int64_t grid(LaunchTarget const& target, std::int64_t items, int most_per_sm) {
    std::int64_t const most = target.capped(std::int64_t{target.sm_count} * most_per_sm);
    return ceil_div(items, ceil_div(items, most));  // So that all blocks get as much.
  }
};

}  // namespace keel::detail

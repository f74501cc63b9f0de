#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/config.hpp>

// How the step's kernels are launched on each architecture. No result depends on any of it.
//
// Fields marked "compiled" follow the architecture that a kernel is built for, and the others the
// device that it runs on.
namespace keel::detail {

/// `__launch_bounds__(half_of_sm(warps), 2)` caps the registers so that `warps` fit an SM, in
/// blocks of any size up to half of them.
KEEL_HD constexpr int half_of_sm(int warps) { return warps * 16; }

enum class CacheHint : std::uint8_t {
  normal,     ///< Kept at every level.
  l2_only,    ///< Passes the first level by.
  streaming,  ///< The first to be evicted.
};

struct StatsTuning {
  int threads;          ///< Up to 256.
  int warps_per_sm;     ///< Compiled. The warps that must fit an SM, which caps the registers.
  int loads_in_flight;  ///< Compiled. Of 16 bytes each, for one thread.
  CacheHint loads;      ///< Compiled.
  int most_waves;       ///< Past this the grid stops growing, as each block ends with atomics.
  bool share_chunks;    ///< Whether a block's warps share a chunk while chunks are too few.
};

struct ElementwiseTuning {
  int threads;       ///< Up to 256.
  int warps_per_sm;  ///< Compiled.
  CacheHint loads;   ///< Compiled.
  CacheHint stores;  ///< Compiled.
  int most_tiles;    ///< For one warp: a power of two, up to a chunk's 16.
  int tail_ratio;    ///< The last warps are at least this many times shorter than the kernel.
};

struct Tuning {
  int architecture;  ///< As in `sm_90`. A row also serves later ones that have none.
  StatsTuning statistics;
  ElementwiseTuning update;
};

KEEL_HD constexpr Tuning tuning_for(int architecture) {
  using enum CacheHint;
  // `scripts/gpu-check tune` prints a row for this table. These are reasoned, not timed:
  // - The update reads the gradients again, so statistics leave them in the cache. Nothing that the
  //   update touches is needed before the model has run, so it streams.
  // - A last wave that is nearly empty then costs under a tenth of the update.
  constexpr Tuning rows[] = {
      {70, {128, 32, 4, normal, 8, true}, {128, 20, streaming, streaming, 16, 10}},
      {80, {128, 40, 4, normal, 6, true}, {128, 20, streaming, streaming, 16, 10}},
      {90, {128, 40, 4, normal, 6, true}, {128, 20, streaming, streaming, 16, 10}},
  };
  Tuning found = rows[0];
  for (Tuning const& row : rows) {
    if (row.architecture <= architecture) found = row;
  }
  return found;
}

#if defined(__CUDA_ARCH__)
inline constexpr int compiled_architecture = __CUDA_ARCH__ / 10;
#else
inline constexpr int compiled_architecture = 0;
#endif

/// Names one kernel's tuning for every architecture. A kernel takes this type and not the values,
/// which would give it another name on the host than on the device.
template <class T, class Values>
concept TuningOf = std::same_as<decltype(T::on(0)), Values>;

struct TunedStatistics {
  KEEL_HD static constexpr StatsTuning on(int architecture) {
    return tuning_for(architecture).statistics;
  }
};

struct TunedUpdate {
  KEEL_HD static constexpr ElementwiseTuning on(int architecture) {
    return tuning_for(architecture).update;
  }
};

/// An update that also writes an fp8 copy or an average needs more registers.
struct TunedCopyingUpdate {
  KEEL_HD static constexpr ElementwiseTuning on(int architecture) {
    ElementwiseTuning tuning = TunedUpdate::on(architecture);
    tuning.warps_per_sm = 16;
    return tuning;
  }
};

/// Casts and sums, whose results are soon read again. A sum looks for its peak afresh in each warp,
/// so it is cut no finer than fills the device.
struct TunedTransfer {
  KEEL_HD static constexpr ElementwiseTuning on(int /*architecture*/) {
    return {128, 20, CacheHint::normal, CacheHint::normal, 16, 1};
  }
};

}  // namespace keel::detail

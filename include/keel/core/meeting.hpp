#pragma once

#include <cstdint>
#include <vector>

namespace keel {

/// What the ranks of `LocalSteps` found when they met. The same on every rank.
struct Meeting {
  std::int64_t step = 0;   ///< The one that it followed, as `StepReport::attempts` counts.
  std::int64_t steps = 0;  ///< Taken by each rank since the last meeting.
  std::int64_t skips = 0;  ///< Of those, on all ranks together.

  /// In the applied steps of the replicas that entered the mean.
  std::int64_t samples = 0;
  std::int64_t tokens = 0;  ///< The valid tokens in those samples.
  double loss = 0;          ///< The mean over those tokens; 0 if there are none.

  /// The root mean square of those replicas' L2 distances from their mean.
  double drift = 0;
  double moved = 0;  ///< The L2 distance of that mean from the last meeting's weights.

  std::vector<int> left_out = {};  ///< The ranks whose weights were not finite.
  /// There was no finite result, so all ranks have gone back to the last meeting's weights.
  bool undone = false;

  /// The samples that one step took on all ranks together, on average.
  [[nodiscard]] double global_batch() const {
    return steps > 0 ? static_cast<double>(samples) / static_cast<double>(steps) : 0;
  }
};

}  // namespace keel

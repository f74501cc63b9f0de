#pragma once

#include <keel/math/update.hpp>

namespace test {

/// Gives another result wherever it runs on more than one element at a time.
struct FaultyRule {
  double lr = 1;
  static constexpr int slots = 0;
  using Coefficients = float;

  [[nodiscard]] KEEL_HD static Coefficients prepare(keel::RuleStep /*step*/) { return 1; }

  template <keel::math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients rate, V& weight, V grad, V* /*slot*/) {
    weight -= (sizeof(V) > sizeof(float) ? 2 * rate : rate) * grad;
  }
};

}  // namespace test

#pragma once

#include <keel/math/update.hpp>

namespace test {

/// Takes a step of 1 in a cross-check's reference, and of 2 in the step that is checked: in SIMD
/// registers and on a GPU, or given `calls`, on any path of the CPU.
struct FaultyRule {
  double lr = 1;
  int* calls = nullptr;  ///< Starts at 0. The reference goes first.

  static constexpr int slots = 1;
  struct Coefficients {
    float scalar, wide;
  };

  [[nodiscard]] KEEL_HD Coefficients prepare(keel::RuleStep /*step*/) const {
    return {calls != nullptr ? static_cast<float>(++*calls) : 1, 2};
  }

  template <keel::math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients rate, V& weight, V grad, V* slot) {
    slot[0] = (sizeof(V) > sizeof(float) ? rate.wide : rate.scalar) * grad;
    weight -= slot[0];
  }
};

}  // namespace test

#pragma once

#include <algorithm>
#include <cstdint>

#include <keel/optimizer.hpp>

namespace test {

#if defined(__CUDACC__)
static __global__ void mirror(float* values, std::int64_t count) {
  for (std::int64_t i = threadIdx.x; i < count / 2; i += blockDim.x) {
    float const low = values[i];
    values[i] = values[count - 1 - i];
    values[count - 1 - i] = low;
  }
}
#endif

/// A user's rule with both halves of the tensor pass. Each element steps along the gradient of its
/// mirror image, which another rank holds, and a step's length is `lr` times the weights' norm.
struct Mirrored {
  double lr = 0.25;

  static constexpr int slots = 0;

  struct Coefficients {
    float rate;
  };

  [[nodiscard]] KEEL_HD static Coefficients prepare(keel::RuleStep step) {
    return {static_cast<float>(step.lr)};
  }

  template <keel::math::Value V>
  KEEL_HD static V direction(Coefficients const& /*c*/, V /*weight*/, V grad, V* /*slot*/) {
    return grad;
  }

  [[nodiscard]] KEEL_HD static Coefficients adapt(Coefficients c, keel::DirectionNorms norms) {
    return {static_cast<float>(c.rate * norms.weight / norms.direction)};
  }

#if defined(__CUDACC__)
  static void transform(keel::Cuda backend, keel::WholeTensor const& tensor) {
    mirror<<<1, 128, 0, backend.stream>>>(tensor.values, tensor.count);
  }
#else
  static void transform(keel::Cpu /*backend*/, keel::WholeTensor const& tensor) {
    std::reverse(tensor.values, tensor.values + tensor.count);
  }
#endif

  template <keel::math::Value V>
  KEEL_HD static void apply(Coefficients const& c, V& weight, V /*grad*/, V* /*slot*/, V mirrored) {
    weight -= c.rate * mirrored;
  }
};

}  // namespace test

// Two rules that keel does not have, and that need a whole tensor. It takes a step with each, and
// checks what each promises.

#include <cmath>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <span>
#include <vector>

#include <keel/optimizer.hpp>

// [adapt]
/// LARS with no momentum: a step's length is `lr` times the norm of the tensor's weights.
struct Lars {
  double lr = 1e-3;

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
    if (norms.weight == 0 || norms.direction == 0) return c;
    return {static_cast<float>(c.rate * norms.weight / norms.direction)};
  }

  template <keel::math::Value V>
  KEEL_HD static void apply(Coefficients const& c, V& weight, V grad, V* /*slot*/) {
    weight -= c.rate * grad;
  }
};
static_assert(keel::TensorRule<Lars>);
// [end]

// [transform]
/// Momentum from which each row's mean is taken away.
struct Centred {
  double lr = 1e-2;

  static constexpr int slots = 1;

  struct Coefficients {
    float rate;
  };

  [[nodiscard]] KEEL_HD static Coefficients prepare(keel::RuleStep step) {
    return {static_cast<float>(step.lr)};
  }

  template <keel::math::Value V>
  KEEL_HD static V direction(Coefficients const& /*c*/, V /*weight*/, V grad, V* slot) {
    return 0.9F * slot[0] + grad;
  }

  // For CUDA, add one that takes keel::Cuda and launches a kernel on its stream.
  static void transform(keel::Cpu /*backend*/, keel::WholeTensor const& tensor) {
    std::int64_t const width = tensor.shape.dims.back();
    for (float* row = tensor.values; row != tensor.values + tensor.count; row += width) {
      float const mean = std::accumulate(row, row + width, 0.0F) / static_cast<float>(width);
      for (float& value : std::span(row, row + width)) value -= mean;
    }
  }

  template <keel::math::Value V>
  KEEL_HD static void apply(Coefficients const& c, V& weight, V grad, V* slot, V centred) {
    slot[0] = direction(c, weight, grad, slot);
    weight -= c.rate * centred;
  }
};
static_assert(keel::TensorRule<Centred>);
// [end]

int main() {
  std::vector<float> gains{3, 4};
  std::vector<float> gain_grads{0, 1000};
  std::vector<float> matrix(4);
  std::vector<float> matrix_grads{1, 3, 10, 10};
  keel::Parameters<float> params;
  params.add("gains", gains.data(), gain_grads.data(), 2);
  params.add("matrix", matrix.data(), matrix_grads.data(), {2, 2}, {.group = "centred"});

  keel::Optimizer opt{keel::Cpu{}, params, Lars{.lr = 0.1},
                      keel::Group{"centred", Centred{.lr = 0.5}}};
  std::cout << opt.step() << '\n';
  bool const a_tenth_of_five = gains[0] == 3 && std::abs(gains[1] - 3.5F) < 1e-6F;
  return a_tenth_of_five && matrix == std::vector<float>{0.5, -0.5, 0, 0} ? 0 : 1;
}

#pragma once

#include <cstdint>

#include <keel/cuda/detail/launch.cuh>
#include <keel/math/detail/step/newton_schulz.hpp>
#include <keel/math/lanes.hpp>

// What lies between the products of an orthogonalisation. A warp takes a row at a time.
namespace keel::detail {

/// Adds each row's sum of squares to an exact one, so that no grid changes the result. A row that
/// is not finite is left out, and spoils the products instead.
template <Element T>
__global__ void matrix_squares_kernel(Matrix<T> x, ExactSum* total) {
  for (std::int64_t r = warp_in_grid(); r < x.rows; r += warps_in_grid()) {
    double sum = 0;
    for (std::int64_t c = lane_id(); c < x.columns; c += warp_threads) {
      double const value = x.row(r)[c];
      sum += value * value;
    }
    sum = sum_over_warp(sum);
    if (lane_id() == 0 && math::is_finite(sum)) total->add<AtomicCombine>(sum);
  }
}

struct MatrixFactor {
  double times;
  float diagonal = 0;                 ///< Is added there.
  ExactSum const* squares = nullptr;  ///< If given, also divides by their root,
  double eps = 0;                     ///< or by this if it is larger.
};

template <Element To, Element From>
__global__ void matrix_scale_kernel(Matrix<To> to, Matrix<From> from, MatrixFactor factor) {
  if (factor.squares != nullptr)
    factor.times /= greatest(math::sqrt(factor.squares->value()), factor.eps);
  for (std::int64_t r = warp_in_grid(); r < to.rows; r += warps_in_grid()) {
#pragma unroll 4
    for (std::int64_t c = lane_id(); c < to.columns; c += warp_threads) {
      auto const value =
          static_cast<float>(factor.times * bit_cast<float>(load_bits(from.row(r) + c)));
      store_element(to.row(r) + c, r == c ? value + factor.diagonal : value);
    }
  }
}

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/core/detail/exact_sum.hpp>
#include <keel/core/small_float.hpp>

// What scaled casts read and count, in the back end's memory.
namespace keel {

/// What casts have met. They add to it, so it starts as zeros, and no order changes it.
struct CastCounts {
  std::uint64_t elements;
  std::uint64_t saturated;   ///< Finite, but too large, and stored as the largest value.
  std::uint64_t flushed;     ///< Not zero, but stored as zero.
  std::uint64_t non_finite;  ///< Infinite or NaN.
  std::uint64_t amax_bits;   ///< The bits of `amax()`.

  /// The largest finite magnitude, before scaling.
  [[nodiscard]] KEEL_HD float amax() const {
    return detail::bit_cast<float>(static_cast<std::uint32_t>(amax_bits));
  }

  /// Adds another's counts.
  KEEL_DETAIL_ANY_SPACE
  template <detail::Combine C = detail::PlainCombine>
  KEEL_HD KEEL_INLINE void merge(CastCounts const& other) {
    C::add(elements, other.elements);
    C::add(saturated, other.saturated);
    C::add(flushed, other.flushed);
    C::add(non_finite, other.non_finite);
    C::maximum(amax_bits, other.amax_bits);
  }
};

/// One scale for a whole tensor. Each member is aligned as cuBLASLt asks.
struct TensorScale {
  alignas(16) float scale;    ///< Multiplies values on their way to fp8.
  alignas(16) float inverse;  ///< Multiplies them on the way back: the one for a matrix product.

  /// For a scale of your own choice.
  KEEL_HD static constexpr TensorScale of(float scale) { return {scale, 1 / scale}; }
};

/// A scale that was chosen before its tensor was known, and where a cast to `Code` is to count.
template <Fp8Type Code>
struct DelayedScale {
  TensorScale const* scale;
  CastCounts* counts;  ///< Null for a cast that is not to count.
};

namespace detail {

/// The scale that takes a finite magnitude above zero to `largest` / 2^`margin`. Both are the bits
/// of floats. It and its inverse are normal numbers, so that flushing subnormals changes neither.
KEEL_HD inline TensorScale scale_for(std::uint32_t largest, std::uint32_t amax, int margin) {
  // A quotient of floats that is rounded through a double is still correctly rounded.
  double const exact = magnitude_value(largest) / (magnitude_value(amax) * power_of_two(margin));
  auto const scale = static_cast<float>(least(greatest(exact, 0x1p-126), 0x1p126));
  return {scale, static_cast<float>(1 / magnitude_value(magnitude_bits(scale)))};
}

/// Puts a magnitude at the front of a history, newest first, and returns the largest there.
KEEL_HD inline std::uint32_t push_amax(std::uint32_t* history, int length, std::uint32_t amax) {
  std::uint32_t top = amax;
  for (int i = length - 1; i > 0; --i) top = greatest(top, history[i] = history[i - 1]);
  history[0] = amax;
  return top;
}

}  // namespace detail
}  // namespace keel

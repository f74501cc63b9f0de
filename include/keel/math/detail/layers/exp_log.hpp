#pragma once

#include <cstdint>
#include <numbers>

#include <keel/math/detail/layers/rows.hpp>

// From IEEE operations alone, so that every path gives the same bits.
namespace keel::detail {

// ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
inline constexpr float ln2_high = 0x1.62e4p-1F;  // NOLINT(modernize-use-std-numbers)
inline constexpr float ln2_low = 0x1.7f7d1cp-20F;

/// e^x for x up to 88. It is 0 below -87, so it is never subnormal. NaN stays NaN.
KEEL_DETAIL_ANY_SPACE
template <math::Value V>
KEEL_HD KEEL_INLINE V exponential(V x) {
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the lowest bits.
  constexpr float rounder = 0x1.8p23F + 127;
  x = settled(x);
  V biased = settled(math::fma(x, std::numbers::log2e_v<float>, V(rounder)));
  V whole = settled(biased - rounder);
  V rest = math::fma(whole, -ln2_low, settled(math::fma(whole, -ln2_high, x)));
  V series = math::fma(rest, 1.0F / 5040, V(1.0F / 720));
  series = math::fma(rest, series, V(1.0F / 120));
  series = math::fma(rest, series, V(1.0F / 24));
  series = math::fma(rest, series, V(1.0F / 6));
  series = math::fma(rest, series, V(0.5F));
  series = math::fma(rest, series, V(1.0F));
  series = math::fma(rest, series, V(1.0F));
  using A = typename V::arithmetic;
  V power(A::to_floats(A::shift_left(A::to_words(biased.floats), 23)));
  return math::if_less(x, -87.0F, 0.0F, series * power);
}

KEEL_HD KEEL_INLINE float exponential(float x) {
  return exponential(Lanes<Scalar>(x)).floats.lane[0];
}

/// ln x for a positive normal number, and otherwise NaN.
KEEL_HD KEEL_INLINE float logarithm(float x) {
  std::uint32_t const bits = opaque(bit_cast<std::uint32_t>(x));
  if (bits < 0x00800000U || bits >= infinity_bits) return quiet_nan();
  // x = m 2^exponent with m within a factor of sqrt 2 of 1, and ln m = 2 atanh((m - 1) / (m + 1)).
  constexpr std::int32_t root_of_half = 0x3f3504f3;
  std::int32_t const exponent = (static_cast<std::int32_t>(bits) - root_of_half) >> 23;
  auto const m = bit_cast<float>(bits - (static_cast<std::uint32_t>(exponent) << 23));
  float const z = math::div(math::sub(m, 1.0F), math::add(m, 1.0F));
  float const square = math::mul(z, z);
  float series = math::fma(square, 2.0F / 9, 2.0F / 7);
  series = math::fma(square, series, 2.0F / 5);
  series = math::fma(square, series, 2.0F / 3);
  series = math::fma(square, series, 2.0F);
  auto const whole = static_cast<float>(exponent);
  return math::fma(whole, ln2_high, math::fma(z, series, math::mul(whole, ln2_low)));
}

}  // namespace keel::detail

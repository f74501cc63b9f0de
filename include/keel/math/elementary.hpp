#pragma once

#include <cstdint>
#include <numbers>

#include <keel/math/scalar.hpp>

// The host's and the device's libraries round these functions differently. These versions use only
// IEEE operations, so that a schedule gives both back ends the same rate.
namespace keel::math {

/// base^exponent for an exponent that is not negative.
KEEL_HD inline double powi(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 != 0) result = mul(result, base);
    base = mul(base, base);
  }
  return result;
}

/// base^exponent for a base in [0, 1] and an exponent in [0, 2^62].
KEEL_HD inline double pow_unit(double base, double exponent) {
  auto const whole = static_cast<std::int64_t>(exponent);
  double result = powi(base, whole);
  // Each binary digit of the fraction is one more square root.
  for (double fraction = exponent - static_cast<double>(whole); fraction > 0;) {
    base = sqrt(base);
    fraction += fraction;
    if (fraction >= 1) {
      result = mul(result, base);
      fraction -= 1;
    }
  }
  return result;
}

/// The logarithm to base 2 of a count that is at least 1.
KEEL_HD inline double log2i(std::int64_t count) {
  auto x = static_cast<double>(count);
  int whole = 0;
  for (; x >= 2; ++whole) x /= 2;
  // Each binary digit of the fraction is one more square.
  std::int64_t digits = 0;
  for (int i = 0; i < 56; ++i) {
    x = mul(x, x);
    digits = 2 * digits + (x >= 2 ? 1 : 0);
    if (x >= 2) x /= 2;
  }
  return fma(static_cast<double>(digits), 0x1p-56, static_cast<double>(whole));
}

/// cos(pi x) for x in [0, 1].
KEEL_HD inline double cospi_unit(double x) {
  // The series of sin(pi (1/2 - x)), whose 13th term is below a double's last place.
  double const angle = mul(std::numbers::pi, 0.5 - x);
  double const square = mul(angle, angle);
  double series = 1;
  for (int k = 24; k > 0; k -= 2) series = fma(-square / (k * (k + 1)), series, 1.0);
  return (max)(-1.0, (min)(1.0, mul(angle, series)));
}

}  // namespace keel::math

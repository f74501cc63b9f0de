#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <vector>

#include <keel/core/element.hpp>

// The 16-bit formats from their definitions, sharing no code with the library.
namespace test {

template <keel::Element T>
inline constexpr int fraction_bits = std::same_as<T, keel::half> ? 10 : 7;

template <keel::Element T>
inline constexpr unsigned infinity_code = 0x7fffU >> fraction_bits<T> << fraction_bits<T>;

/// The magnitude that a code stands for. Infinity's gives the power of two that it displaces.
template <keel::Element T>
double magnitude_of(unsigned code) {
  int const bias = (1 << (14 - fraction_bits<T>)) - 1;
  int const exponent = static_cast<int>((code & 0x7fffU) >> fraction_bits<T>);
  double const fraction = std::ldexp(code % (1U << fraction_bits<T>), -fraction_bits<T>);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

template <std::floating_point Real>
struct Boundaries {
  std::vector<Real> inputs;
  std::vector<std::uint16_t> codes;
};

/// Every finite value, every midpoint between two values, and the numbers on each side of it.
template <keel::Element T, std::floating_point Real>
Boundaries<Real> rounding_boundaries() {
  Boundaries<Real> cases;
  auto const add = [&](Real input, unsigned code) {
    cases.inputs.insert(cases.inputs.end(), {input, -input});
    cases.codes.push_back(static_cast<std::uint16_t>(code));
    cases.codes.push_back(static_cast<std::uint16_t>(code | 0x8000U));
  };
  Real const infinity = std::numeric_limits<Real>::infinity();
  for (unsigned code = 0; code < infinity_code<T>; ++code) {
    auto const middle = static_cast<Real>((magnitude_of<T>(code) + magnitude_of<T>(code + 1)) / 2);
    add(static_cast<Real>(magnitude_of<T>(code)), code);
    add(std::nextafter(middle, Real{0}), code);
    add(middle, code + code % 2);
    add(std::nextafter(middle, infinity), code + 1);
  }
  add(std::numeric_limits<Real>::denorm_min(), 0);
  add(std::numeric_limits<Real>::max(), infinity_code<T>);
  add(infinity, infinity_code<T>);
  return cases;
}

/// Whether `value` is exactly what `code` stands for.
template <keel::Element T>
bool widens_to(unsigned code, float value) {
  unsigned const rest = code & 0x7fffU;
  if (rest > infinity_code<T>) return std::isnan(value);
  bool const size = rest == infinity_code<T> ? std::isinf(value)
                                             : std::abs(double{value}) == magnitude_of<T>(code);
  return size && std::signbit(value) == (code >= 0x8000U);
}

}  // namespace test

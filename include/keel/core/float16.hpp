#pragma once

#include <concepts>
#include <cstdint>
#include <limits>

#include <keel/core/detail/bits.hpp>

namespace keel {
namespace detail {

/// Drops the low `shift` bits, rounding to nearest with ties to even.
KEEL_HD constexpr std::uint32_t round_shift(std::uint32_t value, std::uint32_t shift) {
  return (value + ((1U << (shift - 1)) - 1) + ((value >> shift) & 1U)) >> shift;
}

// Both formats convert between bit patterns, so rounding modes and fast-math cannot reach them.

struct Binary16 {
  static constexpr int fraction_bits = 10;

  KEEL_HD KEEL_INLINE static std::uint32_t widen(std::uint16_t bits) {
#if defined(__CUDA_ARCH__)
    std::uint32_t wide;
    asm("cvt.f32.f16 %0, %1;" : "=r"(wide) : "h"(bits));
    return wide;
#else
    std::uint32_t const sign = (bits & 0x8000U) << 16;
    std::uint32_t const rest = bits & 0x7fffU;
    if (rest >= 0x7c00U) return sign | infinity_bits | (rest << 13);
    if (rest >= 0x0400U) return sign | ((rest << 13) + (112U << 23));
    return sign | bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
#endif
  }

  KEEL_HD KEEL_INLINE static std::uint16_t narrow(std::uint32_t bits) {
#if defined(__CUDA_ARCH__)
    std::uint16_t result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(__uint_as_float(bits)));
    return result;
#else
    std::uint32_t const rest = bits & magnitude_mask;
    std::uint32_t result = 0;
    if (rest > infinity_bits) {
      result = 0x7e00U | ((rest >> 13) & 0x03ffU);
    } else if (rest >= (113U << 23)) {
      result = least(round_shift(rest - (112U << 23), 13), 0x7c00U);
    } else if (rest >= (102U << 23)) {
      result = round_shift((rest & 0x007fffffU) | 0x00800000U, 126 - (rest >> 23));
    }
    return static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | result);
#endif
  }
};

struct Brain16 {
  static constexpr int fraction_bits = 7;

  KEEL_HD KEEL_INLINE static std::uint32_t widen(std::uint16_t bits) {
    return std::uint32_t{bits} << 16;
  }

  KEEL_HD KEEL_INLINE static std::uint16_t narrow(std::uint32_t bits) {
    bool const nan = (bits & magnitude_mask) > infinity_bits;
    return static_cast<std::uint16_t>(nan ? (bits >> 16) | 0x40U : round_shift(bits, 16));
  }
};

/// A double as float bits, rounded to odd: rounding those again to 16 bits is then correct.
KEEL_HD inline std::uint32_t round_to_odd(double value) {
  auto const bits = opaque(bit_cast<std::uint64_t>(value));
  auto const sign = static_cast<std::uint32_t>(bits >> 32) & ~magnitude_mask;
  int const exponent = static_cast<int>((bits >> 52) & 0x7ffU) - 1023 + 127;
  std::uint64_t const fraction = bits & ((std::uint64_t{1} << 52) - 1);
  if (exponent == 1024 + 127 && fraction != 0) return sign | infinity_bits | 0x00400000U;
  if (exponent >= 255) return sign | infinity_bits;
  if (exponent < -23) return sign;
  int const shift = exponent > 0 ? 29 : 30 - exponent;
  std::uint64_t const whole = fraction | (std::uint64_t{1} << 52);
  auto const kept = static_cast<std::uint32_t>(whole >> shift);
  std::uint32_t const sticky = (whole << (64 - shift)) != 0 ? 1 : 0;
  return sign | ((static_cast<std::uint32_t>(greatest(exponent, 1) - 1) << 23) + kept) | sticky;
}

/// A 16-bit storage type. Arithmetic happens in `float`, to and from which it converts implicitly.
template <class Format>
  requires std::same_as<Format, Binary16> || std::same_as<Format, Brain16>
struct Float16 {
  using format = Format;

  std::uint16_t bits;

  Float16() = default;
  KEEL_HD KEEL_INLINE Float16(float value) : bits(Format::narrow(bit_cast<std::uint32_t>(value))) {}
  KEEL_HD Float16(double value) : bits(Format::narrow(round_to_odd(value))) {}
  template <std::integral Integer>
  KEEL_HD Float16(Integer value) : Float16(static_cast<double>(value)) {}

  KEEL_HD static constexpr Float16 from_bits(std::uint16_t bits) {
    Float16 value{};
    value.bits = bits;
    return value;
  }

  KEEL_HD KEEL_INLINE operator float() const { return bit_cast<float>(Format::widen(bits)); }

  KEEL_HD Float16& operator+=(float x) { return *this = static_cast<float>(*this) + x; }
  KEEL_HD Float16& operator-=(float x) { return *this = static_cast<float>(*this) - x; }
  KEEL_HD Float16& operator*=(float x) { return *this = static_cast<float>(*this) * x; }
  KEEL_HD Float16& operator/=(float x) { return *this = static_cast<float>(*this) / x; }
};

}  // namespace detail

/// IEEE binary16. Conversions round to nearest, ties to even, and overflow to infinity.
using half = detail::Float16<detail::Binary16>;

/// The upper half of a `float`, with the same rounding as `half`.
using bfloat16 = detail::Float16<detail::Brain16>;

}  // namespace keel

/// Without this the primary template would compile, and answer 0 to everything.
template <class Format>
class std::numeric_limits<keel::detail::Float16<Format>> : public std::numeric_limits<float> {
  using T = keel::detail::Float16<Format>;
  static constexpr int fraction = Format::fraction_bits;
  static constexpr int bias = (1 << (14 - fraction)) - 1;
  static constexpr int infinite = (2 * bias + 1) << fraction;

  KEEL_HD static constexpr T code(int bits) {
    return T::from_bits(static_cast<std::uint16_t>(bits));
  }

 public:
  static constexpr bool is_iec559 = fraction == 10;
  static constexpr int digits = fraction + 1;
  static constexpr int digits10 = fraction * 301 / 1000;
  static constexpr int max_digits10 = digits * 301 / 1000 + 2;
  static constexpr int min_exponent = 2 - bias;
  static constexpr int max_exponent = bias + 1;
  static constexpr int min_exponent10 = (1 - bias) * 301 / 1000;
  static constexpr int max_exponent10 = max_exponent * 301 / 1000;

  KEEL_HD static constexpr T(min)() { return code(1 << fraction); }
  KEEL_HD static constexpr T(max)() { return code(infinite - 1); }
  KEEL_HD static constexpr T lowest() { return code(0x8000 | (infinite - 1)); }
  KEEL_HD static constexpr T epsilon() { return code((bias - fraction) << fraction); }
  KEEL_HD static constexpr T round_error() { return code((bias - 1) << fraction); }
  KEEL_HD static constexpr T denorm_min() { return code(1); }
  KEEL_HD static constexpr T infinity() { return code(infinite); }
  KEEL_HD static constexpr T quiet_NaN() { return code(infinite | (1 << (fraction - 1))); }
  KEEL_HD static constexpr T signaling_NaN() { return code(infinite | 1); }
};

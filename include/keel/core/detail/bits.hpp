#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>

#include <keel/core/config.hpp>

namespace keel::detail {

inline constexpr std::uint32_t magnitude_mask = 0x7fffffffU;
inline constexpr std::uint32_t infinity_bits = 0x7f800000U;

/// `std::bit_cast`, callable from device code.
template <class To, class From>
  requires(sizeof(To) == sizeof(From))
KEEL_HD KEEL_INLINE To bit_cast(From const& from) {
#if defined(__CUDA_ARCH__)
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

/// Hides where an integer came from, so that fast-math cannot assume it encodes a finite number.
template <std::unsigned_integral Word>
KEEL_HD KEEL_INLINE Word opaque(Word word) {
#if !defined(__CUDA_ARCH__)
  asm("" : "+r"(word));
#endif
  return word;
}

/// The bits of |x|. They order as the magnitudes do, with infinity and then NaN on top.
KEEL_HD KEEL_INLINE std::uint32_t magnitude_bits(float x) {
  return opaque(bit_cast<std::uint32_t>(x)) & magnitude_mask;
}

/// 2^exponent, for exponents of normal doubles.
KEEL_HD KEEL_INLINE double power_of_two(int exponent) {
  return bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

/// The value of a finite float's magnitude bits, exact even when subnormals are being flushed.
KEEL_HD KEEL_INLINE double magnitude_value(std::uint32_t bits) {
  if (bits < 0x00800000U) return static_cast<double>(bits) * 0x1p-149;
  return bit_cast<double>((std::uint64_t{bits} << 29) + (std::uint64_t{1023 - 127} << 52));
}

KEEL_HD KEEL_INLINE bool is_finite(double x) {
  return (opaque(bit_cast<std::uint64_t>(x)) << 1) < (std::uint64_t{0x7ff} << 53);
}

KEEL_HD KEEL_INLINE bool is_nan(double x) {
  return (opaque(bit_cast<std::uint64_t>(x)) << 1) > (std::uint64_t{0x7ff} << 53);
}

KEEL_HD KEEL_INLINE double non_finite_double(bool nan) {
  return bit_cast<double>(opaque<std::uint64_t>(nan ? 0x7ff8000000000000U : 0x7ff0000000000000U));
}

// The standard's min and max are host-only.
template <std::totally_ordered T>
KEEL_HD constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <std::totally_ordered T>
KEEL_HD constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

/// Rounds up. `count` is not negative and `size` is positive.
KEEL_HD constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t size) {
  return count / size + (count % size != 0 ? 1 : 0);
}

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <keel/core/float16.hpp>

// Declared, not included, so that the CPU back end needs no CUDA header.
// NOLINTBEGIN(bugprone-reserved-identifier)
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8_e8m0;
struct __nv_fp4x2_e2m1;
// NOLINTEND(bugprone-reserved-identifier)

// Floats of eight bits and fewer. They are no `Element`: an array of them needs its scales.
namespace keel {
namespace detail {

/// The layout of a float with a sign. Codes are those of magnitudes.
template <int ExponentBits, int FractionBits, std::uint32_t Largest, std::uint32_t Overflow,
          std::uint32_t Nan>
struct SmallLayout {
  static constexpr int fraction_bits = FractionBits;
  static constexpr int sign_place = ExponentBits + FractionBits;
  static constexpr std::uint32_t largest_code = Largest;
  static constexpr std::uint32_t overflow_code = Overflow;
  static constexpr std::uint32_t nan_code = Nan;
  static constexpr bool has_infinity = Overflow != Nan;

  // These are the bits of floats.

  static constexpr int dropped_bits = 23 - FractionBits;
  static constexpr std::uint32_t smallest_normal = (129U - (1U << (ExponentBits - 1))) << 23;
  static constexpr std::uint32_t largest = smallest_normal - (1U << 23) + (Largest << dropped_bits);
  /// The greatest magnitude that rounds to `largest`, and the greatest that rounds to zero.
  static constexpr std::uint32_t last_finite = largest + (1U << (dropped_bits - 1)) - Largest % 2;
  static constexpr std::uint32_t last_zero = smallest_normal - ((FractionBits + 1U) << 23);
};

struct E4m3 : SmallLayout<4, 3, 0x7e, 0x7f, 0x7f> {};
struct E5m2 : SmallLayout<5, 2, 0x7b, 0x7c, 0x7f> {};
struct E2m1 : SmallLayout<2, 1, 0x7, 0x7, 0x7> {};

template <class F>
concept SmallFormat = std::same_as<F, E4m3> || std::same_as<F, E5m2> || std::same_as<F, E2m1>;

/// A storage type, which converts only when asked to.
template <SmallFormat Format>
struct SmallFloat {
  using format = Format;

  std::uint8_t bits;

  SmallFloat() = default;
  KEEL_HD explicit SmallFloat(float value) : bits(narrow(value, Format::overflow_code)) {}

  /// Gives what is too large, infinity included, the largest finite value, as CUDA's types do.
  KEEL_HD static SmallFloat saturating(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if constexpr (Format::sign_place == 7) {
      std::uint16_t pair;
      if constexpr (std::same_as<Format, E4m3>) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
      } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
      }
      return from_bits(static_cast<std::uint8_t>(pair));
    } else {
      return from_bits(narrow(value, Format::largest_code));
    }
#else
    return from_bits(narrow(value, Format::largest_code));
#endif
  }

  KEEL_HD static constexpr SmallFloat from_bits(std::uint8_t bits) {
    SmallFloat value{};
    value.bits = bits;
    return value;
  }

  KEEL_HD explicit operator float() const {
    std::uint32_t const code = bits & ((1U << Format::sign_place) - 1);
    std::uint32_t size = Format::smallest_normal - (1U << 23) + (code << Format::dropped_bits);
    if (code > Format::largest_code) {
      size = Format::has_infinity && code == Format::overflow_code ? infinity_bits : 0x7fc00000U;
    } else if (code >> Format::fraction_bits == 0) {
      auto const step = bit_cast<float>(std::uint32_t{Format::last_zero + (1U << 23)});
      size = bit_cast<std::uint32_t>(static_cast<float>(code) * step);
    }
    return bit_cast<float>(opaque((std::uint32_t{bits} >> Format::sign_place) << 31 | size));
  }

 private:
  KEEL_HD static std::uint8_t narrow(float value, std::uint32_t if_too_large) {
    std::uint32_t const size = magnitude_bits(value);
    std::uint32_t code = 0;
    if (size > infinity_bits) return Format::nan_code;
    if (size > Format::last_finite) {
      code = if_too_large;
    } else if (size >= Format::smallest_normal) {
      code = round_shift(size - Format::smallest_normal + (1U << 23), Format::dropped_bits);
    } else if (size > Format::last_zero) {
      code = round_shift((size & 0x007fffffU) | 0x00800000U,
                         Format::dropped_bits + (Format::smallest_normal >> 23) - (size >> 23));
    }
    std::uint32_t const sign = opaque(bit_cast<std::uint32_t>(value)) >> 31;
    return static_cast<std::uint8_t>(sign << Format::sign_place | code);
  }
};

}  // namespace detail

/// fp8 for weights and activations, up to 448. It has no infinity, so overflow gives NaN.
using e4m3 = detail::SmallFloat<detail::E4m3>;

/// fp8 for gradients, up to 57,344. Overflow gives infinity.
using e5m2 = detail::SmallFloat<detail::E5m2>;

/// fp4, up to 6, in the low bits of a byte. It has only finite values, so it always saturates.
using e2m1 = detail::SmallFloat<detail::E2m1>;

/// Two `e2m1` values in one byte, as arrays hold them: the earlier is in the low four bits.
struct e2m1x2 {
  std::uint8_t bits;

  KEEL_HD static constexpr e2m1x2 of(e2m1 first, e2m1 second) {
    return {static_cast<std::uint8_t>((first.bits & 0xfU) | (second.bits & 0xfU) << 4)};
  }

  [[nodiscard]] KEEL_HD constexpr e2m1 first() const { return e2m1::from_bits(bits & 0xfU); }
  [[nodiscard]] KEEL_HD constexpr e2m1 second() const { return e2m1::from_bits(bits >> 4); }
};

/// MXFP8's scale: 2^(bits - 127), or NaN for 255. It has no sign and no zero, so conversions take
/// the magnitude, and give 2^-127 for any less.
struct e8m0 {
  std::uint8_t bits;

  KEEL_HD static constexpr e8m0 from_bits(std::uint8_t bits) { return {bits}; }

  /// The lowest power of two that is no less than |value|, or NaN past 2^127.
  KEEL_HD static e8m0 round_up(float value) {
    std::uint32_t const size = detail::least(detail::magnitude_bits(value), detail::infinity_bits);
    return {static_cast<std::uint8_t>(size <= 0x00400000U ? 0 : (size + 0x007fffffU) >> 23)};
  }

  /// The highest power of two that is no more than |value|, or NaN if that is not finite.
  KEEL_HD static e8m0 round_down(float value) {
    return {static_cast<std::uint8_t>(detail::magnitude_bits(value) >> 23)};
  }

  KEEL_HD explicit operator float() const {
    std::uint32_t const half_place = bits == 0 || bits == 255 ? 0x00400000U : 0U;
    return detail::bit_cast<float>(detail::opaque(std::uint32_t{bits} << 23 | half_place));
  }
};

/// Names, as `type`, keel's small float with the same bits. Specialise it to pass arrays of another
/// library's one-byte type.
template <class T>
struct SmallFloatTraits {};

template <>
struct SmallFloatTraits<e4m3> : std::type_identity<e4m3> {};
template <>
struct SmallFloatTraits<e5m2> : std::type_identity<e5m2> {};
template <>
struct SmallFloatTraits<e2m1x2> : std::type_identity<e2m1x2> {};
template <>
struct SmallFloatTraits<e8m0> : std::type_identity<e8m0> {};
template <>
struct SmallFloatTraits<::__nv_fp8_e4m3> : std::type_identity<e4m3> {};
template <>
struct SmallFloatTraits<::__nv_fp8_e5m2> : std::type_identity<e5m2> {};
template <>
struct SmallFloatTraits<::__nv_fp4x2_e2m1> : std::type_identity<e2m1x2> {};
template <>
struct SmallFloatTraits<::__nv_fp8_e8m0> : std::type_identity<e8m0> {};

/// A type with the bits of keel's small float `Own`.
template <class T, class Own>
concept StoredAs = std::same_as<typename SmallFloatTraits<T>::type, Own>;

/// `e4m3` or `e5m2`, or another library's type for either.
template <class T>
concept Fp8Type = StoredAs<T, e4m3> || StoredAs<T, e5m2>;

namespace detail {

/// keel's own type of the same format, and its `SmallFormat`.
template <Fp8Type T>
using NativeFp8 = typename SmallFloatTraits<T>::type;
template <Fp8Type T>
using FormatOf = typename NativeFp8<T>::format;

}  // namespace detail
}  // namespace keel

/// Without these the primary template would compile, and answer 0 to everything.
template <keel::detail::SmallFormat Format>
class std::numeric_limits<keel::detail::SmallFloat<Format>> : public std::numeric_limits<float> {
  using T = keel::detail::SmallFloat<Format>;
  static constexpr int fraction = Format::fraction_bits;

  KEEL_HD static constexpr T code(std::uint32_t bits) {
    return T::from_bits(static_cast<std::uint8_t>(bits));
  }
  KEEL_HD static constexpr T power(int exponent) {
    int const above = exponent - (min_exponent - 1);
    return code(above >= 0 ? static_cast<std::uint32_t>(above + 1) << fraction
                           : 1U << (fraction + above));
  }

 public:
  static constexpr bool is_iec559 = false;
  static constexpr bool has_quiet_NaN = Format::nan_code > Format::largest_code;
  static constexpr bool has_infinity = Format::has_infinity;
  static constexpr bool has_signaling_NaN = has_infinity;
  static constexpr int digits = fraction + 1;
  static constexpr int digits10 = 0;
  static constexpr int max_digits10 = digits * 301 / 1000 + 2;
  static constexpr int min_exponent = static_cast<int>(Format::smallest_normal >> 23) - 126;
  static constexpr int max_exponent = static_cast<int>(Format::largest >> 23) - 126;
  static constexpr int min_exponent10 = (min_exponent - 1) * 301 / 1000;
  static constexpr int max_exponent10 = max_exponent * 301 / 1000;

  KEEL_HD static constexpr T(min)() { return code(1U << fraction); }
  KEEL_HD static constexpr T(max)() { return code(Format::largest_code); }
  KEEL_HD static constexpr T lowest() {
    return code(1U << Format::sign_place | Format::largest_code);
  }
  KEEL_HD static constexpr T epsilon() { return power(-fraction); }
  KEEL_HD static constexpr T round_error() { return power(-1); }
  KEEL_HD static constexpr T denorm_min() { return code(1); }
  KEEL_HD static constexpr T infinity() { return code(has_infinity ? Format::overflow_code : 0); }
  KEEL_HD static constexpr T quiet_NaN() { return code(has_quiet_NaN ? Format::nan_code : 0); }
  KEEL_HD static constexpr T signaling_NaN() {
    return code(has_signaling_NaN ? Format::overflow_code + 1 : 0);
  }
};

template <>
class std::numeric_limits<keel::e8m0> : public std::numeric_limits<float> {
  using T = keel::e8m0;

 public:
  static constexpr bool is_iec559 = false;
  static constexpr bool is_signed = false;
  static constexpr bool has_infinity = false;
  static constexpr bool has_signaling_NaN = false;
  static constexpr int digits = 1;
  static constexpr int digits10 = 0;
  static constexpr int max_digits10 = 2;
  static constexpr int min_exponent = -126;
  static constexpr int min_exponent10 = -38;

  KEEL_HD static constexpr T(min)() { return {0}; }
  KEEL_HD static constexpr T(max)() { return {254}; }
  KEEL_HD static constexpr T lowest() { return {0}; }
  KEEL_HD static constexpr T epsilon() { return {127}; }
  KEEL_HD static constexpr T round_error() { return {127}; }
  KEEL_HD static constexpr T denorm_min() { return {0}; }
  KEEL_HD static constexpr T infinity() { return {0}; }
  KEEL_HD static constexpr T quiet_NaN() { return {255}; }
  KEEL_HD static constexpr T signaling_NaN() { return {0}; }
};

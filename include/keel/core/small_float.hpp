#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/float16.hpp>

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
    return from_bits(narrow(value, Format::largest_code));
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
      size =
          code == Format::overflow_code && code != Format::nan_code ? infinity_bits : 0x7fc00000U;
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

/// MXFP8's scale: 2^(bits - 127), or NaN for 255.
struct e8m0 {
  std::uint8_t bits;

  KEEL_HD static constexpr e8m0 from_bits(std::uint8_t bits) { return {bits}; }

  KEEL_HD explicit operator float() const {
    std::uint32_t const half_place = bits == 0 || bits == 255 ? 0x00400000U : 0U;
    return detail::bit_cast<float>(detail::opaque(std::uint32_t{bits} << 23 | half_place));
  }
};

/// `e4m3` or `e5m2`.
template <class T>
concept Fp8Type = std::same_as<T, e4m3> || std::same_as<T, e5m2>;

}  // namespace keel

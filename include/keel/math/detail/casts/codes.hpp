#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/small_codes.hpp>
#include <keel/math/rounding.hpp>

// What casts need beside `nearest_codes`: the other roundings, and the way back.
namespace keel::detail {

template <SmallFormat F>
inline constexpr std::uint32_t sign_code = 1U << F::sign_place;

template <SmallFormat F>
inline constexpr int codes_per_byte = F::sign_place == 7 ? 1 : 2;

template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> sign_codes(Bits<A> bits) {
  return (bits >> (31 - F::sign_place)) & sign_code<F>;
}

KEEL_DETAIL_ANY_SPACE
template <Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> times(Bits<A> x, std::uint32_t factor) {
  return Bits<A>(A::wrap_mul(x.words, A::splat_word(factor)));
}

/// 2^23. A sum with it is rounded to an integer, which its low bits then hold.
inline constexpr std::uint32_t whole_bits = (127U + 23) << 23;

// These take the bits of magnitudes, and saturate what is too large. The code is the lowest byte of
// the result, which has no sign yet.

/// `nearest_codes` in fewer operations. A sum with a power of two is rounded to that power's last
/// place, and so counts steps. What the count starts from rides in the same addend.
template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> round_nearest(Bits<A> size) {
  if constexpr (std::same_as<F, E2m1>) {
    // Its values lie on three lines, with steps of 1/2, 1 and 2, and the least count is the code.
    // The result is `whole_bits` more than that.
    constexpr float whole = 0x1p23F;
    Bits<A> const halves(math::fma(size.as_floats(), 2.0F, Lanes<A>(whole)));
    Bits<A> const ones(size.as_floats() + (whole + 2));
    Bits<A> const twos(math::fma(size.as_floats(), 0.5F, Lanes<A>(whole + 4)));
    return halves.at_most(ones).at_most(twos).at_most(whole_bits + F::largest_code);
  } else {
    constexpr std::uint32_t lowest = F::smallest_normal >> 23;
    constexpr std::uint32_t binade = 1U << F::fraction_bits;
    Bits<A> const held = size.at_most(F::largest);
    Bits<A> const addend = times((held >> 23).at_least(lowest), (1U << 23) + binade) +
                           ((std::uint32_t{F::dropped_bits} << 23) - lowest * binade);
    return Bits<A>(held.as_floats() + addend.as_floats());
  }
}

/// One of the two neighbours, so that the mean is the value to within 2^-17 of their distance.
/// `io.index` numbers the first element.
KEEL_DETAIL_ANY_SPACE
template <SmallFormat F, InstructionSet A>
KEEL_HD KEEL_INLINE Bits<A> round_stochastically(Bits<A> size, RoundingRng rng, Access<A> io) {
  Bits<A> const held = size.at_most(F::largest);
  // As in `nearest_codes`, but the count of steps keeps 16 bits of its fraction.
  Bits<A> const power = (held & infinity_bits).at_least(F::smallest_normal);
  Bits<A> const shift = power + ((F::dropped_bits - 16) << 23);
  Bits<A> const steps = Bits<A>(held.as_floats() + shift.as_floats()) - shift;
  Bits<A> const rounded = Bits<A>(rng.add_to(steps.words, io)) >> 16;
  return rounded + ((power - F::smallest_normal) >> F::dropped_bits);
}

/// The code for the bits of an infinity or a NaN. fp4 has none, and shows it in the block's scale.
template <SmallFormat F>
KEEL_HD constexpr std::uint32_t non_finite_code(std::uint32_t bits) {
  if ((bits & magnitude_mask) > infinity_bits) return F::nan_code;
  return F::overflow_code | (bits >> 31) * sign_code<F>;
}

/// The values of finite codes. No step is subnormal in fp32, so none is slow or flushed.
template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Lanes<A> finite_code_values(Bits<A> codes) {
  Bits<A> const moved = (codes & (sign_code<F> - 1)) << F::dropped_bits;
  Bits<A> const normal = moved + (F::smallest_normal - (1U << 23));
  // A subnormal has no leading one. For any other code this gives no less than `normal`.
  Bits<A> const subnormal((moved + F::smallest_normal).as_floats() -
                          Bits<A>(F::smallest_normal).as_floats());
  return (normal.at_most(subnormal) | ((codes << (31 - F::sign_place)) & ~magnitude_mask))
      .as_floats();
}

template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Lanes<A> code_values(Bits<A> codes) {
  Bits<A> const past = (Bits<A>(F::largest_code) - (codes & (sign_code<F> - 1))) & infinity_bits;
  return (Bits<A>(finite_code_values<F>(codes)) | past).as_floats();
}

}  // namespace keel::detail

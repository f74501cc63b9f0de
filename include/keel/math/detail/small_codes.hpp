#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/scaling.hpp>
#include <keel/math/access.hpp>

// From registers of floats to the codes of small ones.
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

/// Takes the bits of magnitudes, and saturates what is too large. The code is the lowest byte of
/// the result, which has no sign yet.
///
/// A sum with a power of two is rounded to that power's last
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

/// The nearest codes, with ties to even, of values that are no NaN. What is too large saturates.
template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> nearest_codes(Lanes<A> x) {
  Bits<A> const bits(x);
  return (round_nearest<F>(bits & magnitude_mask) & 0xffU) | sign_codes<F>(bits);
}

/// Stores those codes, by the hardware's own conversion where it has one.
KEEL_DETAIL_ANY_SPACE
template <SmallFormat F, InstructionSet A>
KEEL_HD KEEL_INLINE void store_nearest(Access<A> io, std::uint8_t* codes, Lanes<A> x) {
  if constexpr (requires { io.set.store_fp8(F{}, codes, x.floats); }) {
    io.set.store_fp8(F{}, codes + io.index, x.floats);
  } else {
    io.set.store_codes(codes + io.index, nearest_codes<F>(x).words);
  }
}

/// The elements that share one of MXFP8's scales.
inline constexpr int mx_block = 32;

/// The `e8m0` code of the lowest power of two under which a finite magnitude fits `F`.
template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> mx_scale_code(Bits<A> amax) {
  return ((amax + ((127U << 23) + 0x007fffffU - F::largest)).at_least(0U)) >> 23;
}

/// What values are multiplied by under that scale.
template <Arithmetic A>
KEEL_HD KEEL_INLINE Lanes<A> mx_multiplier(Bits<A> scale_code) {
  return ((Bits<A>(254U) - scale_code) << 23).as_floats();
}

}  // namespace keel::detail

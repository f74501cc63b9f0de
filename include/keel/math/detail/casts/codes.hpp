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

/// `nearest_codes` for fp4 in half the integer operations. Its values lie on three lines, with
/// steps of 1/2, 1 and 2, and the code is the least of the counts along them.
template <Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> nearest_fp4_codes(Lanes<A> x) {
  constexpr float whole = 0x1p23F;  // A sum with this is rounded to an integer.
  constexpr std::uint32_t whole_bits = (127U + 23) << 23;
  Lanes<A> const size = math::abs(x);
  Bits<A> const halves(math::fma(size, 2.0F, Lanes<A>(whole)));
  Bits<A> const ones(size + (whole + 2));
  Bits<A> const twos(math::fma(size, 0.5F, Lanes<A>(whole + 4)));
  Bits<A> const count = halves.at_most(ones).at_most(twos).at_most(whole_bits + E2m1::largest_code);
  return (count & E2m1::largest_code) | sign_codes<E2m1>(Bits<A>(x));
}

template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> round_nearest(Lanes<A> x) {
  if constexpr (std::same_as<F, E2m1>) {
    return nearest_fp4_codes(x);
  } else {
    return nearest_codes<F>(x);
  }
}

/// The code of one of each value's two neighbours, so that the mean is the value to within 2^-17 of
/// their distance. `io.index` numbers the first element. What is too large saturates.
KEEL_DETAIL_ANY_SPACE
template <SmallFormat F, InstructionSet A>
KEEL_HD KEEL_INLINE Bits<A> round_stochastically(Lanes<A> x, RoundingRng rng, Access<A> io) {
  Bits<A> const bits(x);
  Bits<A> const size = (bits & magnitude_mask).at_most(F::largest);
  // As in `nearest_codes`, but the count of steps keeps 16 bits of its fraction.
  Bits<A> const power = (size & infinity_bits).at_least(F::smallest_normal);
  Bits<A> const shift = power + ((F::dropped_bits - 16) << 23);
  Bits<A> const steps = Bits<A>(size.as_floats() + shift.as_floats()) - shift;
  Bits<A> const rounded = Bits<A>(rng.add_to(steps.words, io)) >> 16;
  return (rounded + ((power - F::smallest_normal) >> F::dropped_bits)) | sign_codes<F>(bits);
}

/// The code for the bits of an infinity or a NaN. fp4 has none, and shows it in the block's scale.
template <SmallFormat F>
KEEL_HD constexpr std::uint32_t non_finite_code(std::uint32_t bits) {
  if ((bits & magnitude_mask) > infinity_bits) return F::nan_code;
  return F::overflow_code | (bits >> 31) * sign_code<F>;
}

/// The values of codes. No step is subnormal in fp32, so none is slow or flushed.
template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Lanes<A> code_values(Bits<A> codes) {
  Bits<A> const code = codes & (sign_code<F> - 1);
  Bits<A> const normal = (code << F::dropped_bits) + (F::smallest_normal - (1U << 23));
  // A subnormal has no leading one. For any other code this gives more than `normal`.
  Bits<A> size = normal.at_most(
      Bits<A>((normal + (1U << 23)).as_floats() - Bits<A>(F::smallest_normal).as_floats()));
  if constexpr (F::nan_code > F::largest_code) {
    Bits<A> const past = (code + (sign_code<F> - 1 - F::largest_code)) & sign_code<F>;
    size = size | ((past << (31 - F::sign_place)) - (past << (23 - F::sign_place)));
  }
  return (size | ((codes & sign_code<F>) << (31 - F::sign_place))).as_floats();
}

}  // namespace keel::detail

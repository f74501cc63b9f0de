#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/small_codes.hpp>
#include <keel/math/rounding.hpp>

// What casts need beside `nearest_codes`: the other roundings, and the way back.
namespace keel::detail {

/// As `round_nearest`, but one of the two neighbours, so that the mean is the value to within 2^-17
/// of their distance. `io.index` numbers the first element.
KEEL_DETAIL_ANY_SPACE
template <SmallFormat F, InstructionSet A>
KEEL_HD KEEL_INLINE Bits<A> round_stochastically(Bits<A> size, RoundingRng rng, Access<A> io) {
  Bits<A> const held = size.at_most(F::largest);
  // The count of steps keeps 16 bits of its fraction.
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

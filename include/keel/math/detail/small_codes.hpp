#pragma once

#include <cstdint>

#include <keel/core/scaling.hpp>
#include <keel/math/access.hpp>

// From registers of floats to the codes of small ones.
namespace keel::detail {

/// The nearest codes, with ties to even, of values that are no NaN. What is too large saturates.
template <SmallFormat F, Arithmetic A>
KEEL_HD KEEL_INLINE Bits<A> nearest_codes(Lanes<A> x) {
  Bits<A> const bits(x);
  Bits<A> const size = (bits & magnitude_mask).at_most(F::largest);
  // A sum with `shift` has the format's last place, and so counts the steps in `size`.
  Bits<A> const power = (size & infinity_bits).at_least(F::smallest_normal);
  Bits<A> const shift = power + (F::dropped_bits << 23);
  Bits<A> const steps = Bits<A>(size.as_floats() + shift.as_floats()) - shift;
  Bits<A> const sign = (bits >> (31 - F::sign_place)) & (1U << F::sign_place);
  return (steps + ((power - F::smallest_normal) >> F::dropped_bits)) | sign;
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

#pragma once

#include <cstdint>

#include <keel/core/random.hpp>
#include <keel/math/access.hpp>

// Two ways to keep a float's low bits without an fp32 array: beside it, or in the mean.
namespace keel::detail {

/// What a float has beyond its bf16 rounding: a signed count of its own last places. It is stored
/// like a `bfloat16`, whose loads put 16 bits at the top of a word.
using Remainder = bfloat16;

KEEL_DETAIL_ANY_SPACE
template <InstructionSet A>
KEEL_HD KEEL_INLINE Lanes<A> join_remainder(Lanes<A> weight, Lanes<A> remainder) {
  auto upper = A::to_words(weight.floats);
  auto sum = A::wrap_add(upper, A::shift_signed(A::to_words(remainder.floats), 16));
  // Only a weight that the user has zeroed can borrow from its sign. It stays zero.
  auto change = A::bit_xor(sum, upper);
  return Lanes<A>(A::to_floats(A::bit_xor(sum, A::bit_and(change, A::shift_signed(change, 31)))));
}

/// For a value within bf16's range. Ties go away from zero: to even, they would need a 17th bit.
KEEL_DETAIL_ANY_SPACE
template <InstructionSet A>
KEEL_HD KEEL_INLINE void store_with_remainder(Access<A> io, bfloat16* weights,
                                              Remainder* remainders, Lanes<A> value) {
  auto bits = A::to_words(value.floats);
  A::store_upper(weights + io.index, A::wrap_add(bits, A::splat_word(0x8000)));
  A::store_upper(remainders + io.index, A::shift_left(bits, 16));
}

/// Names the random bits for one array of a segment in one update. Runs depend on these exact
/// values. An element's bits follow from its index in its tensor, modulo 2^32.
struct Noise {
  std::uint32_t start = 0;
  std::uint32_t key = 0;
  std::uint8_t shift = 0;  ///< Which 16 of an element's 32 bits.

  /// For a segment that starts `offset` elements into its tensor.
  KEEL_HD KEEL_INLINE static Noise of(std::uint64_t seed, std::int64_t update, std::uint64_t tensor,
                                      std::int64_t offset) {
    std::uint64_t const keys = mix(mix(seed, static_cast<std::uint64_t>(update)), tensor);
    return {static_cast<std::uint32_t>(keys + static_cast<std::uint64_t>(offset)),
            static_cast<std::uint32_t>(keys >> 32)};
  }

  /// Array 0 is the weights, and the slots follow. A rounding is mostly decided by its highest few
  /// bits, and no two arrays share those.
  [[nodiscard]] KEEL_HD KEEL_INLINE Noise for_array(int array) const {
    return {start, key, static_cast<std::uint8_t>(array < 3 ? 16 - 8 * array : 36 - 8 * array)};
  }

  /// A uniform number below 2^16 for each element. Compilers hash once for all of its arrays.
  KEEL_DETAIL_ANY_SPACE
  template <InstructionSet A>
  [[nodiscard]] KEEL_HD KEEL_INLINE typename A::W draw(Access<A> io) const {
    auto x = A::wrap_add(A::splat_word(start + static_cast<std::uint32_t>(io.index)), A::offsets());
    // The multipliers are Wellons's lowbias32. With only one, some lags correlate by 5%.
    x = A::wrap_mul(A::bit_xor(x, A::shift_right(x, 16)), A::splat_word(0x7feb352dU));
    x = A::bit_xor(A::bit_xor(x, A::splat_word(key)), A::shift_right(x, 15));
    x = A::wrap_mul(x, A::splat_word(0x846ca68bU));
    x = A::bit_xor(x, A::shift_right(x, 16));
    if (shift > 0) x = A::shift_right(x, shift);
    return shift == 16 ? x : A::bit_and(x, A::splat_word(0xffff));
  }
};

/// Stores one of the two neighbours of a value within bf16's range, so that the mean is the value.
KEEL_DETAIL_ANY_SPACE
template <InstructionSet A>
KEEL_HD KEEL_INLINE void store_stochastically(Access<A> io, bfloat16* array, Lanes<A> value,
                                              Noise noise) {
  A::store_upper(array + io.index, A::wrap_add(A::to_words(value.floats), noise.draw(io)));
}

}  // namespace keel::detail

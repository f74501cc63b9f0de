#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/detail/random.hpp>
#include <keel/core/table.hpp>
#include <keel/math/access.hpp>

// Two ways to keep a float's low bits without an fp32 array: beside it, or in the mean.
namespace keel {

/// Where stochastic rounding gets its random bits.
enum class RandomBits : std::uint8_t {
  hash,       ///< A hash of the element's index.
  quadratic,  ///< A quadratic in the index, with random coefficients. Faster.
};

/// The enumerator's name.
constexpr char const* name_of(RandomBits bits) {
  return bits == RandomBits::hash ? "hash" : "quadratic";
}

namespace detail {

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
  if constexpr (requires { A::if_negative(change, upper, sum); }) {
    return Lanes<A>(A::if_negative(change, upper, sum));
  } else {
    return Lanes<A>(A::to_floats(A::bit_xor(sum, A::bit_and(change, A::shift_signed(change, 31)))));
  }
}

/// For a value within bf16's range. Ties go away from zero: to even, they would need a 17th bit.
KEEL_DETAIL_ANY_SPACE
template <InstructionSet A>
KEEL_HD KEEL_INLINE void store_with_remainder(Access<A> io, bfloat16* weights,
                                              Remainder* remainders, Lanes<A> value) {
  auto bits = A::to_words(value.floats);
  auto rounded = A::wrap_add(bits, A::splat_word(0x8000));
  if constexpr (requires { A::store_halves(weights, rounded, remainders, bits); }) {
    A::store_halves(weights + io.index, rounded, remainders + io.index, bits);
  } else {
    io.store_upper(weights, rounded);
    io.store_upper(remainders, A::shift_left(bits, 16));
  }
}

/// What a run's random bits follow from.
struct RngSeed {
  std::int64_t seed = 0;
  RandomBits generator = RandomBits::hash;
};

/// Names the random bits for one array of a segment in one update. Runs depend on these exact
/// values. An element's bits follow from its index in its tensor, modulo 2^32.
struct RoundingRng {
  std::uint32_t start = 0;
  std::uint32_t key = 0;
  RandomBits generator = RandomBits::hash;
  std::uint8_t array = 0;  ///< 0 is the weights, and the slots follow.

  /// For a segment that starts `offset` elements into its tensor.
  KEEL_HD KEEL_INLINE static RoundingRng of(RngSeed source, std::int64_t update,
                                            std::uint64_t tensor, std::int64_t offset) {
    auto const seed = static_cast<std::uint64_t>(source.seed);
    std::uint64_t const keys = mix(mix(seed, static_cast<std::uint64_t>(update)), tensor);
    return {static_cast<std::uint32_t>(keys + static_cast<std::uint64_t>(offset)),
            static_cast<std::uint32_t>(keys >> 32), source.generator};
  }

  [[nodiscard]] KEEL_HD KEEL_INLINE RoundingRng for_array(int which) const {
    return {start, key, generator, static_cast<std::uint8_t>(which)};
  }

  /// Adds a uniform number below 2^16 to each element. Compilers draw once for all of its arrays,
  /// if they know the generator.
  KEEL_DETAIL_ANY_SPACE
  template <InstructionSet A>
  [[nodiscard]] KEEL_HD KEEL_INLINE typename A::W add_to(typename A::W sum, Access<A> io) const {
    std::uint32_t const first = start + static_cast<std::uint32_t>(io.index);
    return generator == RandomBits::hash ? add_hash<A>(sum, first, io.set.offsets())
                                         : A::wrap_add(sum, A::shift_right(quadratic(io), 16));
  }

  /// That generator's words, whose upper bits are the ones to use.
  ///
  /// x is uniform whatever the key, so x * x + key is exactly uniform too. Two elements' results
  /// differ by their distance times 2x and a constant, which scatters the upper bits.
  KEEL_DETAIL_ANY_SPACE
  template <InstructionSet A, std::same_as<typename A::W> W = typename A::W>
  [[nodiscard]] KEEL_HD KEEL_INLINE W quadratic(Access<A> io) const {
    std::uint32_t const first = start + static_cast<std::uint32_t>(io.index);
    std::uint32_t const slope = key | 1U;
    W x = A::wrap_add(A::splat_word(first * slope),
                      A::wrap_mul(io.set.offsets(), A::splat_word(slope)));
    x = A::wrap_add(A::wrap_mul(x, x), A::splat_word(key));
    // The lower bits repeat too soon to serve the slots, which take steps of a congruential
    // generator instead.
    std::uint32_t factor = 1;
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < max_slots; ++i) factor *= i < array ? 0x915f77f5U : 1U;
    if (array > 0) x = A::wrap_mul(x, A::splat_word(factor));
    return x;
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <InstructionSet A, std::same_as<typename A::W> W>
  [[nodiscard]] KEEL_HD KEEL_INLINE W add_hash(W sum, std::uint32_t first, W offsets) const {
    W x = A::wrap_add(A::splat_word(first), offsets);
    // The multipliers are Wellons's lowbias32. With only one, some lags correlate by 5%.
    x = A::wrap_mul(A::bit_xor(x, A::shift_right(x, 16)), A::splat_word(0x7feb352dU));
    x = A::bit_xor(A::bit_xor(x, A::splat_word(key)), A::shift_right(x, 15));
    x = A::wrap_mul(x, A::splat_word(0x846ca68bU));
    x = A::bit_xor(x, A::shift_right(x, 16));
    // A rounding is mostly decided by its highest few bits, and no two arrays share those.
    auto const shift = static_cast<std::uint8_t>(array < 3 ? 16 - 8 * array : 36 - 8 * array);
    if constexpr (requires { A::add_field(sum, x, shift); }) {
      return A::add_field(sum, x, shift);
    } else {
      if (shift > 0) x = A::shift_right(x, shift);
      return A::wrap_add(sum, shift == 16 ? x : A::bit_and(x, A::splat_word(0xffff)));
    }
  }
};

using Noise = RoundingRng;  // Released state policies had to spell this name.

}  // namespace detail

/// The random bits for one array in one update. They follow from the policy's `seed`, the update,
/// the tensor and the element's index, and so are the same on any back end and number of ranks.
using RoundingRng = detail::RoundingRng;

/// Stores one of the two neighbours of a value within bf16's range, so that the mean is the value.
KEEL_DETAIL_ANY_SPACE
template <ElementAccess Io>
KEEL_HD KEEL_INLINE void store_stochastically(Io io, bfloat16* array, typename Io::Value value,
                                              RoundingRng rng) {
  io.store_upper(array, rng.add_to(Io::Value::arithmetic::to_words(value.floats), io));
}

namespace detail {

using keel::store_stochastically;

/// What that stores.
KEEL_DETAIL_ANY_SPACE
template <InstructionSet A>
KEEL_HD KEEL_INLINE Lanes<A> round_stochastically(Access<A> io, Lanes<A> value, RoundingRng rng) {
  return (Bits<A>(rng.add_to(Bits<A>(value).words, io)) & 0xffff0000U).as_floats();
}

}  // namespace detail

namespace math {

/// What storing `x` as a `T` and loading it would give, for an `x` within `T`'s finite range.
KEEL_DETAIL_ANY_SPACE
template <Element T, Value V>
KEEL_HD KEEL_INLINE V round_to(V x) {
  using A = typename V::arithmetic;
  auto const bits = A::to_words(x.floats);
  if constexpr (dtype_of<T> == DType::bf16) {
    auto const odd = A::bit_and(A::shift_right(bits, 16), A::splat_word(1));
    auto const sum = A::wrap_add(A::wrap_add(bits, A::splat_word(0x7fff)), odd);
    return V(A::to_floats(A::bit_and(sum, A::splat_word(0xffff0000U))));
  } else if constexpr (dtype_of<T> == DType::f16) {
    // A sum with this has fp16's last place. Fast-math cannot see through the product with 1.
    V const power(A::to_floats(A::bit_and(bits, A::splat_word(detail::infinity_bits))));
    V const shift = (max)(power, 0x1p-14F) * 0x1p13F;
    V const size = (abs(x) + shift) * 1.0F - shift;
    auto const sign_bit = A::bit_and(bits, A::splat_word(~detail::magnitude_mask));
    return V(A::to_floats(A::bit_xor(A::to_words(size.floats), sign_bit)));
  } else {
    return x;
  }
}

}  // namespace math
}  // namespace keel

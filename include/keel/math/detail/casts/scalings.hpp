#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/casts/codes.hpp>

// How each scaling gets from a block's largest finite magnitude to its scale, and back.
namespace keel::detail {

/// a / b, correctly rounded even under fast-math.
KEEL_DETAIL_ANY_SPACE
template <Arithmetic A>
KEEL_HD KEEL_INLINE Lanes<A> quotient(Lanes<A> a, Lanes<A> b) {
  if constexpr (requires { A::quotient(a.floats, b.floats); }) {
    return Lanes<A>(A::quotient(a.floats, b.floats));
  } else {
#if !defined(__CUDA_ARCH__)
    asm volatile("" : "+m"(a), "+m"(b));  // So that no two quotients seem to share a divisor.
#endif
    return Bits<A>(a / b).as_floats();
  }
}

/// What a block's scale depends on, beside the block.
struct ScaleSettings {
  float scale;  ///< The tensor's, if it has one.
  float inverse;
  bool floor;  ///< MXFP8's rounding.
};

/// Each scaling has these, and most of:
///
///   tensor_scale(amax)              the scale of a whole tensor
///   scale(amax, settings)           what is stored for a block, as the bits of a `Stored`
///   multiplier(stored, settings)    takes values to the format's range
///   restore(x, factor(stored), settings)    takes them back
template <SmallFormat F, int Block, class Scale>
struct ScalingBase {
  using Format = F;
  using Stored = Scale;
  static constexpr int block = Block;  ///< The elements that share a scale, if that is fixed.

  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Lanes<A> restore(Lanes<A> x, Lanes<A> factor, ScaleSettings /*all*/) {
    return x * factor;
  }
};

template <class S>
concept Scaling = SmallFormat<typename S::Format>;

template <class S>
concept HasTensorScale = Scaling<S> && requires { S::tensor_scale(0U); };

/// One with an array of scales.
template <class S>
concept HasScales = Scaling<S> && !std::same_as<typename S::Stored, void>;

template <class S>
concept ScalesRows = HasScales<S> && S::block == 0;

template <SmallFormat F>
struct TensorScaling : ScalingBase<F, 0, void> {
  KEEL_HD static TensorScale tensor_scale(std::uint32_t amax) {
    return amax == 0 ? TensorScale{1, 1} : scale_for(F::largest, amax, 0);
  }
};

/// fp32 scales, for blocks or for rows. The scale never falls as amax grows, and it alone gives the
/// multiplier, so parts of a row can each propose theirs and the largest stays.
template <SmallFormat F, int Block>
struct FloatScaling : ScalingBase<F, Block, float> {
  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Bits<A> scale(Bits<A> amax, ScaleSettings /*all*/) {
    constexpr std::uint32_t least_amax = F::largest - (126U << 23);  // Keeps the scale normal.
    return Bits<A>(
        quotient(amax.at_least(least_amax).as_floats(), Bits<A>(F::largest).as_floats()));
  }
  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Lanes<A> multiplier(Bits<A> stored, ScaleSettings /*all*/) {
    return quotient(Lanes<A>(1.0F), stored.as_floats());
  }
  KEEL_HD KEEL_INLINE static float factor(std::uint32_t stored) { return bit_cast<float>(stored); }
};

template <SmallFormat F>
struct MxScaling : ScalingBase<F, mx_block, std::uint8_t> {
  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Bits<A> scale(Bits<A> amax, ScaleSettings all) {
    // A power of two needs no rounding up.
    return mx_scale_code<F>(amax & (all.floor ? infinity_bits : magnitude_mask));
  }
  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Lanes<A> multiplier(Bits<A> stored, ScaleSettings /*all*/) {
    return mx_multiplier(stored);
  }
  KEEL_HD KEEL_INLINE static float factor(std::uint32_t stored) {
    return static_cast<float>(e8m0::from_bits(static_cast<std::uint8_t>(stored)));
  }
};

/// The order of the operations is torchao's, and part of the result.
struct Nvfp4Scaling : ScalingBase<E2m1, 16, std::uint8_t> {
  static constexpr float largest_code = 6;
  static constexpr float largest_product = largest_code * 448;

  KEEL_HD static TensorScale tensor_scale(std::uint32_t amax) {
    if (amax == 0) return {1, 1};
    // Below this, a block with the least scale would have an infinite multiplier.
    auto const least_amax = bit_cast<std::uint32_t>(largest_product * 0x1p-118F);
    using One = Lanes<Scalar>;
    One const inverse =
        quotient(Bits<Scalar>(greatest(amax, least_amax)).as_floats(), One(largest_product));
    return {quotient(One(1.0F), inverse).floats.lane[0], inverse.floats.lane[0]};
  }
  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Bits<A> scale(Bits<A> amax, ScaleSettings all) {
    Lanes<A> const step = quotient(amax.as_floats(), Lanes<A>(largest_code));
    return nearest_codes<E4m3>(quotient(step, Lanes<A>(all.inverse)));
  }
  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Lanes<A> multiplier(Bits<A> stored, ScaleSettings all) {
    // A block whose scale is zero is multiplied by zero.
    Lanes<A> const divisor = finite_code_values<E4m3>(stored.at_least(1U));
    Bits<A> const keep = Bits<A>(0U) - stored.at_most(1U);
    return (Bits<A>(quotient(Lanes<A>(all.scale), divisor)) & keep).as_floats();
  }
  KEEL_HD KEEL_INLINE static float factor(std::uint32_t stored) {
    return code_values<E4m3>(Bits<Scalar>(stored)).floats.lane[0];
  }
  template <Arithmetic A>
  KEEL_HD KEEL_INLINE static Lanes<A> restore(Lanes<A> x, Lanes<A> factor, ScaleSettings all) {
    return (x * factor) * all.inverse;
  }
};

template <SmallFormat F>
using RowScaling = FloatScaling<F, 0>;
template <SmallFormat F>
using BlockScaling = FloatScaling<F, 128>;

/// The block of a row that a column is in.
template <Scaling S>
KEEL_HD constexpr std::int64_t block_of(std::int64_t col) {
  if constexpr (S::block == 0) {
    return 0;
  } else {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(col) / S::block);
  }
}

template <ScalesRows S>
KEEL_HD KEEL_INLINE std::uint32_t row_scale(std::uint32_t amax) {
  return S::scale(Bits<Scalar>(amax), {}).words.lane[0];
}

}  // namespace keel::detail

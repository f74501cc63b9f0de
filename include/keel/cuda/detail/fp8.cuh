#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/tuning.cuh>
#include <keel/math/detail/small_codes.hpp>

namespace keel::detail {

/// The low bytes of four words, the first lowest.
__device__ KEEL_INLINE std::uint32_t pack_low_bytes(std::uint32_t const* words) {
  return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40),
                     0x5410);
}

/// `nearest_codes` of four values, the first in the lowest byte.
template <SmallFormat F>
  requires(F::sign_place == 7)
__device__ KEEL_INLINE std::uint32_t pack_fp8(float a, float b, float c, float d) {
  if constexpr (compiled_architecture >= 89) {
    auto const pair = [](float low, float high) -> std::uint32_t {
      std::uint16_t codes;
      if constexpr (std::same_as<F, E4m3>) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
      }
      return codes;
    };
    return __byte_perm(pair(a, b), pair(c, d), 0x5410);
  } else {
    return pack_low_bytes(nearest_codes<F>(Lanes<Portable<4>>(Floats<4>{{a, b, c, d}})).words.lane);
  }
}

}  // namespace keel::detail

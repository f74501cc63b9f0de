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
    // In one statement, so that the second conversion also joins the halves.
    std::uint32_t codes;
    if constexpr (std::same_as<F, E4m3>) {
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
          "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(codes)
          : "f"(a), "f"(b), "f"(c), "f"(d));
    } else {
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e5m2x2.f32 low, %2, %1;\n"
          "cvt.rn.satfinite.e5m2x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(codes)
          : "f"(a), "f"(b), "f"(c), "f"(d));
    }
    return codes;
  } else {
    return pack_low_bytes(nearest_codes<F>(Lanes<Portable<4>>(Floats<4>{{a, b, c, d}})).words.lane);
  }
}

}  // namespace keel::detail

#pragma once

#if defined(__aarch64__) && !defined(__CUDA_ARCH__)

#include <arm_neon.h>

#include <concepts>
#include <cstdint>
#include <cstring>

#include <keel/math/access.hpp>

namespace keel::detail {

struct Neon {
  static constexpr int width = 4;
  union V {
    float32x4_t whole;
    float lane[width];
  };
  union W {
    uint32x4_t whole;
    std::uint32_t lane[width];
  };

  template <std::invocable<Neon> Task>
  __attribute__((flatten)) static void run(Task const& task) {
    task(Neon{});
  }

  static V splat(float x) { return out(vdupq_n_f32(x)); }
  static V add(V a, V b) { return out(vaddq_f32(in(a), in(b))); }
  static V sub(V a, V b) { return out(vsubq_f32(in(a), in(b))); }
  static V mul(V a, V b) { return out(sealed(vmulq_f32(in(a), in(b)))); }
  static V div(V a, V b) { return out(vdivq_f32(in(a), in(b))); }
  static V fma(V a, V b, V c) { return out(vfmaq_f32(in(c), in(a), in(b))); }
  static V sqrt(V a) { return out(vsqrtq_f32(in(a))); }

  static W to_words(V a) { return out_words(bits(a)); }
  static V to_floats(W a) { return out(in(a)); }
  static W splat_word(std::uint32_t x) { return out_words(vdupq_n_u32(x)); }
  static W offsets() { return {uint32x4_t{0, 1, 2, 3}}; }
  static W wrap_add(W a, W b) { return out_words(vaddq_u32(in(a), in(b))); }
  static W wrap_mul(W a, W b) { return out_words(vmulq_u32(in(a), in(b))); }
  static W bit_and(W a, W b) { return out_words(vandq_u32(in(a), in(b))); }
  static W bit_xor(W a, W b) { return out_words(veorq_u32(in(a), in(b))); }
  static W wrap_sub(W a, W b) { return out_words(vsubq_u32(in(a), in(b))); }
  static W bit_or(W a, W b) { return out_words(vorrq_u32(in(a), in(b))); }
  static W max_signed(W a, W b) {
    return out_words(vreinterpretq_u32_s32(vmaxq_s32(as_signed(a), as_signed(b))));
  }
  static W min_signed(W a, W b) {
    return out_words(vreinterpretq_u32_s32(vminq_s32(as_signed(a), as_signed(b))));
  }
  static W unless_zero(W a, W test) {
    return out_words(vandq_u32(in(a), vtstq_u32(in(test), in(test))));
  }
  static W spread_largest(W x) { return splat_word(largest_word(x)); }
  static std::uint32_t first_word(W x) { return vgetq_lane_u32(in(x), 0); }
  static std::uint32_t largest_word(W x) { return vmaxvq_u32(in(x)); }
  static std::uint32_t count_negative(W x) { return vaddvq_u32(vshrq_n_u32(in(x), 31)); }
  static W shift_left(W a, std::uint8_t n) { return out_words(in(a) << n); }
  static W shift_right(W a, std::uint8_t n) { return out_words(in(a) >> n); }
  static W shift_signed(W a, std::uint8_t n) {
    return out_words(vreinterpretq_u32_s32(as_signed(a) >> n));
  }

  static V if_less(V a, V b, V then, V otherwise) {
    return out(vbslq_f32(vcltq_f32(in(a), in(b)), in(then), in(otherwise)));
  }

  /// Moves lanes [gap, 2 * gap) to the front.
  static V move_down(V x, int gap) {
    return out(gap == 2 ? vextq_f32(in(x), in(x), 2) : vrev64q_f32(in(x)));
  }

  static V peak(V magnitude, V x) {
    return out(vmaxq_u32(vreinterpretq_u32_f32(in(magnitude)), magnitude_of(x)));
  }

  static bool any_above(V x, std::uint32_t limit) { return vmaxvq_u32(magnitude_of(x)) > limit; }

  /// The sums of neighbours: `a`'s, then `b`'s.
  static V pair_sums(V a, V b) { return out(vpaddq_f32(in(a), in(b))); }

  /// The larger of neighbouring words, in the same order.
  static W pair_largest(W a, W b) { return out_words(vpmaxq_u32(in(a), in(b))); }

  /// Assembly, because fast-math may turn `div` into a product with a reciprocal.
  static V quotient(V a, V b) {
    float32x4_t result;
    asm("fdiv %0.4s, %1.4s, %2.4s" : "=w"(result) : "w"(in(a)), "w"(in(b)));
    return out(result);
  }

  static V load(float const* from) { return out(vld1q_f32(from)); }
  static V load(half const* from) { return out(vcvt_f32_f16(vreinterpret_f16_u16(load16(from)))); }
  static V load(bfloat16 const* from) { return out(vshll_n_u16(load16(from), 16)); }
  static V load_bytes(std::uint8_t const* from) {
    return out(vcvtq_f32_u32(uint32x4_t{from[0], from[1], from[2], from[3]}));
  }

  static W load_codes(std::uint8_t const* from) {
    std::uint32_t bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    return out_words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes)))));
  }
  static void store_codes(std::uint8_t* to, W x) {
    uint16x4_t const halves = vmovn_u32(in(x));
    std::uint32_t const bytes =
        vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
    std::memcpy(to, &bytes, sizeof bytes);
  }

  static void store(float* to, V x) { vst1q_f32(to, in(x)); }
  static void store(half* to, V x) { store16(to, vreinterpret_u16_f16(vcvt_f16_f32(in(x)))); }
  static void store(bfloat16* to, V x) {
    uint32x4_t const odd = vandq_u32(vshrq_n_u32(bits(x), 16), vdupq_n_u32(1));
    uint32x4_t const rounded = vaddq_u32(vaddq_u32(bits(x), vdupq_n_u32(0x7fff)), odd);
    uint32x4_t const nan = vcgtq_u32(magnitude_of(x), vdupq_n_u32(infinity_bits));
    uint32x4_t const quiet = vorrq_u32(bits(x), vdupq_n_u32(0x00400000));
    store16(to, vshrn_n_u32(vbslq_u32(nan, quiet, rounded), 16));
  }
  static void store_upper(bfloat16* to, W x) { store16(to, vshrn_n_u32(in(x), 16)); }

 private:
  static float32x4_t in(V const& x) { return x.whole; }
  static V out(float32x4_t x) { return {x}; }
  static V out(uint32x4_t x) { return out(vreinterpretq_f32_u32(x)); }
  static uint32x4_t in(W const& x) { return x.whole; }
  static int32x4_t as_signed(W const& x) { return vreinterpretq_s32_u32(x.whole); }
  static W out_words(uint32x4_t x) { return {x}; }

  /// Stops the compiler from contracting a product, or from assuming that a value is finite.
  static float32x4_t sealed(float32x4_t x) {
    asm("" : "+w"(x));
    return x;
  }

  static uint32x4_t bits(V const& x) { return vreinterpretq_u32_f32(sealed(in(x))); }
  static uint32x4_t magnitude_of(V const& x) {
    return vandq_u32(bits(x), vdupq_n_u32(magnitude_mask));
  }
  static uint16x4_t load16(void const* from) {
    uint16x4_t x;
    std::memcpy(&x, from, sizeof x);
    return x;
  }
  static void store16(void* to, uint16x4_t x) { std::memcpy(to, &x, sizeof x); }
};

}  // namespace keel::detail

#endif

#pragma once

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)

#include <immintrin.h>

#include <concepts>
#include <cstdint>

#include <keel/cpu/detail/layers/stack.hpp>
#include <keel/math/access.hpp>

#define KEEL_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace keel::detail {

struct Avx2 {
  static constexpr int width = 8;
  union V {
    __m256_u whole;
    float lane[width];
  };
  union W {
    __m256i_u whole;
    std::uint32_t lane[width];
  };

  /// Compiles all that `task` does for this instruction set.
  template <std::invocable<Avx2> Task>
  KEEL_AVX2 __attribute__((flatten)) static void run(Task const& task) {
    align_stack();
    task(Avx2{});
  }

  KEEL_AVX2 static V splat(float x) { return out(_mm256_set1_ps(x)); }
  KEEL_AVX2 static V add(V a, V b) { return out(_mm256_add_ps(in(a), in(b))); }
  KEEL_AVX2 static V sub(V a, V b) { return out(_mm256_sub_ps(in(a), in(b))); }
  KEEL_AVX2 static V mul(V a, V b) { return out(sealed(_mm256_mul_ps(in(a), in(b)))); }
  KEEL_AVX2 static V div(V a, V b) { return out(_mm256_div_ps(in(a), in(b))); }
  KEEL_AVX2 static V fma(V a, V b, V c) { return out(_mm256_fmadd_ps(in(a), in(b), in(c))); }
  KEEL_AVX2 static V sqrt(V a) { return out(_mm256_sqrt_ps(in(a))); }

  KEEL_AVX2 static W to_words(V a) { return out_words(bits(a)); }
  KEEL_AVX2 static V to_floats(W a) { return out(in(a)); }
  KEEL_AVX2 static W splat_word(std::uint32_t x) {
    return out_words(__builtin_constant_p(x) != 0 ? held_words(x) : words(x));
  }
  KEEL_AVX2 static W offsets() { return out_words(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)); }
  KEEL_AVX2 static W wrap_add(W a, W b) { return out_words(_mm256_add_epi32(in(a), in(b))); }
  KEEL_AVX2 static W wrap_mul(W a, W b) { return out_words(_mm256_mullo_epi32(in(a), in(b))); }
  KEEL_AVX2 static W bit_and(W a, W b) { return out_words(_mm256_and_si256(in(a), in(b))); }
  KEEL_AVX2 static W bit_xor(W a, W b) { return out_words(_mm256_xor_si256(in(a), in(b))); }
  KEEL_AVX2 static W wrap_sub(W a, W b) { return out_words(_mm256_sub_epi32(in(a), in(b))); }
  KEEL_AVX2 static W bit_or(W a, W b) { return out_words(_mm256_or_si256(in(a), in(b))); }
  KEEL_AVX2 static W max_signed(W a, W b) { return out_words(_mm256_max_epi32(in(a), in(b))); }
  KEEL_AVX2 static W min_signed(W a, W b) { return out_words(_mm256_min_epi32(in(a), in(b))); }
  KEEL_AVX2 static W unless_zero(W a, W test) {
    return out_words(_mm256_sign_epi32(in(a), in(test)));
  }
  /// `largest_word` in every lane.
  KEEL_AVX2 static W spread_largest(W x) {
    KEEL_DETAIL_UNROLL
    for (int gap = width / 2; gap > 0; gap /= 2)
      x = max_signed(x, out_words(_mm256_castps_si256(in(move_down(to_floats(x), gap)))));
    return x;
  }
  KEEL_AVX2 static std::uint32_t first_word(W x) {
    return static_cast<std::uint32_t>(_mm256_cvtsi256_si32(in(x)));
  }
  KEEL_AVX2 static std::uint32_t largest_word(W x) { return first_word(spread_largest(x)); }
  KEEL_AVX2 static std::uint32_t count_negative(W x) {
    return static_cast<std::uint32_t>(
        __builtin_popcount(static_cast<unsigned>(_mm256_movemask_ps(in(to_floats(x))))));
  }
  KEEL_AVX2 static W shift_left(W a, std::uint8_t n) {
    return out_words(_mm256_slli_epi32(in(a), n));
  }
  KEEL_AVX2 static W shift_right(W a, std::uint8_t n) {
    return out_words(_mm256_srli_epi32(in(a), n));
  }
  KEEL_AVX2 static W shift_signed(W a, std::uint8_t n) {
    return out_words(_mm256_srai_epi32(in(a), n));
  }

  KEEL_AVX2 static V if_less(V a, V b, V then, V otherwise) {
    return out(_mm256_blendv_ps(in(otherwise), in(then), _mm256_cmp_ps(in(a), in(b), _CMP_LT_OQ)));
  }

  /// Chooses by the highest bit of `test`.
  KEEL_AVX2 static V if_negative(W test, W then, W otherwise) {
    return out(
        _mm256_blendv_ps(in(to_floats(otherwise)), in(to_floats(then)), in(to_floats(test))));
  }

  /// Assembly, because fast-math may swap the intrinsic's operands, and with them a NaN's fate.
  KEEL_AVX2 static V maximum(V a, V b) {
    __m256 larger;
    asm("vmaxps {%1, %2, %0|%0, %2, %1}" : "=x"(larger) : "x"(in(a)), "x"(in(b)));
    return out(larger);
  }

  /// Swaps lanes that lie `gap` apart, which moves [gap, 2 * gap) to the front.
  KEEL_AVX2 static V move_down(V x, int gap) {
    if (gap == 4) return out(_mm256_permute2f128_ps(in(x), in(x), 1));
    return out(gap == 2 ? _mm256_permute_ps(in(x), 0x4e) : _mm256_permute_ps(in(x), 0xb1));
  }

  KEEL_AVX2 static V peak(V magnitude, V x) {
    return out(_mm256_max_epu32(_mm256_castps_si256(in(magnitude)), magnitude_of(x)));
  }

  KEEL_AVX2 static bool any_above(V x, std::uint32_t limit) {
    return _mm256_movemask_epi8(_mm256_cmpgt_epi32(magnitude_of(x), words(limit))) != 0;
  }

  /// The sums of neighbours: `a`'s, then `b`'s.
  KEEL_AVX2 static V pair_sums(V a, V b) {
    return out(_mm256_permute4x64_epi64(_mm256_castps_si256(_mm256_hadd_ps(in(a), in(b))), 0xd8));
  }

  /// The larger of neighbouring words below 2^31, in the same order.
  KEEL_AVX2 static W pair_largest(W a, W b) {
    __m256 const even = _mm256_shuffle_ps(in(to_floats(a)), in(to_floats(b)), 0x88);
    __m256 const odd = _mm256_shuffle_ps(in(to_floats(a)), in(to_floats(b)), 0xdd);
    return out_words(_mm256_permute4x64_epi64(
        _mm256_max_epi32(_mm256_castps_si256(even), _mm256_castps_si256(odd)), 0xd8));
  }

  /// Assembly, because fast-math turns `div` into a product with an estimate.
  KEEL_AVX2 static V quotient(V a, V b) {
    __m256 result;
    asm("vdivps {%2, %1, %0|%0, %1, %2}" : "=x"(result) : "x"(in(a)), "x"(in(b)));
    return out(result);
  }

  KEEL_AVX2 static V load(float const* from) { return out(_mm256_loadu_ps(from)); }
  KEEL_AVX2 static V load(half const* from) { return out(_mm256_cvtph_ps(load16(from))); }
  KEEL_AVX2 static V load(bfloat16 const* from) {
    // A load can fill both halves, and then one shuffle does the rest.
    __m256i const places = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                             0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    return out(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(from)), places));
  }
  KEEL_AVX2 static V load_bytes(std::uint8_t const* from) {
    return out(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))));
  }

  KEEL_AVX2 static W load_codes(std::uint8_t const* from) {
    return out_words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }
  /// For words below 256.
  KEEL_AVX2 static void store_codes(std::uint8_t* to, W x) {
    __m128i const halves =
        _mm_packus_epi32(_mm256_castsi256_si128(in(x)), _mm256_extracti128_si256(in(x), 1));
    _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
  }

  KEEL_AVX2 static void store(float* to, V x) { _mm256_storeu_ps(to, in(x)); }
  KEEL_AVX2 static void store(half* to, V x) {
    store16(to, _mm256_cvtps_ph(in(x), _MM_FROUND_TO_NEAREST_INT));
  }
  KEEL_AVX2 static void store(bfloat16* to, V x) { store_upper(to, bf16_rounded(x)); }
  KEEL_AVX2 static void store_finite(bfloat16* to, V x) { store_upper_halves(to, rounded(x)); }
  KEEL_AVX2 static void store_upper(bfloat16* to, W x) { store_upper_halves(to, in(x)); }

  /// The upper halves of some words and the lower halves of others, with shuffles that serve both.
  KEEL_AVX2 static void store_halves(bfloat16* uppers, W upper, bfloat16* lowers, W lower) {
    __m256i const places = _mm256_setr_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100,
                                              0x0f0e0b0a07060302, 0x0d0c090805040100);
    __m256i both = _mm256_blend_epi16(in(lower), in(upper), 0xaa);
    both = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(both, places), 0xd8);
    store16(uppers, _mm256_castsi256_si128(both));
    store16(lowers, _mm256_extracti128_si256(both, 1));
  }

  /// Words whose upper halves are the nearest bf16 values.
  KEEL_AVX2 static W bf16_rounded(V x) {
    __m256i const nan = _mm256_cmpgt_epi32(magnitude_of(x), words(infinity_bits));
    __m256i const quiet = _mm256_or_si256(bits(x), words(0x00400000));
    return out_words(_mm256_blendv_epi8(rounded(x), quiet, nan));
  }

  KEEL_AVX2 static W load_pairs(bfloat16 const* from) {
    return out_words(_mm256_loadu_si256(reinterpret_cast<__m256i const*>(from)));
  }
  /// The upper halves of `even` and `odd`, in turn.
  KEEL_AVX2 static void store_pairs(bfloat16* to, W even, W odd) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_blend_epi16(_mm256_srli_epi32(in(even), 16), in(odd), 0xaa));
  }

 private:
  KEEL_AVX2 static __m256 in(V const& x) { return x.whole; }
  KEEL_AVX2 static V out(__m256 x) { return {x}; }
  KEEL_AVX2 static V out(__m256i x) { return out(_mm256_castsi256_ps(x)); }
  KEEL_AVX2 static __m256i in(W const& x) { return x.whole; }
  KEEL_AVX2 static W out_words(__m256i x) { return {x}; }

  /// Stops the compiler from contracting a product, or from assuming that a value is finite.
  KEEL_AVX2 static __m256 sealed(__m256 x) {
    asm("" : "+x"(x));
    return x;
  }

  KEEL_AVX2 static __m256i bits(V const& x) { return _mm256_castps_si256(sealed(in(x))); }
  KEEL_AVX2 static __m256i words(std::uint32_t x) { return _mm256_set1_epi32(static_cast<int>(x)); }
  /// For a constant that g++ 12 would otherwise build afresh in every iteration.
  KEEL_AVX2 static __m256i held_words(std::uint32_t x) {
    return _mm256_castps_si256(sealed(_mm256_castsi256_ps(words(x))));
  }
  KEEL_AVX2 static __m256i magnitude_of(V const& x) {
    return _mm256_and_si256(bits(x), words(magnitude_mask));
  }
  KEEL_AVX2 static __m256i rounded(V const& x) {
    __m256i const odd = _mm256_srli_epi32(_mm256_slli_epi32(bits(x), 15), 31);
    return _mm256_add_epi32(_mm256_add_epi32(bits(x), held_words(0x7fff)), odd);
  }
  KEEL_AVX2 static void store_upper_halves(void* to, __m256i x) {
    x = _mm256_shuffle_epi8(x, _mm256_set1_epi64x(0x0f0e0b0a07060302));
    store16(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(x, 0x08)));
  }
  KEEL_AVX2 static __m128i load16(void const* from) {
    return _mm_loadu_si128(static_cast<__m128i const*>(from));
  }
  KEEL_AVX2 static void store16(void* to, __m128i x) {
    _mm_storeu_si128(static_cast<__m128i*>(to), x);
  }
};

}  // namespace keel::detail

#undef KEEL_AVX2

#endif

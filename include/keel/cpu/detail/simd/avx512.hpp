#pragma once

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)

#include <immintrin.h>

#include <concepts>
#include <cstdint>

#include <keel/cpu/detail/layers/stack.hpp>
#include <keel/math/access.hpp>

#define KEEL_AVX512 __attribute__((target("avx512f,avx512bw,avx2,fma,f16c")))

namespace keel::detail {

/// Uses AVX-512F and BW. The `maskz` forms with every lane on are the plain instructions; g++ 12
/// warns of uninitialised values inside the unmasked intrinsics.
struct Avx512 {
  static constexpr int width = 16;
  static constexpr bool stores_low_bytes = true;  ///< `store_codes` takes any words.
  union V {
    __m512_u whole;
    float lane[width];
  };
  union W {
    __m512i_u whole;
    std::uint32_t lane[width];
  };

  /// Compiles all that `task` does for this instruction set.
  template <std::invocable<Avx512> Task>
  KEEL_AVX512 __attribute__((flatten)) static void run(Task const& task) {
    align_stack();
    task(Avx512{});
  }

  KEEL_AVX512 static V splat(float x) { return out(_mm512_set1_ps(x)); }
  KEEL_AVX512 static V add(V a, V b) { return out(_mm512_add_ps(in(a), in(b))); }
  KEEL_AVX512 static V sub(V a, V b) { return out(_mm512_sub_ps(in(a), in(b))); }
  KEEL_AVX512 static V mul(V a, V b) { return out(sealed(_mm512_mul_ps(in(a), in(b)))); }
  KEEL_AVX512 static V div(V a, V b) { return out(_mm512_div_ps(in(a), in(b))); }
  KEEL_AVX512 static V fma(V a, V b, V c) { return out(_mm512_fmadd_ps(in(a), in(b), in(c))); }
  KEEL_AVX512 static V sqrt(V a) { return out(_mm512_maskz_sqrt_ps(all, in(a))); }

  KEEL_AVX512 static W to_words(V a) { return out_words(bits(a)); }
  KEEL_AVX512 static V to_floats(W a) { return out(in(a)); }
  KEEL_AVX512 static W splat_word(std::uint32_t x) {
    return out_words(__builtin_constant_p(x) != 0 ? held_words(x) : words(x));
  }
  KEEL_AVX512 static W offsets() {
    return out_words(_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0));
  }
  KEEL_AVX512 static W wrap_add(W a, W b) { return out_words(_mm512_add_epi32(in(a), in(b))); }
  KEEL_AVX512 static W wrap_mul(W a, W b) { return out_words(_mm512_mullo_epi32(in(a), in(b))); }
  KEEL_AVX512 static W bit_and(W a, W b) { return out_words(_mm512_and_si512(in(a), in(b))); }
  KEEL_AVX512 static W bit_xor(W a, W b) { return out_words(_mm512_xor_si512(in(a), in(b))); }
  KEEL_AVX512 static W wrap_sub(W a, W b) { return out_words(_mm512_sub_epi32(in(a), in(b))); }
  KEEL_AVX512 static W bit_or(W a, W b) { return out_words(_mm512_or_si512(in(a), in(b))); }
  KEEL_AVX512 static W max_signed(W a, W b) {
    return out_words(_mm512_maskz_max_epi32(all, in(a), in(b)));
  }
  KEEL_AVX512 static W min_signed(W a, W b) {
    return out_words(_mm512_maskz_min_epi32(all, in(a), in(b)));
  }
  KEEL_AVX512 static W unless_zero(W a, W test) {
    return out_words(_mm512_maskz_mov_epi32(_mm512_test_epi32_mask(in(test), in(test)), in(a)));
  }
  /// `largest_word` in every lane.
  KEEL_AVX512 static W spread_largest(W x) {
    KEEL_DETAIL_UNROLL
    for (int gap = width / 2; gap > 0; gap /= 2)
      x = max_signed(x, out_words(_mm512_castps_si512(in(move_down(to_floats(x), gap)))));
    return x;
  }
  KEEL_AVX512 static std::uint32_t first_word(W x) {
    return static_cast<std::uint32_t>(_mm512_cvtsi512_si32(in(x)));
  }
  KEEL_AVX512 static std::uint32_t largest_word(W x) { return first_word(spread_largest(x)); }
  KEEL_AVX512 static std::uint32_t count_negative(W x) {
    return static_cast<std::uint32_t>(__builtin_popcount(_mm512_cmplt_epi32_mask(in(x), words(0))));
  }
  KEEL_AVX512 static W shift_left(W a, std::uint8_t n) {
    return out_words(_mm512_maskz_slli_epi32(all, in(a), n));
  }
  KEEL_AVX512 static W shift_right(W a, std::uint8_t n) {
    return out_words(_mm512_maskz_srli_epi32(all, in(a), n));
  }
  KEEL_AVX512 static W shift_signed(W a, std::uint8_t n) {
    return out_words(_mm512_maskz_srai_epi32(all, in(a), n));
  }

  KEEL_AVX512 static V if_less(V a, V b, V then, V otherwise) {
    __mmask16 const less = _mm512_cmp_ps_mask(in(a), in(b), _CMP_LT_OQ);
    return out(_mm512_mask_blend_ps(less, in(otherwise), in(then)));
  }

  /// Assembly, because fast-math may swap the intrinsic's operands, and with them a NaN's fate.
  KEEL_AVX512 static V maximum(V a, V b) {
    __m512 larger;
    asm("vmaxps {%1, %2, %0|%0, %2, %1}" : "=v"(larger) : "v"(in(a)), "v"(in(b)));
    return out(larger);
  }

  /// Swaps lanes that lie `gap` apart, which moves [gap, 2 * gap) to the front.
  KEEL_AVX512 static V move_down(V x, int gap) {
    if (gap == 8) return out(_mm512_maskz_shuffle_f32x4(all, in(x), in(x), 0x4e));
    if (gap == 4) return out(_mm512_maskz_shuffle_f32x4(all, in(x), in(x), 0xb1));
    return out(gap == 2 ? _mm512_maskz_permute_ps(all, in(x), 0x4e)
                        : _mm512_maskz_permute_ps(all, in(x), 0xb1));
  }

  KEEL_AVX512 static V peak(V magnitude, V x) {
    return out(_mm512_maskz_max_epu32(all, _mm512_castps_si512(in(magnitude)), magnitude_of(x)));
  }

  KEEL_AVX512 static bool any_above(V x, std::uint32_t limit) {
    return _mm512_cmpgt_epi32_mask(magnitude_of(x), words(limit)) != 0;
  }

  /// The sums of neighbours: `a`'s, then `b`'s.
  KEEL_AVX512 static V pair_sums(V a, V b) {
    __m512i const even =
        _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    __m512i const odd = _mm512_add_epi32(even, words(1));
    return out(_mm512_add_ps(_mm512_permutex2var_ps(in(a), even, in(b)),
                             _mm512_permutex2var_ps(in(a), odd, in(b))));
  }

  /// The larger of neighbouring words below 2^31, in the same order.
  KEEL_AVX512 static W pair_largest(W a, W b) {
    __m512i const even =
        _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    __m512i const odd = _mm512_add_epi32(even, words(1));
    return max_signed(out_words(_mm512_permutex2var_epi32(in(a), even, in(b))),
                      out_words(_mm512_permutex2var_epi32(in(a), odd, in(b))));
  }

  /// Assembly, because fast-math turns `div` into a product with an estimate.
  KEEL_AVX512 static V quotient(V a, V b) {
    __m512 result;
    asm("vdivps {%2, %1, %0|%0, %1, %2}" : "=v"(result) : "v"(in(a)), "v"(in(b)));
    return out(result);
  }

  KEEL_AVX512 static V load(float const* from) { return out(_mm512_loadu_ps(from)); }
  KEEL_AVX512 static V load(half const* from) {
    return out(_mm512_maskz_cvtph_ps(all, load16(from)));
  }
  KEEL_AVX512 static V load(bfloat16 const* from) {
    __m512i const places = _mm512_set_epi16(15, 0, 14, 0, 13, 0, 12, 0, 11, 0, 10, 0, 9, 0, 8, 0, 7,
                                            0, 6, 0, 5, 0, 4, 0, 3, 0, 2, 0, 1, 0, 0, 0);
    return out(
        _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, places, _mm512_castsi256_si512(load16(from))));
  }
  KEEL_AVX512 static V load_bytes(std::uint8_t const* from) {
    __m128i const bytes = _mm_loadu_si128(reinterpret_cast<__m128i const*>(from));
    return out(_mm512_maskz_cvtepi32_ps(all, _mm512_maskz_cvtepu8_epi32(all, bytes)));
  }

  KEEL_AVX512 static W load_codes(std::uint8_t const* from) {
    return out_words(
        _mm512_maskz_cvtepu8_epi32(all, _mm_loadu_si128(reinterpret_cast<__m128i const*>(from))));
  }
  /// For words below 256.
  KEEL_AVX512 static void store_codes(std::uint8_t* to, W x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(all, in(x)));
  }

  KEEL_AVX512 static void store(float* to, V x) { _mm512_storeu_ps(to, in(x)); }
  KEEL_AVX512 static void store(half* to, V x) {
    store16(to, _mm512_maskz_cvtps_ph(all, in(x), _MM_FROUND_TO_NEAREST_INT));
  }
  KEEL_AVX512 static void store(bfloat16* to, V x) { store_upper(to, bf16_rounded(x)); }
  KEEL_AVX512 static void store_finite(bfloat16* to, V x) { store_upper_halves(to, rounded(x)); }
  KEEL_AVX512 static void store_upper(bfloat16* to, W x) { store_upper_halves(to, in(x)); }

  /// Words whose upper halves are the nearest bf16 values. Not the BF16 extension's conversion,
  /// which flushes subnormals.
  KEEL_AVX512 static W bf16_rounded(V x) {
    __mmask16 const nan = _mm512_cmpgt_epi32_mask(magnitude_of(x), words(infinity_bits));
    return out_words(_mm512_mask_or_epi32(rounded(x), nan, bits(x), words(0x00400000)));
  }

  KEEL_AVX512 static W load_pairs(bfloat16 const* from) {
    return out_words(_mm512_loadu_si512(from));
  }
  /// The upper halves of `even` and `odd`, in turn.
  KEEL_AVX512 static void store_pairs(bfloat16* to, W even, W odd) {
    _mm512_storeu_si512(to,
                        _mm512_mask_blend_epi16(0xaaaaaaaa, in(shift_right(even, 16)), in(odd)));
  }

 private:
  static constexpr __mmask16 all = 0xffff;

  KEEL_AVX512 static __m512 in(V const& x) { return x.whole; }
  KEEL_AVX512 static V out(__m512 x) { return {x}; }
  KEEL_AVX512 static V out(__m512i x) { return out(_mm512_castsi512_ps(x)); }
  KEEL_AVX512 static __m512i in(W const& x) { return x.whole; }
  KEEL_AVX512 static W out_words(__m512i x) { return {x}; }

  /// Stops the compiler from contracting a product, or from assuming that a value is finite.
  KEEL_AVX512 static __m512 sealed(__m512 x) {
    asm("" : "+v"(x));
    return x;
  }

  KEEL_AVX512 static __m512i bits(V const& x) { return _mm512_castps_si512(sealed(in(x))); }
  KEEL_AVX512 static __m512i words(std::uint32_t x) {
    return _mm512_set1_epi32(static_cast<int>(x));
  }
  /// For a constant that g++ 12 would otherwise build afresh in every iteration.
  KEEL_AVX512 static __m512i held_words(std::uint32_t x) {
    return _mm512_castps_si512(sealed(_mm512_castsi512_ps(words(x))));
  }
  KEEL_AVX512 static __m512i magnitude_of(V const& x) {
    return _mm512_and_si512(bits(x), words(magnitude_mask));
  }
  KEEL_AVX512 static __m512i rounded(V const& x) {
    __mmask16 const odd = _mm512_test_epi32_mask(bits(x), words(0x10000));
    return _mm512_mask_add_epi32(_mm512_add_epi32(bits(x), words(0x7fff)), odd, bits(x),
                                 words(0x8000));
  }
  KEEL_AVX512 static void store_upper_halves(void* to, __m512i x) {
    __m512i const odd = _mm512_castsi256_si512(
        _mm256_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31));
    store16(to, _mm512_maskz_extracti64x4_epi64(0xf, _mm512_permutexvar_epi16(odd, x), 0));
  }
  KEEL_AVX512 static __m256i load16(void const* from) {
    return _mm256_loadu_si256(static_cast<__m256i const*>(from));
  }
  KEEL_AVX512 static void store16(void* to, __m256i x) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), x);
  }
};

}  // namespace keel::detail

#undef KEEL_AVX512

#endif

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/casts/pieces.cuh>
#include <keel/cuda/detail/fp8.cuh>
#include <keel/math/detail/casts/plan.hpp>

#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 || \
    defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define KEEL_DETAIL_CONVERTS_FP4
#endif

// From a piece of values to its codes.
namespace keel::detail {

template <SmallFormat F>
using CodePiece = CastPiece<piece_size / codes_per_byte<F>>;

template <Element T>
inline constexpr std::uint32_t magnitudes_in_word = sizeof(T) == 4 ? magnitude_mask : 0x7fff7fffU;

/// Element `i`, as the bits of a float.
template <Element T>
__device__ KEEL_INLINE std::uint32_t bits_in(PieceOf<T> const& piece, int i) {
  if constexpr (sizeof(T) == 4) {
    return piece.word[i];
  } else {
    uint2 const pair = widen_pair<T>(piece.word[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }
}

/// Its magnitude times `multiplier`.
template <Element T>
__device__ KEEL_INLINE Bits<Scalar> scaled_size(PieceOf<T> const& piece, int i, float multiplier) {
  float size;  // In assembly, so that it becomes a mere modifier of the product, and never flushes.
  asm("abs.f32 %0, %1;" : "=f"(size) : "f"(__uint_as_float(bits_in<T>(piece, i))));
  return __float_as_uint(math::mul(size, multiplier));
}

/// The signs of a word of codes, whose first element is `first`.
template <SmallFormat F, Element T>
__device__ KEEL_INLINE std::uint32_t sign_word(PieceOf<T> const& piece, int first) {
  constexpr int size = sizeof(T);
  constexpr int step = codes_per_byte<F>;
  auto const two = [&](int a, int b) {
    return __byte_perm(piece.word[a * size / 4], piece.word[b * size / 4],
                       (a * size + size - 1) % 4 | (4 + (b * size + size - 1) % 4) << 4);
  };
  auto const four = [&](int i) {
    return __byte_perm(two(i, i + step), two(i + 2 * step, i + 3 * step), 0x5410) & 0x80808080U;
  };
  return step == 1 ? four(first) : four(first) >> 4 | four(first + 1);
}

/// The larger magnitudes of two words' elements, with any sign. A NaN is the largest.
template <Element T>
__device__ KEEL_INLINE std::uint32_t larger_in_words(std::uint32_t a, std::uint32_t b) {
  constexpr std::uint32_t mask = magnitudes_in_word<T>;
  if constexpr (compiled_architecture < 86) {
    a = sizeof(T) == 4 ? greatest(a & mask, b & mask) : __vmaxu2(a & mask, b & mask);
  } else if constexpr (std::same_as<T, float>) {
    asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (std::same_as<T, half>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

/// The largest magnitude, as the bits of a float.
template <Element T>
__device__ KEEL_INLINE std::uint32_t piece_amax(PieceOf<T> const& piece) {
  std::uint32_t top = piece.word[0];
#pragma unroll
  for (int i = 1; i < piece.words; ++i) top = larger_in_words<T>(top, piece.word[i]);
  if constexpr (sizeof(T) == 2) top = widen_pair<T>(larger_in_words<T>(top, top << 16)).y;
  return top & magnitude_mask;
}

/// The elements that are not zero.
template <Element T>
__device__ KEEL_INLINE int count_non_zero(PieceOf<T> const& piece) {
  std::uint32_t counts = 0;
#pragma unroll
  for (std::uint32_t const word : piece.word) {
    std::uint32_t const sizes = word & magnitudes_in_word<T>;
    counts += sizeof(T) == 4 ? least(sizes, 1U) : __vminu2(sizes, 0x00010001U);
  }
  return static_cast<int>((counts & 0xffffU) + (counts >> 16));
}

template <SmallFormat F>
__device__ KEEL_INLINE int count_non_zero_codes(CodePiece<F> const& codes) {
  constexpr std::uint32_t sizes = codes_per_byte<F> == 1 ? 0x7f7f7f7fU : 0x77777777U;
  std::uint32_t flags = 0;
#pragma unroll
  for (int i = 0; i < codes.words; ++i) flags |= (((codes.word[i] & sizes) + sizes) & ~sizes) >> i;
  return __popc(flags);
}

template <SmallFormat F, Element T>
__device__ KEEL_INLINE CodePiece<F> nearest_piece(PieceOf<T> const& piece, float multiplier) {
  [[maybe_unused]] auto const x = [&](int i) {
    return math::mul(__uint_as_float(bits_in<T>(piece, i)), multiplier);
  };
  CodePiece<F> codes{};
  if constexpr (codes_per_byte<F> == 1) {
#pragma unroll
    for (int i = 0; i < piece_size; i += 4)
      codes.word[i / 4] = pack_fp8<F>(x(i), x(i + 1), x(i + 2), x(i + 3));
  } else {
#if defined(KEEL_DETAIL_CONVERTS_FP4)
#pragma unroll
    for (int i = 0; i < piece_size; i += 8) {
      asm("{ .reg .b8 a, b, c, d;\n"
          "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;\n"
          "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5; cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;\n"
          "mov.b32 %0, {a, b, c, d}; }"
          : "=r"(codes.word[i / 8])
          : "f"(x(i)), "f"(x(i + 1)), "f"(x(i + 2)), "f"(x(i + 3)), "f"(x(i + 4)), "f"(x(i + 5)),
            "f"(x(i + 6)), "f"(x(i + 7)));
    }
#else
#pragma unroll
    for (int i = 0; i < piece_size; ++i) {
      if (i % 8 == 0) codes.word[i / 8] = sign_word<F, T>(piece, i);
      Bits<Scalar> const code = round_nearest<F>(scaled_size<T>(piece, i, multiplier)) - whole_bits;
      codes.word[i / 8] += code.words.lane[0] << (i % 8 * 4);
    }
#endif
  }
  return codes;
}

// These are long or rare, and so out of line.

template <SmallFormat F, Element T>
__device__ __noinline__ CodePiece<F> stochastic_piece(PieceOf<T> piece, float multiplier,
                                                      std::uint32_t start, std::uint32_t key) {
  constexpr int size = 4 * codes_per_byte<F>;
  constexpr int used = size * sizeof(T) / 4;
  CodePiece<F> codes{};
  // A word at a time, with the rest moved up, because all 16 hashes at once would spill.
#pragma unroll 1
  for (int first = 0; first < piece_size; first += size) {
    std::uint32_t word = sign_word<F, T>(piece, 0);
#pragma unroll
    for (int i = 0; i < size; ++i) {
      Bits<Scalar> const code =
          round_stochastically<F>(scaled_size<T>(piece, i, multiplier), {start, key}, {first + i});
      word += code.words.lane[0] << (i * 32 / size);
    }
#pragma unroll
    for (int i = used; i < piece.words; ++i) piece.word[i - used] = piece.word[i];
#pragma unroll
    for (int i = 1; i < codes.words; ++i) codes.word[i - 1] = codes.word[i];
    codes.word[codes.words - 1] = word;
  }
  return codes;
}

template <Element T>
__device__ __noinline__ std::uint32_t amax_of_finite(PieceOf<T> piece) {
  std::uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < piece_size; ++i) {
    std::uint32_t const size = bits_in<T>(piece, i) & magnitude_mask;
    if (size < infinity_bits) amax = greatest(amax, size);
  }
  return amax;
}

template <SmallFormat F, Element T>
__device__ __noinline__ CodePiece<F> with_non_finite_codes(PieceOf<T> piece, CodePiece<F> codes) {
  constexpr int code_bits = F::sign_place + 1;
#pragma unroll
  for (int i = 0; i < piece_size; ++i) {
    std::uint32_t const bits = bits_in<T>(piece, i);
    if ((bits & magnitude_mask) < infinity_bits) continue;
    std::uint32_t& word = codes.word[i * code_bits / 32];
    int const place = i * code_bits % 32;
    word = (word & ~(((1U << code_bits) - 1) << place)) | non_finite_code<F>(bits) << place;
  }
  return codes;
}

/// How many elements are not finite, and in the upper 16 bits how many others saturate.
template <SmallFormat F, Element T>
__device__ __noinline__ std::uint32_t count_too_large(PieceOf<T> piece, float multiplier) {
  std::uint32_t counts = 0;
#pragma unroll
  for (int i = 0; i < piece_size; ++i) {
    if ((bits_in<T>(piece, i) & magnitude_mask) >= infinity_bits) {
      counts += 1;
    } else if (scaled_size<T>(piece, i, multiplier).words.lane[0] > F::last_finite) {
      counts += 1U << 16;
    }
  }
  return counts;
}

template <Element T>
__device__ KEEL_INLINE std::uint32_t finite_piece_amax(PieceOf<T> const& piece) {
  std::uint32_t const amax = piece_amax<T>(piece);
  return amax < infinity_bits ? amax : amax_of_finite<T>(piece);
}

/// The largest among `Threads` neighbours. All lanes call together.
template <int Threads>
__device__ KEEL_INLINE std::uint32_t largest_among(std::uint32_t x) {
  if constexpr (Threads == warp_threads && compiled_architecture >= 80) {
    asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(x));
  } else {
#pragma unroll
    for (int gap = 1; gap < Threads; gap *= 2) x = greatest(x, __shfl_xor_sync(whole_warp, x, gap));
  }
  return x;
}

/// Casts a thread's pieces, and counts.
template <Scaling S, Element T>
class PieceEncoder {
 public:
  using F = typename S::Format;

  /// A piece's codes, and what is stored for its scale.
  struct Result {
    CodePiece<F> codes;
    std::uint32_t scale;
  };

  __device__ KEEL_INLINE explicit PieceEncoder(CastPlan<T> const& plan)
      : plan_(plan), settings_(scale_settings<S>(plan.tensor, plan.floor)) {}

  /// `index` numbers its first element. `scale` is a row's; blocks find their own, so all lanes
  /// call together.
  __device__ KEEL_INLINE Result operator()(PieceOf<T> piece, std::uint32_t index,
                                           std::uint32_t scale = 0) {
    std::uint32_t amax = piece_amax<T>(piece);
    bool const faulty = amax >= infinity_bits;
    if (faulty) amax = amax_of_finite<T>(piece);

    float multiplier = settings_.scale;
    if constexpr (S::block > 0) {
      Bits<Scalar> const block_amax = largest_among<S::block / piece_size>(amax);
      scale = S::scale(block_amax, settings_).words.lane[0];
    }
    if constexpr (HasScales<S>)
      multiplier = S::multiplier(Bits<Scalar>(scale), settings_).floats.lane[0];

    CodePiece<F> codes =
        plan_.stochastic
            ? stochastic_piece<F, T>(piece, multiplier, plan_.rng.start + index, plan_.rng.key)
            : nearest_piece<F, T>(piece, multiplier);

    if (faulty) {
      codes = with_non_finite_codes<F, T>(piece, codes);
      if constexpr (codes_per_byte<F> == 2) scale = E4m3::nan_code;
    }
    if (plan_.counting()) {
      amax_ = greatest(amax_, amax);
      if (faulty || magnitude_bits(math::mul(__uint_as_float(amax), multiplier)) > F::last_finite) {
        std::uint32_t const counts = count_too_large<F, T>(piece, multiplier);
        non_finite_ += counts & 0xffffU;
        saturated_ += counts >> 16;
      }
      int const kept = count_non_zero_codes<F>(codes);
      if (kept < piece_size) flushed_ += count_non_zero<T>(piece) - kept;
    }
    return {codes, scale};
  }

  /// Adds the block's counts to the plan's, with one atomic for each that is not zero. All threads
  /// call together.
  __device__ KEEL_INLINE void finish() const {
    if (!plan_.counting()) return;
    __shared__ CastCounts total;
    if (threadIdx.x == 0) total = {blockIdx.x == 0 ? plan_.template rounded<S>() : 0, 0, 0, 0, 0};
    __syncthreads();
    CastCounts const warps{0, warp_sum(saturated_), warp_sum(flushed_), warp_sum(non_finite_),
                           largest_among<warp_threads>(amax_)};
    if (lane_id() == 0) total.merge<AtomicCombine>(warps);
    __syncthreads();
    if (threadIdx.x == 0) plan_.add(total);
  }

 private:
  __device__ KEEL_INLINE static std::uint64_t warp_sum(std::uint64_t x) {
    if (!__any_sync(whole_warp, x != 0)) return 0;
#pragma unroll
    for (int gap = 1; gap < warp_threads; gap *= 2) x += __shfl_xor_sync(whole_warp, x, gap);
    return x;
  }

  CastPlan<T> const& plan_;
  ScaleSettings settings_;
  std::uint32_t amax_ = 0;
  std::uint32_t saturated_ = 0;
  std::uint32_t flushed_ = 0;
  std::uint32_t non_finite_ = 0;
};

}  // namespace keel::detail

#undef KEEL_DETAIL_CONVERTS_FP4

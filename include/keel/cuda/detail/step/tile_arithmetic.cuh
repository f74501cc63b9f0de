#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/table.hpp>
#include <keel/cuda/detail/launch.cuh>
#include <keel/math/lanes.hpp>

namespace keel::detail {

/// The `Arithmetic` of a warp on a tile of 256 elements, eight in each thread. All lanes call
/// together.
///
/// ptxas gives each `div.rn` and `sqrt.rn` a branch and a call of its own, which zeros take too.
/// Here a thread refines eight estimates side by side, to the same correctly rounded results, and
/// asks once whether they were all in range.
struct TileArithmetic : Portable<8> {
  static constexpr int elements = width * warp_threads;

  /// Markstein's iteration, which is exact from any estimate within PTX's error bound. The scaling
  /// keeps a subnormal's residual exact, and what is negative or past 2^64 comes out as NaN.
  __device__ KEEL_INLINE static V sqrt(V x) {
    V const roots = generate([&](int i) {
      float estimate = math::fma(x.lane[i], 0x1p64F, 0x1p-126F);  // Finite for a zero too.
      asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(estimate));
      float const square = math::mul(x.lane[i], 0x1p64F);
      float root = math::mul(square, estimate);
      float slope = math::mul(estimate, 0.5F);
      float const error = math::fma(negated(root), slope, 0.5F);
      root = math::fma(root, error, root);
      slope = math::fma(slope, error, slope);
      return math::mul(math::fma(negated(math::fma(root, root, negated(square))), slope, root),
                       0x1p-32F);
    });
    bool sound = true;
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < width; i += 2) sound &= !either_is_nan(roots.lane[i], roots.lane[i + 1]);
    if (__all_sync(whole_warp, sound) != 0) [[likely]]
      return roots;
    return one_by_one(x, x, [](float a, float /*b*/) { return math::sqrt(a); });
  }

  /// Markstein's sequence, on a scaled dividend. It holds for a divisor between 0 and 2^40 and a
  /// quotient that scales back exactly, if the refined inverse is correctly rounded. From any
  /// estimate within PTX's bound it is, unless the error is 2^-24 and the refinement meets a tie.
  __device__ KEEL_INLINE static V div(V a, V b) {
    bool sound = true;
    V lost;  // In scaling back.
    V const quotients = generate([&](int i) {
      float const dividend = math::mul(a.lane[i], 0x1p64F);
      float const divisor = b.lane[i];
      float inverse;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
      float const error = math::fma(negated(divisor), inverse, 1.0F);
      inverse = math::fma(inverse, error, inverse);
      float scaled = math::mul(dividend, inverse);
      // The excess and not the remainder, so that a zero keeps its sign.
      scaled = math::fma(negated(math::fma(divisor, scaled, negated(dividend))), inverse, scaled);
      float const quotient = math::mul(scaled, 0x1p-64F);
      sound &= inverse > 0x1p-40F;
      sound &= error != 0x1p-24F;
      lost.lane[i] = math::fma(quotient, 0x1p64F, negated(scaled));
      return quotient;
    });
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < width; i += 2) sound &= both_are_zero(lost.lane[i], lost.lane[i + 1]);
    if (__all_sync(whole_warp, sound) != 0) [[likely]]
      return quotients;
    return one_by_one(a, b, [](float x, float y) { return math::div(x, y); });
  }

  /// One instruction for each of the three fields in common use. Their mask joins the hash's last
  /// step, if the compiler cannot move it.
  __device__ KEEL_INLINE static W add_field(W sum, W words, std::uint8_t shift) {
    return fill_lanes<W>([&](int i) {
      std::uint32_t const word = words.lane[i];
      std::uint32_t low_bytes;
      asm("and.b32 %0, %1, 0xffffff;" : "=r"(low_bytes) : "r"(word));
      if (shift == 0) return __dp2a_lo(low_bytes, 1U, sum.lane[i]);
      return sum.lane[i] + (shift == 8 ? low_bytes >> 8 : (word >> shift) & 0xffffU);
    });
  }

  /// One instruction from sm_90 on.
  __device__ KEEL_INLINE static W above(W a, W b) {
    return fill_lanes<W>([&](int i) {
      return static_cast<std::uint32_t>(
          __viaddmax_s32(static_cast<int>(a.lane[i]), -static_cast<int>(b.lane[i]), 0));
    });
  }

  /// A vote, so that the whole warp takes the same path. `limit` is a finite float's bits.
  template <int Width>
  __device__ KEEL_INLINE static bool any_above(Floats<Width> x, std::uint32_t limit) {
    bool above = false;
    KEEL_DETAIL_UNROLL
    for (float const value : x.lane) above |= is_above(value, __uint_as_float(limit));
    return __any_sync(whole_warp, above) != 0;
  }

  __device__ KEEL_INLINE static std::uint64_t team_max(std::uint64_t word) {
    KEEL_DETAIL_UNROLL
    for (int step = 1; step < warp_threads; step *= 2)
      word = greatest<std::uint64_t>(word, __shfl_xor_sync(whole_warp, word, step));
    return word;
  }

 protected:
  /// The lanes among which a block lies, where each holds runs of `Run` neighbours.
  template <int Run>
  static constexpr int block_lanes = block_size / Run;

  template <int Run>
  __device__ KEEL_INLINE static W largest_in_blocks(W x) {
    Words<width / Run> tops = fill_lanes<Words<width / Run>>([&](int run) {
      return PortableWords<Run>::largest_word(
          fill_lanes<Words<Run>>([&](int i) { return x.lane[run * Run + i]; }));
    });
    KEEL_DETAIL_UNROLL
    for (int step = 1; step < block_lanes<Run>; step *= 2) {
      KEEL_DETAIL_UNROLL
      for (std::uint32_t& top : tops.lane)
        top = greatest(top, __shfl_xor_sync(whole_warp, top, step));
    }
    return fill_lanes<W>([&](int i) { return tops.lane[i / Run]; });
  }

 private:
  /// A loop that is not unrolled, so the lanes move past it and stay in registers.
  template <std::invocable<float, float> F>
  __device__ KEEL_INLINE static V one_by_one(V a, V b, F f) {
#pragma unroll 1
    for (int turn = 0; turn < width; ++turn) {
      float const result = f(a.lane[0], b.lane[0]);
      a = generate([&](int i) { return i + 1 < width ? a.lane[(i + 1) % width] : result; });
      b = generate([&](int i) { return b.lane[(i + 1) % width]; });
    }
    return a;
  }

  // PTX, because under `--use_fast_math` the operators flush subnormals.

  __device__ KEEL_INLINE static float negated(float x) {
    asm("neg.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ KEEL_INLINE static bool both_are_zero(float a, float b) {
    unsigned answer;
    asm("{ .reg .f32 x, y; abs.f32 x, %1; abs.f32 y, %2; neg.f32 y, y; set.eq.u32.f32 %0, x, y; }"
        : "=r"(answer)
        : "f"(a), "f"(b));
    return answer != 0;
  }

  __device__ KEEL_INLINE static bool either_is_nan(float a, float b) {
    unsigned answer;
    asm("set.nan.u32.f32 %0, %1, %2;" : "=r"(answer) : "f"(a), "f"(b));
    return answer != 0;
  }

  __device__ KEEL_INLINE static bool is_above(float x, float limit) {
    unsigned answer;
    asm("{ .reg .f32 size; abs.f32 size, %1; set.gtu.u32.f32 %0, size, %2; }"
        : "=r"(answer)
        : "f"(x), "f"(limit));
    return answer != 0;
  }
};

/// One sum for the thread, which needs one comparison.
template <std::derived_from<TileArithmetic> Tile>
__device__ KEEL_INLINE Lanes<Scalar> add_squares(Lanes<Tile> x, Lanes<Scalar> sum = 0.0F) {
  KEEL_DETAIL_UNROLL
  for (float const value : x.floats.lane) sum = math::fma(value, value, sum);
  return sum;
}

}  // namespace keel::detail

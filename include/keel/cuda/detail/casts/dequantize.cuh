#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/casts/quantize.cuh>

namespace keel::detail {

/// The values of the two lowest codes in a word.
template <SmallFormat F>
__device__ KEEL_INLINE Floats<2> pair_values(std::uint32_t codes) {
  std::uint32_t halves = 0;
  if constexpr (std::same_as<F, E5m2>) {
    halves = __byte_perm(codes, 0, 0x1404);  // It is the upper half of fp16.
  } else if constexpr (std::same_as<F, E2m1>) {
    // With its bits just below fp16's sign and exponent, a code is its value over 2^14.
    std::uint32_t const apart = (codes & 0xfU) | (codes & 0xf0U) << 12;
    halves = (apart & 0x00070007U) << 9 | (apart & 0x00080008U) << 12;
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x74007400U));
  } else if constexpr (compiled_architecture >= 89) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<std::uint16_t>(codes)));
  } else {
    return code_values<F>(Bits<Portable<2>>(Words<2>{{codes, codes >> 8}})).floats;
  }
  return bit_cast<Floats<2>>(widen_pair<half>(halves));
}

/// A thread takes only one pack of values from each row, so that a warp's stores are contiguous. A
/// tile then takes several rounds.
template <Scaling S, Element T>
__global__ void __launch_bounds__(cast_tile_threads)
    dequantize_kernel(T* matrix, __grid_constant__ CodedMatrix const from,
                      TensorScale const* tensor, CastTiles tiles) {
  using F = typename S::Format;
  constexpr int size = pack_size<T>;
  constexpr int code_bits = F::sign_place + 1;
  constexpr int code_bytes = size * code_bits / 8;
  using Codes = std::conditional_t<code_bytes == 8, std::uint64_t, WordOfSize<code_bytes>>;
  ScaleSettings const settings = scale_settings<S>(tensor);

  for (std::int64_t i = blockIdx.x; i < tiles.count; i += gridDim.x) {
    CastTile const tile = tiles[i];
#pragma unroll 1
    for (int skip = 0; skip < cast_tile_side; skip += pieces_across * size) {
      PiecePlaces const at = tile.places(from.shape, size, skip);
      auto const in = PieceBytes<std::uint8_t const>::of<code_bits>(from.codes, from.row_bytes, at);
      auto const out = PieceBytes<std::uint8_t>::of<8 * sizeof(T)>(
          reinterpret_cast<std::uint8_t*>(matrix), from.shape.cols * std::int64_t{sizeof(T)}, at);
      bool const whole = in.aligned(code_bytes) && out.aligned(pack_bytes) && at.none_cut(size);

      Codes codes[held_pieces] = {};
      [[maybe_unused]] std::uint32_t scales[held_pieces] = {};
#pragma unroll
      for (int k = 0; k < held_pieces; ++k) {
        if (whole && k < at.present) codes[k] = *reinterpret_cast<Codes const*>(in[k]);
        if constexpr (HasScales<S>) {
          if (k < at.present) scales[k] = from.scale<S>(ScalePlaces<S>(from.grid, at)[k]);
        }
      }
#pragma unroll
      for (int k = 0; k < held_pieces; ++k) {
        if (k >= at.present) break;
        if (!whole) {
          int const bytes = (at.length(k, size) * code_bits + 7) / 8;
          codes[k] = static_cast<Codes>(bit_cast<std::uint64_t>(load_ragged<8>(in[k], bytes)));
        }
        Lanes<Portable<2>> factor = settings.inverse;
        if constexpr (HasScales<S>) factor = S::factor(scales[k]);
        CastPiece<pack_bytes> pack;
#pragma unroll
        for (int j = 0; j < size; j += 2) {
          Lanes<Portable<2>> const x(
              pair_values<F>(static_cast<std::uint32_t>(codes[k] >> j * code_bits)));
          Floats<2> const y = S::restore(x, factor, settings).floats;
          if constexpr (sizeof(T) == 4) {
            pack.word[j] = __float_as_uint(y.lane[0]);
            pack.word[j + 1] = __float_as_uint(y.lane[1]);
          } else {
            pack.word[j / 2] = narrow_finite_pair<T>(y.lane[0], y.lane[1]);  // Any NaN will do.
          }
        }
        whole ? store_pack<CastTuning::stores>(out[k], bit_cast<uint4>(pack))
              : store_ragged(reinterpret_cast<WordOfSize<sizeof(T)>*>(out[k]), at.length(k, size),
                             pack);
      }
    }
  }
}

}  // namespace keel::detail

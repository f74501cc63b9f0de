#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/core/scaling.hpp>

// Views of a quantized matrix: its row-major codes and its scales, in the back end's memory. A
// value is its code times its scales. Blocks run along the rows, and a row's last may be short.
namespace keel {

/// A dense, row-major matrix.
struct MatrixShape {
  std::int64_t rows;
  std::int64_t cols;

  [[nodiscard]] KEEL_HD constexpr MatrixShape transposed() const { return {cols, rows}; }
};

/// The order of a matrix's block scales.
enum class ScaleLayout : std::uint8_t {
  row_major,  ///< A row's scales follow each other.
  cublaslt,   ///< What cuBLASLt takes for that scaling, padded with zeros.
};

/// How MXFP8 finds a block's power of two.
enum class MxRounding : std::uint8_t {
  up,     ///< The lowest under which nothing saturates.
  floor,  ///< From the exponent of the block's largest value, which saturates if its significand is
          ///< past the format's largest.
};

namespace detail {

template <class T>
concept Fp8Array = Fp8Type<std::remove_const_t<T>>;
template <class T, class Own>
concept ArrayOf =
    std::same_as<std::remove_const_t<T>, Own> || StoredAs<std::remove_const_t<T>, Own>;

}  // namespace detail

/// One scale, which `quantize` chooses so that the largest finite value just fits.
template <detail::Fp8Array Code, detail::ArrayOf<TensorScale> Scale = TensorScale>
struct TensorFp8 {
  Code* codes;
  Scale* scale;
};

/// One scale that was chosen beforehand, by an `AmaxHistory` or an optimizer.
template <detail::Fp8Array Code, Fp8Type Named = std::remove_const_t<Code>>
  requires StoredAs<std::remove_const_t<Code>, detail::NativeFp8<Named>>
struct DelayedFp8 {
  Code* codes;
  DelayedScale<Named> delayed;
};

/// A scale for each row, which is also what cuBLASLt's `OUTER_VEC_32F` takes.
template <detail::Fp8Array Code, detail::ArrayOf<float> Scale = float>
struct RowFp8 {
  Code* codes;
  Scale* scales;
};

/// A scale for each 128 elements: cuBLASLt's `VEC128_32F`.
template <detail::Fp8Array Code, detail::ArrayOf<float> Scale = float>
struct BlockFp8 {
  Code* codes;
  Scale* scales;  ///< `block_scale_count` of them.
  ScaleLayout layout = ScaleLayout::row_major;
};

/// A power of two for each 32 elements: cuBLASLt's `VEC32_UE8M0`.
template <detail::Fp8Array Code, detail::ArrayOf<e8m0> Scale = e8m0>
struct Mxfp8 {
  Code* codes;
  Scale* scales;  ///< `mxfp8_scale_count` of them.
  ScaleLayout layout = ScaleLayout::row_major;
  MxRounding rounding = MxRounding::up;
};

/// fp4 with an `e4m3` scale for each 16 elements, cuBLASLt's `VEC16_UE4M3`, under one for the
/// tensor, whose `inverse` belongs in the product's alpha.
template <detail::ArrayOf<e2m1x2> Code = e2m1x2, detail::ArrayOf<e4m3> Scale = e4m3,
          detail::ArrayOf<TensorScale> Whole = TensorScale>
struct Nvfp4 {
  Code* codes;    ///< `nvfp4_code_count` pairs. Each row starts a new one.
  Scale* scales;  ///< `nvfp4_scale_count` of them.
  Whole* scale;
  ScaleLayout layout = ScaleLayout::row_major;
};

template <class Code, class Scale>
TensorFp8(Code*, Scale*) -> TensorFp8<Code, Scale>;
template <class Code, class Named>
DelayedFp8(Code*, DelayedScale<Named>) -> DelayedFp8<Code, Named>;
template <class Code, class Scale>
RowFp8(Code*, Scale*) -> RowFp8<Code, Scale>;
template <class Code, class Scale>
BlockFp8(Code*, Scale*, ScaleLayout = {}) -> BlockFp8<Code, Scale>;
template <class Code, class Scale>
Mxfp8(Code*, Scale*, ScaleLayout = {}, MxRounding = {}) -> Mxfp8<Code, Scale>;
template <class Code, class Scale, class Whole>
Nvfp4(Code*, Scale*, Whole*, ScaleLayout = {}) -> Nvfp4<Code, Scale, Whole>;

}  // namespace keel

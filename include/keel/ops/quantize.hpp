#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include <keel/ops/detail/cast_call.hpp>

// On CUDA these functions only enqueue, allocate nothing and can be captured. They take any shape
// and any alignment, and throw `std::invalid_argument` for a bad array or a negative size.
namespace keel {

/// A `TensorFp8`, `DelayedFp8`, `RowFp8`, `BlockFp8`, `Mxfp8` or `Nvfp4`.
template <class Q>
concept Quantized = requires(Q view) { detail::cast_view(view); };

/// One whose arrays are not const.
template <class Q>
concept WritableQuantized =
    Quantized<Q> && decltype(detail::cast_view(std::declval<Q>()))::writable;

struct QuantizeOptions {
  /// Added to, if given. It lies in the back end's memory.
  CastCounts* counts = nullptr;
  /// With a seed, rounding is stochastic and not to nearest. An element's random bits follow from
  /// the seed and its index, so give each tensor and each step a seed of its own.
  std::optional<std::uint64_t> stochastic_seed = std::nullopt;
};

/// Chooses the scales of a matrix, unless they are delayed, and writes its codes.
///
/// Scales follow from the finite values alone, and a finite value that is still too large
/// saturates. An infinity or a NaN stays non-finite: in its code, or for fp4 in its block's scale.
template <detail::CastBackend B, WritableQuantized Q, Element From>
void quantize(B backend, Q to, From const* from, MatrixShape shape, QuantizeOptions options = {}) {
  auto const view = detail::cast_view(to);
  detail::run_quantize(backend, "quantize", &view, static_cast<decltype(&view)>(nullptr),
                       reinterpret_cast<detail::Native<From> const*>(from), shape, options.counts,
                       options.stochastic_seed);
}

/// The same, and from the same read a copy whose shape is `shape.transposed()`.
///
/// Under one scale, that holds the same codes. With an array of scales it is what `quantize` makes
/// of the transposed source, and both copies are counted.
/// @throws std::invalid_argument also if the two differ in their tensor scale or `MxRounding`.
template <detail::CastBackend B, WritableQuantized Q, Element From>
void quantize(B backend, Q to, Q transposed, From const* from, MatrixShape shape,
              QuantizeOptions options = {}) {
  auto const first = detail::cast_view(to);
  auto const second = detail::cast_view(transposed);
  detail::run_quantize(backend, "quantize", &first, &second,
                       reinterpret_cast<detail::Native<From> const*>(from), shape, options.counts,
                       options.stochastic_seed);
}

/// Only the transposed copy. `shape` is still the source's.
template <detail::CastBackend B, WritableQuantized Q, Element From>
void quantize_transposed(B backend, Q transposed, From const* from, MatrixShape shape,
                         QuantizeOptions options = {}) {
  auto const view = detail::cast_view(transposed);
  detail::run_quantize(backend, "quantize_transposed", static_cast<decltype(&view)>(nullptr), &view,
                       reinterpret_cast<detail::Native<From> const*>(from), shape, options.counts,
                       options.stochastic_seed);
}

/// Each code times its scales, in fp32, and then rounded to nearest.
template <detail::CastBackend B, Element To, Quantized Q>
void dequantize(B backend, To* to, Q from, MatrixShape shape) {
  using namespace detail;
  auto const view = cast_view(from);
  using S = typename decltype(view)::scaling;
  CastCall call(backend, "dequantize", shape);
  call.check().writes("destination", 0, to, call.count());
  CodedMatrix const matrix = call.matrix("", view, shape, false);
  if (HasTensorScale<S>) call.record("tensor scale", view.tensor, false);
  call.check().finish();
  if (call.count() == 0) return;
  CastLoop<B>::template dequantize<S>(call.device(), reinterpret_cast<Native<To>*>(to),
                                      joined_rows<S>(matrix), view.tensor);
}

/// Transposes codes that share one scale. `shape` is the source's.
template <detail::CastBackend B, Fp8Type To, Fp8Type From>
  requires StoredAs<To, detail::NativeFp8<From>>
void transpose_codes(B backend, To* to, From const* from, MatrixShape shape) {
  detail::CastCall call(backend, "transpose_codes", shape);
  call.check().uses("destination", to, call.count(), 1, true);
  call.check().uses("source", from, call.count(), 1, false);
  call.check().finish();
  if (call.count() == 0) return;
  detail::CastLoop<B>::transpose(call.device(), reinterpret_cast<std::uint8_t*>(to),
                                 reinterpret_cast<std::uint8_t const*>(from), shape);
}

/// Copies the row-major scales of an MXFP8 matrix of `shape` into `ScaleLayout::cublaslt`.
template <detail::CastBackend B, StoredAs<e8m0> To, StoredAs<e8m0> From>
void tile_scales(B backend, To* to, From const* from, MatrixShape shape) {
  using namespace detail;
  using S = MxScaling<E4m3>;
  CastCall call(backend, "tile_scales", shape);
  if (call.count() == 0) return;
  MoveScale const move{reinterpret_cast<std::uint8_t*>(to),
                       reinterpret_cast<std::uint8_t const*>(from),
                       ScaleGrid::of<S>(shape, ScaleLayout::cublaslt),
                       ScaleGrid::of<S>(shape, ScaleLayout::row_major)};
  call.check().uses("destination", to, move.to_grid.count(), 1, true);
  call.check().uses("source", from, move.from_grid.count(), 1, false);
  call.check().finish();
  CastLoop<B>::move_scales(call.device(), move);
}

/// The scales of a `BlockFp8` matrix, padding included.
inline std::int64_t block_scale_count(MatrixShape shape, ScaleLayout layout = {}) {
  return detail::scale_count<detail::BlockScaling<detail::E4m3>>("block_scale_count", shape,
                                                                 layout);
}

/// The scales of an `Mxfp8` matrix, padding included.
inline std::int64_t mxfp8_scale_count(MatrixShape shape, ScaleLayout layout = {}) {
  return detail::scale_count<detail::MxScaling<detail::E4m3>>("mxfp8_scale_count", shape, layout);
}

/// The block scales of an `Nvfp4` matrix, padding included.
inline std::int64_t nvfp4_scale_count(MatrixShape shape, ScaleLayout layout = {}) {
  return detail::scale_count<detail::Nvfp4Scaling>("nvfp4_scale_count", shape, layout);
}

/// The `e2m1x2` pairs of an `Nvfp4` matrix.
inline std::int64_t nvfp4_code_count(MatrixShape shape) {
  detail::matrix_count("nvfp4_code_count", shape);
  return shape.rows * detail::ceil_div(shape.cols, 2);
}

}  // namespace keel

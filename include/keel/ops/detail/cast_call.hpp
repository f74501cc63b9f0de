#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include <keel/core/shape.hpp>
#include <keel/math/detail/casts/plan.hpp>
#include <keel/ops/call.hpp>

namespace keel::detail {

/// A back end whose casts have been included: see `quantize.hpp` and `quantize.cuh`.
template <class B>
concept CastBackend = Backend<B> && requires { CastLoop<B>::on_host; };

/// Any of the public views, with only its scaling left in the type.
template <Scaling S, bool Writable>
struct CastView {
  using scaling = S;
  static constexpr bool writable = Writable;

  void const* codes;
  void const* scales = nullptr;
  TensorScale const* tensor = nullptr;
  ScaleLayout layout = ScaleLayout::row_major;
  MxRounding rounding = MxRounding::up;
  bool delayed = false;
  CastCounts* counts = nullptr;
};

template <class... T>
inline constexpr bool none_const = (!std::is_const_v<T> && ...);

template <Fp8Array Code>
using ArrayFormat = FormatOf<std::remove_const_t<Code>>;

template <class C, class S>
CastView<TensorScaling<ArrayFormat<C>>, none_const<C, S>> cast_view(TensorFp8<C, S> q) {
  return {.codes = q.codes, .tensor = q.scale};
}
template <class C, class Named>
CastView<TensorScaling<ArrayFormat<C>>, none_const<C>> cast_view(DelayedFp8<C, Named> q) {
  return {.codes = q.codes, .tensor = q.delayed.scale, .delayed = true, .counts = q.delayed.counts};
}
template <class C, class S>
CastView<RowScaling<ArrayFormat<C>>, none_const<C, S>> cast_view(RowFp8<C, S> q) {
  return {.codes = q.codes, .scales = q.scales};
}
template <class C, class S>
CastView<BlockScaling<ArrayFormat<C>>, none_const<C, S>> cast_view(BlockFp8<C, S> q) {
  return {.codes = q.codes, .scales = q.scales, .layout = q.layout};
}
template <class C, class S>
CastView<MxScaling<ArrayFormat<C>>, none_const<C, S>> cast_view(Mxfp8<C, S> q) {
  return {.codes = q.codes, .scales = q.scales, .layout = q.layout, .rounding = q.rounding};
}
template <class C, class S, class W>
CastView<Nvfp4Scaling, none_const<C, S, W>> cast_view(Nvfp4<C, S, W> q) {
  return {.codes = q.codes, .scales = q.scales, .tensor = q.scale, .layout = q.layout};
}

template <class V>
concept AnyCastView = std::same_as<V, CastView<typename V::scaling, V::writable>>;

inline std::int64_t matrix_count(std::string_view function, MatrixShape shape) {
  return checked_count(function, Shape{shape.rows, shape.cols});
}

template <Scaling S>
std::int64_t scale_count(std::string_view function, MatrixShape shape, ScaleLayout layout) {
  if (matrix_count(function, shape) == 0) return 0;
  return ScaleGrid::of<S>(shape, layout).count();
}

/// The checks of one call of a cast.
template <CastBackend B>
class CastCall {
 public:
  CastCall(B backend, std::string_view function, MatrixShape shape)
      : function_(function),
        device_(backend),
        check_(device_, function, 1),
        count_(matrix_count(function, shape)) {}
  CastCall(CastCall const&) = delete;
  CastCall& operator=(CastCall const&) = delete;

  [[nodiscard]] std::string_view function() const { return function_; }
  [[nodiscard]] Device<B> const& device() const { return device_; }
  [[nodiscard]] CallCheck<B>& check() { return check_; }
  [[nodiscard]] std::int64_t count() const { return count_; }

  /// Declares a view's codes and its array of scales. Messages put `which` before their names.
  template <AnyCastView V>
  CodedMatrix matrix(std::string_view which, V const& view, MatrixShape shape, bool written) {
    using S = typename V::scaling;
    void const* const codes = view.codes;
    // A view with const arrays is never written.
    CodedMatrix matrix{const_cast<std::uint8_t*>(static_cast<std::uint8_t const*>(codes)),
                       const_cast<void*>(view.scales), shape,
                       ceil_div(shape.cols, codes_per_byte<typename S::Format>)};
    if (count_ > 0) matrix.grid = ScaleGrid::of<S>(shape, view.layout);
    check_.uses(concat(which, "codes"), view.codes, shape.rows * matrix.row_bytes, 1, written);
    if constexpr (std::same_as<typename S::Stored, float>) {
      auto* const scales = static_cast<float*>(matrix.scales);
      written ? check_.writes(concat(which, "scales"), 0, scales, matrix.grid.count())
              : check_.reads(concat(which, "scales"), 0, scales, matrix.grid.count());
    } else {
      check_.uses(concat(which, "scales"), view.scales, matrix.grid.count(), 1, written);
    }
    return matrix;
  }

  /// Declares a struct in the back end's memory.
  template <std::copyable T>
  void record(std::string_view role, T const* data, bool written) {
    if (data == nullptr) refuse(function_, "'s ", role, " is a null pointer");
    check_.uses(role, data, sizeof(T) / alignof(T), alignof(T), written);
  }

 private:
  std::string_view function_;
  Device<B> device_;
  CallCheck<B> check_;
  std::int64_t count_;
};

/// The same matrix as one long row, if that moves no code and no scale. Loops then waste nothing on
/// short rows.
template <Scaling S>
CodedMatrix joined_rows(CodedMatrix matrix) {
  bool const whole_blocks = matrix.shape.cols % greatest(S::block, 1) == 0;
  if (ScalesRows<S> || !whole_blocks || matrix.grid.order != ScaleGrid::Order::by_row)
    return matrix;
  return {matrix.codes,
          matrix.scales,
          {1, matrix.shape.rows * matrix.shape.cols},
          matrix.shape.rows * matrix.row_bytes,
          {1, matrix.grid.count()}};
}

template <Scaling S, Backend B>
void zero_padding(Device<B> const& device, CodedMatrix const& matrix) {
  if constexpr (S::block > 0) {
    if (matrix.grid.count() > matrix.shape.rows * ceil_div(matrix.shape.cols, S::block)) {
      device.zero(matrix.scales,
                  static_cast<std::size_t>(matrix.grid.count()) * sizeof(typename S::Stored));
    }
  }
}

/// Either view may be null.
template <CastBackend B, AnyCastView V, Element T>
void run_quantize(B backend, std::string_view function, V const* straight, V const* transposed,
                  T const* from, MatrixShape shape, CastCounts* counts,
                  std::optional<std::uint64_t> seed) {
  using S = typename V::scaling;
  CastCall call(backend, function, shape);
  V const& first = straight != nullptr ? *straight : *transposed;
  if (transposed != nullptr && transposed->tensor != first.tensor) {
    refuse(function, "'s two copies share one tensor scale, but were given ", first.tensor, " and ",
           transposed->tensor);
  }
  if (transposed != nullptr && transposed->rounding != first.rounding)
    refuse(function, "'s two copies share one MxRounding, but one has up and the other floor");

  CastPlan<T> plan{from,
                   {.shape = shape},
                   {.shape = shape.transposed()},
                   first.tensor,
                   {first.counts, counts != first.counts ? counts : nullptr},
                   RoundingRng::of({static_cast<std::int64_t>(seed.value_or(0))}, 0, 0, 0),
                   seed.has_value(),
                   first.rounding == MxRounding::floor};
  call.check().reads("source", 0, from, call.count());
  if (straight != nullptr) plan.straight = call.matrix("", *straight, shape, true);
  if (transposed != nullptr)
    plan.transposed = call.matrix("transposed ", *transposed, shape.transposed(), true);
  if (HasTensorScale<S>) call.record("tensor scale", first.tensor, !first.delayed);
  if (plan.counts[0] != nullptr) call.record("delayed scale's counts", plan.counts[0], true);
  if (plan.counts[1] != nullptr) call.record("counts", plan.counts[1], true);
  call.check().finish();

  Device<B> const& device = call.device();
  if constexpr (HasTensorScale<S>) {
    if (!first.delayed) {
      auto* const scale = const_cast<TensorScale*>(first.tensor);
      call.count() > 0 ? CastLoop<B>::template measure<S>(device, scale, from, call.count())
                       : device.store(scale, S::tensor_scale(0));
    }
  }
  if (call.count() == 0) return;
  zero_padding<S>(device, plan.straight);
  zero_padding<S>(device, plan.transposed);
  if (transposed == nullptr) plan.straight = joined_rows<S>(plan.straight);
  CastLoop<B>::template quantize<S>(device, plan);
}

}  // namespace keel::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include <keel/math/norm.hpp>
#include <keel/ops/detail/layer_call.hpp>

// On CUDA these functions only enqueue. They can be captured, the backward ones if given a
// workspace.
namespace keel {

/// Dense, row-major activations, of which each row is normalised.
struct NormShape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
};

/// Where a forward pass reports its statistics: arrays of one element a row, each optional.
struct NormStatistics {
  float* mean = nullptr;           ///< 0 for RMSNorm.
  float* rstd = nullptr;           ///< 1 / sqrt(variance + eps).
  NormMoments* moments = nullptr;  ///< For `NormBackwardOptions::moments`.
};

/// The settings of `layer_norm_backward` and `rms_norm_backward`.
struct NormBackwardOptions {
  bool add_to_dx = false;            ///< For a residual stream, whose gradient is already there.
  bool add_to_weight_grads = false;  ///< The same for `dweight` and `dbias`.
  std::span<float> workspace = {};   ///< `norm_workspace_size` floats. Without it a call allocates.
  /// What the forward pass saved of the same `x` and `eps`. It spares passes over each row, and
  /// changes no bit.
  NormMoments const* moments = nullptr;
};

namespace detail {

inline constexpr std::int64_t least_backward_group = 8;

/// These groups fix the order in which weight gradients are added, so only the shape decides them.
inline RowGroups backward_groups(NormShape shape) {
  constexpr std::int64_t fan_in = ColumnSums<float>::fan_in;
  std::int64_t const most = shape.cols <= sum_lanes ? fan_in * fan_in : 8 * fan_in;
  return {shape.rows, greatest(ceil_div(shape.rows, most), least_backward_group)};
}

template <LayerBackend B>
std::int64_t count_activations(LayerCall<B> const& call, NormShape shape) {
  check_at_least(concat(call.function(), "'s cols"), shape.cols, 1);
  return call.count({shape.rows, shape.cols});
}

template <LayerBackend B>
void uses_moments(LayerCall<B>& call, NormMoments const* moments, NormShape shape, bool writes) {
  constexpr std::int64_t floats = sizeof(NormMoments) / sizeof(float);
  if (moments != nullptr)
    call.check().uses("moments", moments, shape.rows * floats, sizeof(float), writes);
}

template <bool Centred, LayerBackend B, Element Y, Element X, Element W>
void run_norm(B backend, Y* y, X const* x, W const* weight, W const* bias, NormShape shape,
              double eps, NormStatistics statistics) {
  LayerCall call(backend, Centred ? "layer_norm" : "rms_norm");
  std::int64_t const count = count_activations(call, shape);
  call.writes("y", y, count);
  call.reads_or_shares("x", x, y, count);
  call.reads("weight", weight, shape.cols);
  if (bias != nullptr) call.reads("bias", bias, shape.cols);
  if (statistics.mean != nullptr) call.writes("mean", statistics.mean, shape.rows);
  if (statistics.rstd != nullptr) call.writes("rstd", statistics.rstd, shape.rows);
  uses_moments(call, statistics.moments, shape, true);
  RowGroups const groups{shape.rows, greatest<std::int64_t>(ceil_div(shape.rows, 4096), 4)};
  call.run(
      Norm<Centred, Native<Y>, Native<X>, Native<W>>{
          native(y), native(x), native(weight), native(bias), statistics.mean, statistics.rstd,
          statistics.moments, groups, static_cast<int>(shape.cols),
          positive_float(call.function(), "eps", eps)},
      {.items = groups.count(), .width = shape.cols, .depth = groups.size});
}

/// Adds the groups' sums in two levels, so that no thread has a long chain of loads.
template <LayerBackend B, Element G>
void sum_groups(LayerCall<B> const& call, G* to, float* sums, std::int64_t rows, int cols,
                bool add) {
  if (to == nullptr) return;
  constexpr std::int64_t fan_in = ColumnSums<G>::fan_in;
  std::int64_t stride = cols;
  if (rows > fan_in) {
    ColumnSums<float> const first{sums, sums, rows, stride, cols, false};
    call.run(first, first.plan());
    rows = ceil_div(rows, fan_in);
    stride *= fan_in;
  }
  ColumnSums<G> const last{to, sums, rows, stride, cols, add};
  call.run(last, last.plan());
}

template <bool Centred, LayerBackend B, Element DX, Element G, Element DY, Element X, Element W>
void run_norm_backward(B backend, DX* dx, G* dweight, G* dbias, DY const* dy, X const* x,
                       W const* weight, NormShape shape, double eps,
                       NormBackwardOptions const& options) {
  LayerCall call(backend, Centred ? "layer_norm_backward" : "rms_norm_backward");
  std::int64_t const count = count_activations(call, shape);
  float const epsilon = positive_float(call.function(), "eps", eps);
  call.writes("dx", dx, count);
  call.reads_or_shares("dy", dy, dx, count);
  call.reads("x", x, count);
  call.reads("weight", weight, shape.cols);
  if (dweight != nullptr) call.writes("dweight", dweight, shape.cols);
  if (dbias != nullptr) call.writes("dbias", dbias, shape.cols);
  uses_moments(call, options.moments, shape, false);

  RowGroups const groups = backward_groups(shape);
  std::int64_t const each = groups.count() * shape.cols;
  std::int64_t const needed = Centred ? 2 * each : each;
  bool const lent = !options.workspace.empty();
  if (lent && std::ssize(options.workspace) < needed) {
    refuse(call.function(), "'s workspace has ", options.workspace.size(), " floats, but needs ",
           needed);
  }
  if (lent) call.writes("workspace", options.workspace.data(), needed);
  Buffer<B> const scratch(call.device(),
                          lent ? 0 : static_cast<std::size_t>(needed) * sizeof(float),
                          Lifetime::scratch);
  float* const sums = lent ? options.workspace.data() : static_cast<float*>(scratch.data());

  auto const cols = static_cast<int>(shape.cols);
  call.run(
      NormBackward<Centred, Native<DX>, Native<DY>, Native<X>, Native<W>>{
          native(dx), sums, sums + each, native(dy), native(x), native(weight), options.moments,
          groups, cols, epsilon, options.add_to_dx},
      {.items = groups.count(), .width = cols, .depth = groups.size});
  sum_groups(call, native(dweight), sums, groups.count(), cols, options.add_to_weight_grads);
  sum_groups(call, native(dbias), sums + each, groups.count(), cols, options.add_to_weight_grads);
}

}  // namespace detail

/// The floats of workspace that serve either backward pass for this shape, or for fewer rows.
inline std::size_t norm_workspace_size(NormShape shape) {
  using namespace detail;
  checked_count("norm_workspace_size", {shape.rows, shape.cols});
  // The number of groups does not grow steadily with the rows, so this is its bound.
  std::int64_t const most = backward_groups({max_elements, shape.cols}).count();
  std::int64_t const groups = least(ceil_div(shape.rows, least_backward_group), most);
  return static_cast<std::size_t>(2 * groups * shape.cols);
}

/// y = (x - mean) / sqrt(variance + eps) * weight + bias, along each row. `weight` and `bias` have
/// `shape.cols` elements. `bias` may be null, and `y` may be `x`.
/// @throws std::invalid_argument for a bad array or shape, or an `eps` that is not a positive,
/// normal float.
template <detail::LayerBackend B, Element Y, Element X, Element W>
void layer_norm(B backend, Y* y, X const* x, W const* weight, std::type_identity_t<W> const* bias,
                NormShape shape, double eps, NormStatistics statistics = {}) {
  detail::run_norm<true>(backend, y, x, weight, bias, shape, eps, statistics);
}

/// The gradients of `layer_norm`, from its `x`, `weight` and `eps`. `dweight` and `dbias` may be
/// null, and `dx` may be `dy`. Their bits depend on no thread count, grid or back end.
/// @throws std::invalid_argument as `layer_norm` does, and for a workspace that is too small.
template <detail::LayerBackend B, Element DX, Element G, Element DY, Element X, Element W>
void layer_norm_backward(B backend, DX* dx, G* dweight, std::type_identity_t<G>* dbias,
                         DY const* dy, X const* x, W const* weight, NormShape shape, double eps,
                         NormBackwardOptions const& options = {}) {
  detail::run_norm_backward<true>(backend, dx, dweight, dbias, dy, x, weight, shape, eps, options);
}

/// The same for a frozen layer, where `nullptr` names no type.
template <detail::LayerBackend B, Element DX, Element DY, Element X, Element W>
void layer_norm_backward(B backend, DX* dx, std::nullptr_t /*dweight*/, std::nullptr_t /*dbias*/,
                         DY const* dy, X const* x, W const* weight, NormShape shape, double eps,
                         NormBackwardOptions const& options = {}) {
  layer_norm_backward(backend, dx, static_cast<float*>(nullptr), nullptr, dy, x, weight, shape, eps,
                      options);
}

/// y = x / sqrt(mean(x^2) + eps) * weight, on the terms of `layer_norm`.
template <detail::LayerBackend B, Element Y, Element X, Element W>
void rms_norm(B backend, Y* y, X const* x, W const* weight, NormShape shape, double eps,
              NormStatistics statistics = {}) {
  detail::run_norm<false>(backend, y, x, weight, static_cast<W const*>(nullptr), shape, eps,
                          statistics);
}

/// The gradients of `rms_norm`, on the terms of `layer_norm_backward`.
template <detail::LayerBackend B, Element DX, Element G, Element DY, Element X, Element W>
void rms_norm_backward(B backend, DX* dx, G* dweight, DY const* dy, X const* x, W const* weight,
                       NormShape shape, double eps, NormBackwardOptions const& options = {}) {
  detail::run_norm_backward<false>(backend, dx, dweight, static_cast<G*>(nullptr), dy, x, weight,
                                   shape, eps, options);
}

/// The same for a frozen layer.
template <detail::LayerBackend B, Element DX, Element DY, Element X, Element W>
void rms_norm_backward(B backend, DX* dx, std::nullptr_t /*dweight*/, DY const* dy, X const* x,
                       W const* weight, NormShape shape, double eps,
                       NormBackwardOptions const& options = {}) {
  rms_norm_backward(backend, dx, static_cast<float*>(nullptr), dy, x, weight, shape, eps, options);
}

}  // namespace keel

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include <keel/layers.hpp>

// The layer kernels by name, for the C function that layers.py calls.
namespace bench {

/// As `LayerCall` in layers.py.
struct LayerCall {
  char const* name;
  std::int64_t threads;
  std::int64_t element_bytes;
  std::int64_t rows;
  std::int64_t cols;
  void* out;
  void const* first;
  void const* second;  ///< A backward pass's output or input.
  void* extra;         ///< The weights and their gradients.
  std::int64_t const* targets;
  float* room;  ///< For a loss or each row's moments, and after those a workspace.
  std::int64_t room_size;
};

template <keel::Element T, keel::Backend B>
void run_layer_on(B backend, LayerCall const& call) {
  constexpr double eps = 1e-5;
  std::string_view const name = call.name;
  auto const [rows, cols] = std::pair(call.rows, call.cols);
  auto* const out = static_cast<T*>(call.out);
  auto const* const x = static_cast<T const*>(call.first);
  auto const* const second = static_cast<T const*>(call.second);
  auto* const extra = static_cast<T*>(call.extra);
  auto* const moments = reinterpret_cast<keel::NormMoments*>(call.room);
  auto* const loss = reinterpret_cast<keel::CrossEntropyResult*>(call.room);
  std::span<float> const workspace(call.room + 4 * rows, call.room + call.room_size);
  keel::NormBackwardOptions const backward{
      .workspace = workspace, .moments = name.ends_with("unsaved") ? nullptr : moments};
  keel::Mask const mask = name.starts_with("causal") ? keel::Mask::causal() : keel::Mask::none();
  if (name == "log_softmax") {
    keel::log_softmax(backend, out, x, {rows, cols, cols});
  } else if (name == "log_softmax_backward") {
    keel::log_softmax_backward(backend, out, x, second, {rows, cols, cols});
  } else if (name.ends_with("softmax")) {
    keel::masked_softmax(backend, out, x, {1, rows / cols, cols, cols}, mask, 1);
  } else if (name.ends_with("softmax_backward")) {
    keel::masked_softmax_backward(backend, out, x, second, {1, rows / cols, cols, cols}, mask, 1);
  } else if (name == "layer_norm") {
    keel::layer_norm(backend, out, x, extra, extra + cols, {rows, cols}, eps, {.moments = moments});
  } else if (name.starts_with("layer_norm_backward")) {
    keel::layer_norm_backward(backend, out, extra + 2 * cols, extra + 3 * cols, x, second, extra,
                              {rows, cols}, eps, backward);
  } else if (name == "rms_norm") {
    keel::rms_norm(backend, out, x, extra, {rows, cols}, eps, {.moments = moments});
  } else if (name == "rms_norm_backward") {
    keel::rms_norm_backward(backend, out, extra + 2 * cols, x, second, extra, {rows, cols}, eps,
                            backward);
  } else if (name == "cross_entropy") {
    keel::cross_entropy_async(backend, loss, x, call.targets, {rows, cols, cols},
                              {.row_losses = workspace.data()});
  } else {
    keel::cross_entropy_async(backend, loss, out, x, call.targets, {rows, cols, cols},
                              {.row_losses = workspace.data()});
  }
}

template <keel::Backend B>
void run_layer(B backend, LayerCall const& call) {
  call.element_bytes == 4 ? run_layer_on<float>(backend, call)
                          : run_layer_on<keel::bfloat16>(backend, call);
}

}  // namespace bench

// NOLINTNEXTLINE(misc-definitions-in-headers): each library includes this once.
extern "C" std::int64_t keel_room_size(std::int64_t rows, std::int64_t cols) {
  return 5 * rows + static_cast<std::int64_t>(keel::norm_workspace_size({rows, cols}));
}

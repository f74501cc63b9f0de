#include <cstdint>
#include <string_view>
#include <vector>

#include <keel/layers.hpp>

namespace {

/// `second` is a backward pass's output or input, and `extra` the weights and their gradients.
template <keel::Element T>
double run_layer(std::string_view name, keel::Cpu cpu, T* out, T const* x, T const* second,
                 T* extra, std::int64_t const* targets, std::int64_t rows, std::int64_t cols) {
  constexpr double eps = 1e-5;
  keel::Mask const mask = name.starts_with("causal") ? keel::Mask::causal() : keel::Mask::none();
  if (name.ends_with("log_softmax")) {
    keel::log_softmax(cpu, out, x, {rows, cols, cols});
  } else if (name.ends_with("log_softmax_backward")) {
    keel::log_softmax_backward(cpu, out, x, second, {rows, cols, cols});
  } else if (name.ends_with("softmax")) {
    keel::masked_softmax(cpu, out, x, {1, rows / cols, cols, cols}, mask, 1);
  } else if (name.ends_with("softmax_backward")) {
    keel::masked_softmax_backward(cpu, out, x, second, {1, rows / cols, cols, cols}, mask, 1);
  } else if (name == "layer_norm") {
    keel::layer_norm(cpu, out, x, extra, extra + cols, {rows, cols}, eps);
  } else if (name == "layer_norm_backward") {
    keel::layer_norm_backward(cpu, out, extra + 2 * cols, extra + 3 * cols, x, second, extra,
                              {rows, cols}, eps);
  } else if (name == "rms_norm") {
    keel::rms_norm(cpu, out, x, extra, {rows, cols}, eps);
  } else if (name == "rms_norm_backward") {
    keel::rms_norm_backward(cpu, out, extra + 2 * cols, x, second, extra, {rows, cols}, eps);
  } else if (name == "cross_entropy") {
    return keel::cross_entropy(cpu, x, targets, {rows, cols, cols}).loss;
  } else {
    return keel::cross_entropy(cpu, out, x, targets, {rows, cols, cols}).loss;
  }
  return 0;
}

}  // namespace

extern "C" double keel_layer(char const* name, std::int64_t threads, std::int64_t element_bytes,
                             void* out, void* x, void* second, void* extra,
                             std::int64_t const* targets, std::int64_t rows, std::int64_t cols) {
  auto const run = [&]<keel::Element T>(T /*type*/) {
    return run_layer(name, {.threads = static_cast<int>(threads)}, static_cast<T*>(out),
                     static_cast<T*>(x), static_cast<T*>(second), static_cast<T*>(extra), targets,
                     rows, cols);
  };
  return element_bytes == 4 ? run(float{}) : run(keel::bfloat16{});
}

#pragma once

#include <concepts>
#include <optional>

#include "fp8_products.hpp"
#include "mxfp8_products.hpp"

namespace gpt {

/// The three products of the blocks' linear layers. A bf16 model chooses their format at run time.
template <keel::Element T, Machine M>
class LinearProducts {
 public:
  /// For up to `rows` tokens of a model of that `width`.
  LinearProducts(M& machine, keel::Fp8Copy copy, int rows, int width) : machine_(machine) {
    if (copy == keel::Fp8Copy::per_tensor) fp8_.emplace(machine, rows, width);
    if (copy == keel::Fp8Copy::mxfp8) mxfp8_.emplace(machine, rows, width);
  }

  /// y = x weight. The next kernel adds the bias.
  void forward(keel::Pass const& pass, Linear<T> const& layer, T* y, T const* x, int rows) const {
    if constexpr (std::same_as<T, keel::bfloat16>) {
      if (fp8_) return fp8_->forward(pass, layer, y, x, rows);
      if (mxfp8_) return mxfp8_->forward(pass, layer, y, x, rows);
    }
    machine_.multiply(Product{rows, layer.outputs, layer.inputs}, x, pass.weights(layer.weight), y);
  }

  /// The weight's gradient is x' dy, and dx = dy weight'.
  void backward(keel::Pass const& pass, Linear<T> const& layer, T* dx, T const* dy, T const* x,
                int rows) const {
    if constexpr (std::same_as<T, keel::bfloat16>) {
      if (fp8_) return fp8_->backward(pass, layer, dx, dy, x, rows);
      if (mxfp8_) return mxfp8_->backward(pass, layer, dx, dy, x, rows);
    }
    machine_.multiply(Product{layer.inputs, layer.outputs, rows, true}, x, dy,
                      pass.grad(layer.weight));
    machine_.multiply(Product{rows, layer.inputs, layer.outputs, false, true}, dy,
                      pass.weights(layer.weight), dx);
  }

 private:
  M& machine_;
  std::optional<Fp8Products<M>> fp8_;
  std::optional<Mxfp8Products<M>> mxfp8_;
};

}  // namespace gpt

#pragma once

#include <keel/quantize.hpp>

#include "machine.hpp"
#include "weights.hpp"

namespace gpt {

/// A linear layer's products in fp8, with a delayed scale for each tensor: e4m3 for the weight and
/// the input, and e5m2 for the output's gradient. Each is needed in both orientations.
template <Machine M>
class Fp8Products {
  using T = keel::bfloat16;

 public:
  Fp8Products(M& machine, int rows, int width)
      : machine_(machine),
        weight_(zeros<keel::e4m3>(machine, {width, 4, width})),
        x_(zeros<keel::e4m3>(machine, {rows, 4, width})),
        dy_(zeros<keel::e5m2>(machine, {rows, 4, width})),
        dy_transposed_(zeros<keel::e5m2>(machine, {rows, 4, width})) {}

  void forward(keel::Pass const& pass, Linear<T> const& layer, T* y, T const* x, int rows) const {
    keel::Fp8Weights const weight = pass.fp8_weights(layer.weight);
    auto const input = pass.fp8_scale(layer.input_scale);
    keel::quantize(machine_.backend(), keel::DelayedFp8{x_, input}, x, {rows, layer.inputs});
    keel::transpose_codes(machine_.backend(), weight_, weight.codes, {layer.inputs, layer.outputs});
    machine_.multiply(E4m3{x_, input.scale, rows, layer.inputs},
                      E4m3{weight_, weight.scale, layer.outputs, layer.inputs}, y);
  }

  void backward(keel::Pass const& pass, Linear<T> const& layer, T* dx, T const* dy, T const* x,
                int rows) const {
    keel::Fp8Weights const weight = pass.fp8_weights(layer.weight);
    auto const grad = pass.fp8_scale(layer.grad_scale);
    auto input = pass.fp8_scale(layer.input_scale);
    input.counts = nullptr;  // The forward pass has counted these values.
    keel::quantize(machine_.backend(), keel::DelayedFp8{dy_, grad},
                   keel::DelayedFp8{dy_transposed_, grad}, dy, {rows, layer.outputs});
    keel::quantize_transposed(machine_.backend(), keel::DelayedFp8{x_, input}, x,
                              {rows, layer.inputs});
    machine_.multiply(E4m3{x_, input.scale, layer.inputs, rows},
                      E5m2{dy_transposed_, grad.scale, layer.outputs, rows},
                      pass.grad(layer.weight));
    machine_.multiply(E5m2{dy_, grad.scale, rows, layer.outputs},
                      E4m3{weight.codes, weight.scale, layer.inputs, layer.outputs}, dx);
  }

 private:
  using E4m3 = Fp8Matrix<keel::e4m3>;
  using E5m2 = Fp8Matrix<keel::e5m2>;

  M& machine_;
  keel::e4m3* weight_;
  keel::e4m3* x_;
  keel::e5m2* dy_;
  keel::e5m2* dy_transposed_;
};

}  // namespace gpt

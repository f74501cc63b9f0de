#pragma once

#include <algorithm>

#include <keel/quantize.hpp>

#include "machine.hpp"
#include "weights.hpp"

namespace gpt {

/// A linear layer's products of MXFP8 operands, all e4m3, with blocks along the summed dimension.
/// Only Blackwell multiplies those, so they are widened to bf16, which holds them exactly.
template <Machine M>
class Mxfp8Products {
  using T = keel::bfloat16;

 public:
  Mxfp8Products(M& machine, int rows, int width) : machine_(machine) {
    int const longest = std::max(rows, width);
    int const blocks = (longest + 31) / 32;
    for (Mxfp8* operand : {&cast_, &transposed_}) {
      operand->codes = zeros<keel::e4m3>(machine, {longest, 4, width});
      operand->scales = zeros<keel::e8m0>(machine, {blocks, 4, width});
    }
    for (T** wide : {&a_, &b_}) *wide = zeros<T>(machine, {longest, 4, width});
  }

  void forward(keel::Pass const& pass, Linear<T> const& layer, T* y, T const* x, int rows) const {
    keel::quantize(machine_.backend(), cast_, x, {rows, layer.inputs});
    // The update's copy has its blocks along the outputs, and this sum is over the inputs.
    keel::quantize_transposed(machine_.backend(), transposed_, pass.weights(layer.weight),
                              {layer.inputs, layer.outputs});
    multiply(cast_, transposed_, y, rows, layer.outputs, layer.inputs);
  }

  void backward(keel::Pass const& pass, Linear<T> const& layer, T* dx, T const* dy, T const* x,
                int rows) const {
    keel::Fp8Weights const weight = pass.fp8_weights(layer.weight);
    keel::quantize(machine_.backend(), cast_, transposed_, dy, {rows, layer.outputs});
    multiply(cast_, keel::Mxfp8{weight.codes, weight.block_scales}, dx, rows, layer.inputs,
             layer.outputs);
    keel::quantize_transposed(machine_.backend(), cast_, x, {rows, layer.inputs});
    multiply(cast_, transposed_, pass.grad(layer.weight), layer.inputs, layer.outputs, rows);
  }

 private:
  using Mxfp8 = keel::Mxfp8<keel::e4m3>;

  /// c = a b', where a is m x k and b is n x k.
  void multiply(Mxfp8 a, keel::Quantized auto b, T* c, int m, int n, int k) const {
    keel::dequantize(machine_.backend(), a_, a, {m, k});
    keel::dequantize(machine_.backend(), b_, b, {n, k});
    machine_.multiply(Product{m, n, k, false, true}, a_, b_, c);
  }

  M& machine_;
  Mxfp8 cast_{};
  Mxfp8 transposed_{};
  T* a_ = nullptr;
  T* b_ = nullptr;
};

}  // namespace gpt

#pragma once

#include <cmath>
#include <cstddef>
#include <random>
#include <string>
#include <vector>

#include "../common/layers.hpp"

namespace examples {

/// Three dense units between an embedding table and an output layer that is tied to it. The engine
/// holds the tensors, and the same code runs under every stage.
template <keel::Element T, Machine M>
class ShardedModel {
 public:
  keel::Parameters<T> params;

  ShardedModel(M& machine, std::vector<std::uint8_t> const& text, int micro_batch)
      : machine_(machine), text_(text), ends_(machine, text, micro_batch) {
    auto x = Pair<T>::hold(machine, features, micro_batch);
    for (int const width : {hidden, hidden, embedding}) {
      std::string const name = "layer" + std::to_string(layers_.size());
      auto const y = Pair<T>::hold(machine, width, micro_batch);
      layers_.push_back(
          {name,
           {x, y, !layers_.empty(), width == hidden},
           params.declare(name + ".weight", {width, x.width}, {.unit = name}),
           params.template declare<float>(name + ".bias", width, {.decay = false, .unit = name})});
      x = y;
    }
    head_ = {x, Pair<T>::hold(machine, vocabulary, micro_batch), false, false};
  }

  void fill(keel::TensorInit const& tensor) {
    if (tensor.shape.dims.size() < 2) return;
    auto const spread =
        static_cast<float>(std::sqrt(3.0 / static_cast<double>(tensor.shape.dims[1])));
    std::uniform_real_distribution<float> uniform(-spread, spread);
    for (float& value : tensor.values) value = uniform(generator_);
  }

  /// Spaces are not predicted, so micro-batches differ in their valid tokens as padded ones do.
  [[nodiscard]] int valid_tokens(keel::MicroBatch const& batch) const {
    int tokens = 0;
    for (std::int64_t i = 0; i < batch.count; ++i) {
      tokens += text_[static_cast<std::size_t>(batch.sample(i) + context)] != ignored ? 1 : 0;
    }
    return tokens;
  }

  /// Returns where the mean loss is.
  float const* operator()(keel::Pass const& pass, keel::MicroBatch const& batch) {
    auto const samples = static_cast<int>(batch.count);
    ends_.embed(batch, pass.weights(table_), layers_.front().dense.x);
    for (Layer const& layer : layers_) {
      auto const unit = pass.forward(layer.name);
      layer.dense.forward(machine_, samples, unit.weights(layer.weight), unit.weights(layer.bias));
    }
    head_.forward(machine_, samples, pass.weights(table_), pass.weights(head_bias_));
    float const* const loss =
        ends_.loss(head_.y, ignored, valid_tokens(batch), pass.loss_scale_ptr());
    if (!pass.training()) return loss;

    head_.backward(machine_, samples, pass.weights(table_), pass.grad(table_),
                   pass.grad(head_bias_));
    for (std::size_t i = layers_.size(); i-- > 0;) {
      Layer const& layer = layers_[i];
      auto const unit = pass.backward(layer.name);
      layer.dense.backward(machine_, samples, unit.weights(layer.weight), unit.grad(layer.weight),
                           unit.grad(layer.bias));
    }
    ends_.embed_backward(layers_.front().dense.x, pass.grad(table_));
    return loss;
  }

 private:
  static constexpr int hidden = 256;
  static constexpr int ignored = ' ';

  struct Layer {
    std::string name;
    Dense<T> dense;
    keel::Param<T> weight;
    keel::Param<float> bias;
  };

  M& machine_;
  std::vector<std::uint8_t> const& text_;
  Ends<T, M> ends_;
  // Both ends use the table, so it is in the root unit.
  keel::Param<T> table_ = params.declare("embedding", {vocabulary, embedding});
  keel::Param<float> head_bias_ =
      params.template declare<float>("head.bias", vocabulary, {.decay = false});
  std::vector<Layer> layers_;
  Dense<T> head_{};
  std::mt19937 generator_{1};
};

}  // namespace examples

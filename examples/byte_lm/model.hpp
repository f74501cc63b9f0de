#pragma once

#include <cmath>
#include <cstddef>
#include <random>
#include <string>
#include <vector>

#include "../common/layers.hpp"

namespace examples {

/// Embeddings, one hidden layer and a softmax, in fp16. The model owns its tensors.
template <Machine M>
class ByteModel {
  using half = keel::half;

 public:
  keel::Parameters<half> params;

  ByteModel(M& machine, std::vector<std::uint8_t> const& text, int batch_size)
      : machine_(machine),
        ends_(machine, text, batch_size),
        first_{Pair<half>::hold(machine, features, batch_size),
               Pair<half>::hold(machine, hidden, batch_size), false, true},
        second_{first_.y, Pair<half>::hold(machine, vocabulary, batch_size), true, false} {}

  /// Leaves the gradients of loss * `*scale`, and returns where the loss is. Nothing waits.
  float const* forward_backward(keel::MicroBatch const& batch, float const* scale) {
    auto const samples = static_cast<int>(batch.count);
    ends_.embed(batch, table_.value, first_.x);
    first_.forward(machine_, samples, w1_.value, b1_.value);
    second_.forward(machine_, samples, w2_.value, b2_.value);
    float const* const loss = ends_.loss(second_.y, -1, samples, scale);
    second_.backward(machine_, samples, w2_.value, w2_.grad, b2_.grad);
    first_.backward(machine_, samples, w1_.value, w1_.grad, b1_.grad);
    ends_.embed_backward(first_.x, table_.grad);
    return loss;
  }

 private:
  static constexpr int hidden = 192;

  template <keel::Element T>
  Pair<T> parameter(std::string const& name, int rows, int columns, double spread) {
    std::vector<T> values(static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns));
    std::uniform_real_distribution<double> uniform(-1, 1);
    for (T& value : values) value = static_cast<float>(spread * uniform(generator_));
    Pair<T> const tensor{columns, machine_.hold(values),
                         machine_.hold(std::vector<T>(values.size()))};
    params.add(name, tensor.value, tensor.grad, {rows, columns}, {.decay = columns > 1});
    return tensor;
  }

  M& machine_;
  Ends<half, M> ends_;
  Dense<half> first_;
  Dense<half> second_;
  std::mt19937 generator_{1};
  Pair<half> table_ = parameter<half>("embedding", vocabulary, embedding, 1);
  Pair<half> w1_ = parameter<half>("hidden.weight", hidden, features, 1 / std::sqrt(features));
  Pair<float> b1_ = parameter<float>("hidden.bias", hidden, 1, 0);
  Pair<half> w2_ = parameter<half>("head.weight", vocabulary, hidden, 1 / std::sqrt(hidden));
  Pair<float> b2_ = parameter<float>("head.bias", vocabulary, 1, 0);
};

}  // namespace examples

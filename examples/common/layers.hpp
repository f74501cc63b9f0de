#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <vector>

#include "machine.hpp"

// The layers of a model that predicts a byte from the ones before it. Weights, activations and
// gradients are stored as `T`; biases and sums are fp32. Each kernel is a function of one output
// index, so that the same code is an OpenMP loop or a CUDA kernel.
namespace examples {

inline constexpr int vocabulary = 256;
inline constexpr int context = 8;
inline constexpr int embedding = 16;
inline constexpr int features = context * embedding;

/// Sample s of a text is the `context` bytes from s on, and its target is the next.
inline keel::Dataset samples_of(std::vector<std::uint8_t> const& text) {
  return {.size = std::ssize(text) - context, .shuffle = true};
}

/// Rows of values, and their gradients.
template <keel::Element T>
struct Pair {
  int width;
  T* value;
  T* grad;

  template <Machine M>
  static Pair hold(M& machine, int width, int batch_size) {
    std::vector<T> const zeros(static_cast<std::size_t>(width) *
                               static_cast<std::size_t>(batch_size));
    return {width, machine.hold(zeros), machine.hold(zeros)};
  }
};

/// Copies each sample's bytes and its target.
struct Gather {
  keel::MicroBatch batch;
  std::uint8_t const* text;
  std::uint8_t* inputs;
  std::uint8_t* targets;

  KEEL_HD void operator()(int i) const {
    std::uint8_t const* const sample = text + batch.sample(i);
    for (int k = 0; k < context; ++k) inputs[i * context + k] = sample[k];
    targets[i] = sample[context];
  }
};

template <keel::Element T>
struct Embed {
  std::uint8_t const* inputs;
  T const* table;
  T* x;

  KEEL_HD void operator()(int i) const {
    x[i] = table[inputs[i / embedding] * embedding + i % embedding];
  }
};

/// Adds to the table's gradient, which a tied output layer may have begun.
template <keel::Element T>
struct EmbedBackward {
  std::uint8_t const* inputs;
  int places;
  T const* x_grad;
  T* table_grad;

  KEEL_HD void operator()(int i) const {
    float sum = table_grad[i];
    for (int place = 0; place < places; ++place) {
      if (inputs[place] == i / embedding) sum += x_grad[place * embedding + i % embedding];
    }
    table_grad[i] = sum;
  }
};

/// y = weight x + bias, then a ReLU if `rectify`. x is `rectified` if it has been through one.
template <keel::Element T>
struct Dense {
  Pair<T> x;
  Pair<T> y;
  bool rectified;
  bool rectify;

  struct Forward {
    Dense layer;
    T const* weight;
    float const* bias;

    KEEL_HD void operator()(int i) const {
      int const inputs = layer.x.width;
      int const row = i % layer.y.width * inputs;
      int const sample = i / layer.y.width * inputs;
      float sum = bias[i % layer.y.width];
      for (int k = 0; k < inputs; ++k) sum += weight[row + k] * layer.x.value[sample + k];
      layer.y.value[i] = layer.rectify && sum < 0 ? 0.0F : sum;
    }
  };

  struct WeightBackward {
    Dense layer;
    int samples;
    T* weight_grad;
    float* bias_grad;

    KEEL_HD void operator()(int i) const {
      int const output = i / layer.x.width;
      int const input = i % layer.x.width;
      float weight_sum = 0;
      float bias_sum = 0;
      for (int sample = 0; sample < samples; ++sample) {
        float const dy = layer.y.grad[sample * layer.y.width + output];
        weight_sum += dy * layer.x.value[sample * layer.x.width + input];
        bias_sum += dy;
      }
      weight_grad[i] = weight_sum;
      if (input == 0) bias_grad[output] = bias_sum;
    }
  };

  struct InputBackward {
    Dense layer;
    T const* weight;

    KEEL_HD void operator()(int i) const {
      int const sample = i / layer.x.width * layer.y.width;
      int const input = i % layer.x.width;
      int const paths = layer.rectified && layer.x.value[i] <= 0 ? 0 : layer.y.width;
      float sum = 0;
      for (int k = 0; k < paths; ++k)
        sum += layer.y.grad[sample + k] * weight[k * layer.x.width + input];
      layer.x.grad[i] = sum;
    }
  };

  template <Machine M>
  void forward(M& machine, int samples, T const* weight, float const* bias) const {
    machine.for_each(samples * y.width, Forward{*this, weight, bias}, x.width);
  }

  template <Machine M>
  void backward(M& machine, int samples, T const* weight, T* weight_grad, float* bias_grad) const {
    machine.for_each(y.width * x.width, WeightBackward{*this, samples, weight_grad, bias_grad},
                     samples);
    machine.for_each(samples * x.width, InputBackward{*this, weight}, y.width);
  }
};

/// One sample's share of the mean loss over `tokens`, and its gradient times the loss scale.
template <keel::Element T>
struct CrossEntropy {
  Pair<T> logits;
  std::uint8_t const* targets;
  int ignored;  ///< A target that counts for nothing, or -1.
  int tokens;
  float const* scale;
  float* losses;

  KEEL_HD void operator()(int sample) const {
    int const row = sample * vocabulary;
    int const target = targets[sample];
    float const share = target == ignored ? 0 : 1 / static_cast<float>(tokens);
    float top = logits.value[row];
    for (int k = 1; k < vocabulary; ++k) top = fmaxf(top, logits.value[row + k]);
    float total = 0;
    for (int k = 0; k < vocabulary; ++k) total += expf(logits.value[row + k] - top);
    losses[sample] = share * (logf(total) + top - logits.value[row + target]);
    for (int k = 0; k < vocabulary; ++k) {
      float const error = expf(logits.value[row + k] - top) / total - (k == target ? 1.0F : 0.0F);
      logits.grad[row + k] = error * *scale * share;
    }
  }
};

/// Leaves the sum of the values in the first.
struct Sum {
  float* values;
  int count;

  KEEL_HD void operator()(int /*only*/) const {
    for (int i = 1; i < count; ++i) values[0] += values[i];
  }
};

/// The two ends of a model: samples in, and a loss out.
template <keel::Element T, Machine M>
class Ends {
 public:
  Ends(M& machine, std::vector<std::uint8_t> const& text, int batch_size)
      : machine_(machine),
        text_(machine.hold(text)),
        inputs_(machine.hold(
            std::vector<std::uint8_t>(static_cast<std::size_t>(batch_size) * context))),
        targets_(machine.hold(std::vector<std::uint8_t>(static_cast<std::size_t>(batch_size)))),
        losses_(machine.hold(std::vector<float>(static_cast<std::size_t>(batch_size)))) {}

  void embed(keel::MicroBatch const& batch, T const* table, Pair<T> x) {
    samples_ = static_cast<int>(batch.count);
    machine_.for_each(samples_, Gather{batch, text_, inputs_, targets_});
    machine_.for_each(samples_ * features, Embed<T>{inputs_, table, x.value});
  }

  /// Returns where the mean loss is.
  float const* loss(Pair<T> logits, int ignored, int tokens, float const* scale) const {
    machine_.for_each(samples_, CrossEntropy<T>{logits, targets_, ignored, tokens, scale, losses_});
    machine_.for_each(1, Sum{losses_, samples_});
    return losses_;
  }

  void embed_backward(Pair<T> x, T* table_grad) const {
    machine_.for_each(vocabulary * embedding,
                      EmbedBackward<T>{inputs_, samples_ * context, x.grad, table_grad}, samples_);
  }

 private:
  M& machine_;
  std::uint8_t const* text_;
  std::uint8_t* inputs_;
  std::uint8_t* targets_;
  float* losses_;
  int samples_ = 0;
};

}  // namespace examples

#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <keel/layers.hpp>

#include "linear.hpp"

namespace gpt {

/// GPT-2's forward pass. Activations are `T`, but for the residual stream and the logits, which are
/// fp32.
template <keel::Element T, Machine M>
class Forward {
 public:
  static constexpr double eps = 1e-5;

  /// What a block computes, all of which its backward pass needs.
  struct Saved {
    float* input;
    T* attention_in;
    T* queries;
    T* keys;
    T* values;
    T* weights;
    T* attended;
    float* middle;
    T* mlp_in;
    T* hidden;
    T* activated;
    keel::NormMoments* attention_moments;
    keel::NormMoments* mlp_moments;
  };

  M& machine;
  Config config;
  Weights<T> const& model;
  int capacity;
  std::vector<Saved> saved;
  std::int32_t* tokens;
  float* output;
  keel::NormMoments* output_moments;
  T* normed;
  T* branch;  ///< Scratch as wide as any layer's output but the MLP's.
  LinearProducts<T, M> products;

  /// For up to `batch` samples of `room` tokens. Unless `training`, blocks share all but their
  /// caches.
  Forward(M& on, Config const& sizes, Weights<T> const& weights, int batch, int room, bool training)
      : machine(on),
        config(sizes),
        model(weights),
        capacity(room),
        tokens(zeros<std::int32_t>(on, {batch, room})),
        output(zeros<float>(on, {batch, room, sizes.width})),
        output_moments(zeros<keel::NormMoments>(on, {batch, room})),
        normed(zeros<T>(on, {batch, room, sizes.width})),
        branch(zeros<T>(on, {batch, room, 3, sizes.width})),
        products(on, weights.copy, batch * room, sizes.width),
        positions_(zeros<std::int32_t>(on, {batch, room})) {
    auto const rows = [&](int widths = 1) {
      return zeros<T>(on, {batch, room, widths, sizes.width});
    };
    auto const moments = [&] { return zeros<keel::NormMoments>(on, {batch, room}); };
    auto const stream = [&] {
      return training ? zeros<float>(on, {batch, room, sizes.width}) : output;
    };
    for (int layer = 0; layer < sizes.layers; ++layer) {
      if (training || saved.empty()) {
        saved.push_back({stream(), rows(), rows(), nullptr, nullptr,
                         zeros<T>(on, {batch, sizes.heads, room, room}), rows(), stream(), rows(),
                         rows(4), rows(4), moments(), moments()});
      } else {
        saved.push_back(saved.back());
      }
      saved.back().keys = rows();
      saved.back().values = rows();
    }
  }

  /// Runs `shape.queries` new tokens of each sample, after the cached ones, and leaves them in
  /// `normed`.
  void operator()(keel::Pass const& pass, Tokens const& new_tokens, keel::AttentionShape shape,
                  keel::Mask const& mask) {
    int const rows = static_cast<int>(shape.batch * shape.queries);
    machine.write(tokens, new_tokens);
    keel::position_ids(machine.backend(), positions_, shape, mask);
    machine.for_each(rows * config.width,
                     Embed<T>{input_of(0), tokens, positions_, pass.weights(model.tokens),
                              pass.weights(model.positions), config.width});
    for (std::size_t layer = 0; layer < saved.size(); ++layer) {
      Block<T> const& block = model.blocks[layer];
      Saved const& s = saved[layer];
      auto const unit = pass.forward(block.unit);

      normalise(pass, block.attention_norm, s.attention_in, s.input, s.attention_moments, rows);
      products.forward(pass, block.qkv, branch, s.attention_in, rows);
      attend(s, pass.weights(block.qkv.bias), shape, mask);
      add_branch(pass, block.attention_out, s.middle, s.input, s.attended, rows);

      normalise(pass, block.mlp_norm, s.mlp_in, s.middle, s.mlp_moments, rows);
      products.forward(pass, block.up, s.hidden, s.mlp_in, rows);
      machine.for_each(
          rows * block.up.outputs,
          Gelu<T>{s.activated, s.hidden, pass.weights(block.up.bias), block.up.outputs});
      add_branch(pass, block.down, input_of(layer + 1), s.middle, s.activated, rows);
    }
    normalise(pass, model.final_norm, normed, output, output_moments, rows);
  }

  [[nodiscard]] int head_size() const { return config.width / config.heads; }
  [[nodiscard]] float score_scale() const { return 1 / std::sqrt(static_cast<float>(head_size())); }

 private:
  [[nodiscard]] float* input_of(std::size_t layer) const {
    return layer < saved.size() ? saved[layer].input : output;
  }

  void normalise(keel::Pass const& pass, Norm const& norm, T* y, float const* x,
                 keel::NormMoments* kept, int rows) const {
    keel::layer_norm(machine.backend(), y, x, pass.weights(norm.gain), pass.weights(norm.bias),
                     {rows, config.width}, eps, {.moments = kept});
  }

  void add_branch(keel::Pass const& pass, Linear<T> const& layer, float* y, float const* x,
                  T const* input, int rows) const {
    products.forward(pass, layer, branch, input, rows);
    machine.for_each(rows * config.width,
                     AddBranch<T>{y, x, branch, pass.weights(layer.bias), config.width});
  }

  void attend(Saved const& s, float const* bias, keel::AttentionShape shape,
              keel::Mask const& mask) const {
    int const size = head_size();
    auto const queries = static_cast<int>(shape.queries);
    auto const keys = static_cast<int>(shape.keys);
    auto const heads = static_cast<int>(shape.batch * shape.heads);
    machine.for_each(3 * heads * queries * size, SplitHeads<T>{{branch,
                                                                {s.queries, s.keys, s.values},
                                                                3,
                                                                config.heads,
                                                                size,
                                                                queries,
                                                                keys - queries,
                                                                capacity},
                                                               bias});
    // Scaled inside the product, where the sums are still fp32.
    machine.multiply(Product{queries, keys, size, false, true, heads, queries * size,
                             capacity * size, score_scale()},
                     s.queries, s.keys, s.weights);
    keel::masked_softmax(machine.backend(), s.weights, s.weights, shape, mask, 1);
    machine.multiply(
        Product{queries, size, keys, false, false, heads, queries * keys, capacity * size},
        s.weights, s.values, branch);
    machine.for_each(heads * queries * size,
                     MergeHeads<T>{{s.attended, {branch}, 1, config.heads, size, queries}});
  }

  std::int32_t* positions_;
};

}  // namespace gpt

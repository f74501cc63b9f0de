#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "forward.hpp"

namespace gpt {

/// The loss and the gradients of a `Forward`, for samples that fill its capacity.
template <keel::Element T, Machine M>
class Backward {
 public:
  Backward(Forward<T, M>& forward, int batch)
      : f_(forward),
        machine_(forward.machine),
        width_(forward.config.width),
        length_(forward.capacity),
        targets_(zeros<std::int32_t>(machine_, {batch, length_})),
        first_(zeros<std::int32_t>(machine_, {batch, length_})),
        next_(zeros<std::int32_t>(machine_, {batch, length_})),
        logits_(zeros<float>(machine_, {batch, length_, forward.config.padded_vocabulary()})),
        dlogits_(zeros<T>(machine_, {batch, length_, forward.config.padded_vocabulary()})),
        row_losses_(zeros<float>(machine_, {batch, length_})),
        result_(zeros<keel::CrossEntropyResult>(machine_, {1})),
        dx_(zeros<float>(machine_, {batch, length_, width_})),
        dwide_(zeros<T>(machine_, {batch, length_, 4, width_})),
        dscores_(zeros<T>(machine_, {batch, forward.config.heads, length_, length_})) {
    for (T** array : {&dnarrow_, &dq_, &dk_, &dv_})
      *array = zeros<T>(machine_, {batch, length_, width_});
    std::size_t const size = keel::norm_workspace_size({std::int64_t{batch} * length_, width_});
    workspace_ = {machine_.hold(std::vector<float>(size)), size};
  }

  /// Runs both passes without waiting, and returns where the mean loss is.
  float const* operator()(keel::Pass const& pass, Tokens const& inputs, Tokens const& targets) {
    rows_ = static_cast<int>(inputs.size());
    keel::AttentionShape const shape{rows_ / length_, f_.config.heads, length_, length_};
    f_(pass, inputs, shape, keel::Mask::causal());
    head(pass, targets);
    for (std::size_t layer = f_.saved.size(); layer-- > 0;) {
      Block<T> const& block = f_.model.blocks[layer];
      auto const& s = f_.saved[layer];
      auto const unit = pass.backward(block.unit);

      keel::cast(machine_.backend(), f_.branch, dx_, rows_ * width_);
      linear(pass, block.down, dwide_, f_.branch, s.activated);
      machine_.for_each(rows_ * 4 * width_,
                        Gelu<T>{dwide_, s.hidden, pass.weights(block.up.bias), 4 * width_, true});
      linear(pass, block.up, dnarrow_, dwide_, s.mlp_in);
      norm(pass, block.mlp_norm, s.middle, s.mlp_moments, true);

      keel::cast(machine_.backend(), f_.branch, dx_, rows_ * width_);
      linear(pass, block.attention_out, dnarrow_, f_.branch, s.attended);
      attention(s, shape);
      linear(pass, block.qkv, dnarrow_, dwide_, s.attention_in);
      norm(pass, block.attention_norm, s.input, s.attention_moments, true);
    }
    embeddings(pass, inputs);
    return &result_->loss;
  }

 private:
  void head(keel::Pass const& pass, Tokens const& targets) const {
    int const classes = f_.config.padded_vocabulary();
    T const* const table = pass.weights(f_.model.tokens);
    machine_.write(targets_, targets);
    machine_.multiply(Product{rows_, classes, width_, false, true}, f_.normed, table, logits_);
    keel::cross_entropy_async(machine_.backend(), result_, dlogits_, logits_, targets_,
                              {rows_, f_.config.vocabulary, classes},
                              {.loss_scale = pass.loss_scale_ptr(), .row_losses = row_losses_});
    machine_.multiply(Product{classes, width_, rows_, true}, dlogits_, f_.normed,
                      pass.grad(f_.model.tokens));
    machine_.multiply(Product{rows_, width_, classes}, dlogits_, table, dnarrow_);
    norm(pass, f_.model.final_norm, f_.output, f_.output_moments, false);
  }

  void linear(keel::Pass const& pass, Linear<T> const& layer, T* dinput, T const* dy,
              T const* input) const {
    machine_.for_each(layer.outputs,
                      ColumnSums<float, T>{pass.grad(layer.bias), dy, rows_, layer.outputs});
    f_.products.backward(pass, layer, dinput, dy, input, rows_);
  }

  /// From `dnarrow_` into the residual stream's gradient.
  void norm(keel::Pass const& pass, Norm const& layer, float const* input,
            keel::NormMoments const* moments, bool add) const {
    keel::layer_norm_backward(machine_.backend(), dx_, pass.grad(layer.gain), pass.grad(layer.bias),
                              dnarrow_, input, pass.weights(layer.gain), {rows_, width_}, f_.eps,
                              {.add_to_dx = add, .workspace = workspace_, .moments = moments});
  }

  /// From `dnarrow_` to `dwide_`.
  void attention(typename Forward<T, M>::Saved const& s, keel::AttentionShape shape) const {
    int const size = f_.head_size();
    auto const heads = static_cast<int>(shape.batch * shape.heads);
    auto const square_by_rows = [&](bool transpose, float alpha) {
      return Product{length_,           size,           length_, transpose, false, heads,
                     length_ * length_, length_ * size, alpha};
    };
    T* const dout = f_.branch;
    machine_.for_each(rows_ * width_,
                      SplitHeads<T>{{dnarrow_, {dout}, 1, f_.config.heads, size, length_}});
    machine_.multiply(square_by_rows(true, 1), s.weights, dout, dv_);
    machine_.multiply(
        Product{length_, length_, size, false, true, heads, length_ * size, length_ * size}, dout,
        s.values, dscores_);
    keel::masked_softmax_backward(machine_.backend(), dscores_, dscores_, s.weights, shape,
                                  keel::Mask::causal(), 1);
    machine_.multiply(square_by_rows(false, f_.score_scale()), dscores_, s.keys, dq_);
    machine_.multiply(square_by_rows(true, f_.score_scale()), dscores_, s.queries, dk_);
    machine_.for_each(
        3 * rows_ * width_,
        MergeHeads<T>{{dwide_, {dq_, dk_, dv_}, 3, f_.config.heads, size, length_, 0, length_}});
  }

  void embeddings(keel::Pass const& pass, Tokens const& inputs) const {
    Tokens first(inputs.size());
    Tokens next(inputs.size(), -1);
    std::unordered_map<std::int32_t, std::size_t> latest;
    for (std::size_t row = 0; row < inputs.size(); ++row) {
      auto const [entry, fresh] = latest.try_emplace(inputs[row], row);
      first[row] = fresh ? 1 : 0;
      if (!fresh) next[std::exchange(entry->second, row)] = static_cast<std::int32_t>(row);
    }
    machine_.write(first_, first);
    machine_.write(next_, next);
    machine_.for_each(rows_ * width_, EmbedBackward<T>{pass.grad(f_.model.tokens), dx_, f_.tokens,
                                                       first_, next_, width_});
    machine_.for_each(length_ * width_, ColumnSums<T, float>{pass.grad(f_.model.positions), dx_,
                                                             rows_ / length_, length_ * width_});
  }

  Forward<T, M>& f_;
  M& machine_;
  int width_;
  int length_;
  int rows_ = 0;
  std::int32_t* targets_;
  std::int32_t* first_;
  std::int32_t* next_;
  float* logits_;
  T* dlogits_;
  float* row_losses_;
  keel::CrossEntropyResult* result_;
  float* dx_;
  T* dwide_;
  T* dscores_;
  T* dnarrow_ = nullptr;
  T* dq_ = nullptr;
  T* dk_ = nullptr;
  T* dv_ = nullptr;
  std::span<float> workspace_;
};

}  // namespace gpt

#pragma once

#include <cmath>
#include <concepts>
#include <optional>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

#include <keel/keel.hpp>
#include <keel/policy/muon.hpp>

#include "files.hpp"

namespace gpt {

struct Norm {
  keel::Param<float> gain;
  keel::Param<float> bias;
};

/// y = x weight + bias, as Hugging Face stores it.
template <keel::Element T>
struct Linear {
  int inputs;
  int outputs;
  keel::Param<T> weight;
  keel::Param<float> bias;
  keel::ScaleId<keel::e4m3> input_scale = {};  ///< Of x, with --precision fp8,
  keel::ScaleId<keel::e5m2> grad_scale = {};   ///< and of y's gradient.
};

template <keel::Element T>
struct Block {
  std::string unit;
  Norm attention_norm;
  Linear<T> qkv;
  Linear<T> attention_out;
  Norm mlp_norm;
  Linear<T> up;
  Linear<T> down;
};

using MuonGroups = std::vector<keel::Group<keel::Muon>>;

/// Hugging Face stores GPT-2's matrices transposed, and queries, keys and values as one.
inline MuonGroups muon_groups(std::optional<keel::Muon> rule) {
  if (!rule) return {};
  rule->transposed = true;
  MuonGroups groups{{"matrices", *rule}, {"qkv", *rule}};
  groups.back().rule.split = {1, 1, 1};
  return groups;
}

/// A GPT-2's tensors under Hugging Face's names. Matrices are `T` and vectors fp32. Each block is a
/// unit, and the root has the rest, with the token table that input and output share.
template <keel::Element T>
class Weights {
 public:
  keel::Fp8Copy copy;  ///< What the update also writes of the blocks' matrices.
  keel::Parameters<T> params;
  keel::Param<T> tokens;
  keel::Param<T> positions;
  std::vector<Block<T>> blocks;
  Norm final_norm;

  /// With `muon`, the blocks' matrices are in the `muon_groups`.
  Weights(ModelOptions const& options, bool frozen, bool muon = false)
      : copy(options.fp8_copy()),
        options_(options),
        frozen_(frozen),
        muon_(muon),
        generator_(static_cast<unsigned>(options.seed)) {
    int const width = options.config.width;
    tokens = params.declare("wte.weight", {options.config.padded_vocabulary(), width},
                            {.frozen = frozen});
    positions = params.declare("wpe.weight", {options.config.positions, width}, {.frozen = frozen});
    for (int layer = 0; layer < options.config.layers; ++layer) {
      unit_ = "h." + std::to_string(layer);
      blocks.push_back({unit_, norm(unit_ + ".ln_1"),
                        linear(unit_ + ".attn.c_attn", width, 3 * width),
                        linear(unit_ + ".attn.c_proj", width, width), norm(unit_ + ".ln_2"),
                        linear(unit_ + ".mlp.c_fc", width, 4 * width),
                        linear(unit_ + ".mlp.c_proj", 4 * width, width)});
    }
    unit_.clear();
    final_norm = norm("ln_f");
  }

  /// From the file, or as GPT-2 starts. The token table's padding stays zero.
  void fill(keel::TensorInit const& tensor) {
    std::vector<std::int64_t> shape = tensor.shape.dims;
    std::span<float> values = tensor.values;
    if (tensor.name == "wte.weight") {
      shape[0] = options_.config.vocabulary;
      values = values.first(static_cast<std::size_t>(shape[0] * shape[1]));
    }
    if (options_.weights) {
      read_weights(*options_.weights, tensor.name, shape, values);
    } else if (shape.size() == 2) {
      double const depth =
          tensor.name.ends_with("c_proj.weight") ? 2.0 * options_.config.layers : 1;
      std::normal_distribution<float> normal(0, static_cast<float>(0.02 / std::sqrt(depth)));
      for (float& value : values) value = normal(generator_);
    } else if (tensor.name.ends_with(".weight")) {
      std::ranges::fill(values, 1.0F);
    }
  }

 private:
  keel::Param<float> vector(std::string const& name, int size) {
    return params.template declare<float>(name, size,
                                          {.decay = false, .frozen = frozen_, .unit = unit_});
  }
  Norm norm(std::string const& name) {
    return {vector(name + ".weight", options_.config.width),
            vector(name + ".bias", options_.config.width)};
  }
  Linear<T> linear(std::string const& name, int inputs, int outputs) {
    char const* const group = name.ends_with("c_attn") ? "qkv" : "matrices";
    Linear<T> layer{
        inputs, outputs,
        params.declare(
            name + ".weight", {inputs, outputs},
            {.frozen = frozen_, .group = muon_ ? group : "", .unit = unit_, .fp8 = copy}),
        vector(name + ".bias", outputs)};
    if (copy == keel::Fp8Copy::per_tensor) {
      layer.input_scale = params.template declare_scale<keel::e4m3>(name + ".input");
      layer.grad_scale = params.template declare_scale<keel::e5m2>(name + ".output_grad");
    }
    return layer;
  }

  ModelOptions options_;
  bool frozen_;
  bool muon_;
  std::mt19937 generator_;
  std::string unit_;
};

using Guards = keel::AnyOf<keel::SpikeGuard, keel::DivergenceGuard>;

inline constexpr keel::Recovery no_recovery{{.budget = 0}, {.budget = 0}};

/// The one engine type for each back end, precision and storage: other flags reach it as data.
template <keel::Backend B, keel::Element T, class... Storage>
using Engine = keel::Engine<B, T, keel::AdamW, keel::AnyScale, keel::AnySchedule, keel::AnyClip,
                            Guards, keel::Recovery, Storage...>;

/// The one with fp32 state, which `generate` shares with training.
template <keel::Backend B, keel::Element T>
using PlainEngine =
    std::conditional_t<std::same_as<T, keel::bfloat16>, Engine<B, T, keel::Fp8, MuonGroups>,
                       Engine<B, T, MuonGroups>>;

}  // namespace gpt

#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "support/array.hpp"

namespace test {

/// One tensor of a model, with zero gradients at first.
template <keel::Element W, keel::Element G = W>
struct Tensor {
  Array<W> weights;
  Array<G> grads;

  explicit Tensor(std::vector<W> const& values, std::size_t offset = 0)
      : weights(values, offset), grads(std::vector<G>(values.size(), 0.0F), offset) {}

  template <keel::Element T>
  void add_to(keel::Parameters<T>& params, std::string const& name,
              keel::TensorOptions options = {}) const {
    params.add(name, weights.data(), grads.data(), weights.size(), std::move(options));
  }
};

/// A model of the one tensor "w".
template <keel::Element T>
struct Single : Tensor<T> {
  keel::Parameters<T> params;

  explicit Single(std::vector<T> const& values) : Tensor<T>(values) { this->add_to(params, "w"); }
};

/// Masters, slots and step counts, byte for byte.
template <class Opt>
  requires requires(Opt const opt) { opt.state_bytes(); }
std::vector<char> tensor_state(Opt const& opt) {
  std::vector<char> bytes;
  opt.visit_state([&](keel::StateArray const& array) {
    if (array.field == "progress") return;
    auto const part =
        keel::detail::fetch(device(), static_cast<char const*>(array.data), array.bytes);
    bytes.insert(bytes.end(), part.begin(), part.end());
  });
  return bytes;
}

// Few types, because each costs build time. Constructors take any of a type's policies.
template <keel::Element T, keel::UpdateRule Rule>
using Plain = keel::Optimizer<Backend, T, Rule>;

template <keel::Element T, keel::UpdateRule Rule>
using Full =
    keel::Optimizer<Backend, T, Rule, keel::DynamicScale, keel::ClipNorm, keel::LinearDecay>;

using Guards = keel::AnyOf<keel::SpikeGuard, keel::DivergenceGuard>;

template <class... Extras>
using Watched =
    keel::Optimizer<Backend, half, keel::AdamW, keel::AnyScale, Guards, keel::Probing, Extras...>;

/// The error that `action` must throw.
template <std::invocable Action>
keel::TrainingError error_of(Action action) {
  try {
    static_cast<void>(action());
  } catch (keel::TrainingError const& error) {
    return error;
  }
  FAIL("the run did not end");
  return keel::TrainingError({});
}

inline constexpr keel::DynamicScale unit_scale{.initial = 1};
inline constexpr keel::ClipNorm no_limit{.max_norm = 1e300};
inline constexpr keel::LinearDecay no_decay{.total = 1, .floor = 1};

}  // namespace test

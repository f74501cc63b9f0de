#pragma once

#include <torch/torch.h>

#include <memory>
#include <string>

#include <keel/interop/libtorch.hpp>

// LibTorch's logging has macros of the same names as Catch2's.
#undef CHECK
#undef INFO
#include "support/catch.hpp"

namespace test {

/// It takes fp32 parameters too, so one type serves nearly all cases.
using TorchOpt =
    keel::TorchOptimizer<keel::Cpu, at::Half, keel::AdamW, keel::AnyScale, keel::AnyClip>;
using HalfParameters = keel::TorchParameters<at::Half>;

/// Two layers around a norm, which stays in fp32, and a third layer that a pass may leave out.
struct TorchNet : torch::nn::Module {
  torch::nn::Linear first = register_module("first", torch::nn::Linear(6, 40));
  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({40})));
  torch::nn::Linear extra = register_module("extra", torch::nn::Linear(40, 40));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(40, 1));

  static std::shared_ptr<TorchNet> make(at::ScalarType type = at::kFloat, std::uint64_t seed = 1) {
    torch::manual_seed(seed);
    auto net = std::make_shared<TorchNet>();
    net->to(type);
    net->norm->to(at::kFloat);
    return net;
  }

  /// The mean squared error on the batch that `seed` draws.
  at::Tensor loss(std::int64_t seed, bool with_extra = true, std::int64_t rows = 8) {
    torch::manual_seed(static_cast<std::uint64_t>(seed));
    at::Tensor const x = torch::randn({rows, 6});
    at::ScalarType const type = first->weight.scalar_type();
    at::Tensor hidden = norm(first(x.to(type)).to(at::kFloat)).to(type).tanh();
    if (with_extra) hidden = hidden + extra(hidden);
    return torch::mse_loss(out(hidden).to(at::kFloat), x.sum(1, true));
  }

  double held_out_loss() { return loss(1000, true, 512).item<double>(); }

  /// All weights, end to end.
  at::Tensor flat() const {
    std::vector<at::Tensor> parts;
    for (at::Tensor const& weights : parameters())
      parts.push_back(weights.detach().flatten().to(at::kFloat));
    return torch::cat(parts);
  }
};

inline double distance(at::Tensor const& a, at::Tensor const& b) {
  return (a.detach().to(at::kFloat) - b.detach().to(at::kFloat)).abs().max().item<double>();
}

/// Steps [first, last), in every third of which the extra layer has no gradient.
template <class Opt>
  requires requires(Opt opt) { opt.zero_grad(); }
void train_torch(TorchNet& net, Opt& opt, int first, int last) {
  for (int step = first; step < last; ++step) {
    opt.zero_grad();
    at::Tensor const loss = net.loss(step, step % 3 != 0);
    opt.scale(loss).backward();
    opt.step(loss);
  }
}

inline HalfParameters named(std::initializer_list<std::pair<char const*, at::Tensor>> tensors) {
  HalfParameters::Named list;
  for (auto const& [name, tensor] : tensors) list.insert(name, tensor);
  return HalfParameters(list);
}

}  // namespace test

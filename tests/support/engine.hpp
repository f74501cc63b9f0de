#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "support/ranks.hpp"

namespace test {

/// The one engine type of the tests: all else reaches it as data.
template <keel::Element T, class... Extras>
using TestEngine = keel::Engine<Backend, T, SpyComm, keel::AdamW, keel::AnyScale, keel::AnySchedule,
                                keel::AnyClip, keel::DivergenceGuard, Extras...>;

inline constexpr keel::ClipNorm unclipped{.max_norm = 1e300};

/// Every stage under both reductions; on CUDA, with and without offload.
inline std::vector<keel::Sharding> strategies(int last_stage = 3) {
  std::vector<keel::Sharding> list;
  for (int stage = 0; stage <= last_stage; ++stage) {
    for (auto const reduction : {keel::Reduction::ordered, keel::Reduction::plain}) {
      list.push_back({stage, reduction});
      if (!std::same_as<Backend, keel::Cpu>) list.push_back({stage, reduction, true});
    }
  }
  return list;
}

inline std::string describe(keel::Sharding const& sharding) {
  return keel::detail::describe(sharding);
}

/// One micro-batch of a scripted run.
struct Given {
  std::vector<float> gradient;
  std::int64_t tokens = 1;
  double loss = 1;
};

struct Seen {
  keel::StepReport report;
  std::vector<float> gradient;  ///< As the rule saw it.
  std::vector<float> master;
  std::string calls;
};

/// One update of the tensor "w", which starts at 1. Micro-batch j has the gradient `script[j]`,
/// times the loss scale.
template <keel::Element T = half>
std::vector<Seen> run_script(int world, keel::Sharding sharding, std::vector<Given> const& script,
                             keel::ClipNorm clip = unclipped, keel::AnyScale scale = {}) {
  return on_ranks(world, [&](Rank& rank) {
    keel::Parameters<T> params;
    auto const w = params.declare("w", script[0].gradient.size(), {.unit = "layer"});
    // With no averaging, the first moment is the gradient.
    TestEngine<T> engine{rank.backend, params,
                         rank.comm,    keel::AdamW{.lr = 0.1, .beta1 = 0},
                         sharding,     keel::LockedGlobalBatch{.samples = std::ssize(script)},
                         clip,         scale};
    engine.initialize([](keel::TensorInit const& tensor) { std::ranges::fill(tensor.values, 1); });
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      Given const& given = script[static_cast<std::size_t>(batch.index)];
      std::vector<T> scaled(given.gradient.begin(), given.gradient.end());
      float const factor = engine.loss_scale();
      for (T& value : scaled) value *= factor;
      auto const pass = engine.begin(batch, given.tokens);
      rank.write(pass.backward("layer").grad(w), scaled);
      pass.finish(given.loss);
    }
    keel::StepReport const report = engine.step();
    return Seen{report, engine.slot("w", 0), engine.master("w"), rank.comm.notes->calls};
  });
}

/// A model of three units and a root, in which every gradient depends on the sample and on the
/// weights that both the forward and the backward pass saw. It queues kernels and never waits.
template <keel::Element T>
class ToyModel {
 public:
  keel::Parameters<T> params;
  bool slow = false;

  explicit ToyModel(Rank& rank) : rank_(rank) {
    add("", "tied", 9000);
    for (std::string const unit : {"a", "b", "c"}) {
      add(unit, unit + ".weight", unit == "b" ? 40001 : 17000);
      add(unit, unit + ".bias", 77);
      gains_.push_back(
          params.template declare<float>(unit + ".gain", 130, {.decay = false, .unit = unit}));
    }
    params.declare("b.frozen", 5000, {.frozen = true, .unit = "b"});
    params.declare("b.empty", 0, {.unit = "b"});
  }

  /// Ranks start from different values, of which only rank 0's may count.
  void fill(keel::TensorInit const& tensor) const {
    // By name too, or units "a" and "c", which share a buffer, could stand in for each other.
    auto const seed = static_cast<unsigned>(std::hash<std::string_view>{}(tensor.name)) +
                      static_cast<unsigned>(rank_.number);
    std::ranges::copy(random_values<float>(tensor.values.size(), seed), tensor.values.begin());
  }

  static std::int64_t tokens(keel::MicroBatch const& batch) {
    return batch.sample(0) % 5 * batch.count;
  }

  double operator()(keel::Pass const& pass, keel::MicroBatch const& batch) const {
    double const sample = static_cast<double>(batch.seed(0) % 1000) / 500 - 1;
    for (Layer const& layer : layers_)
      rank_.device().zero(layer.scratch, static_cast<std::size_t>(layer.count) * 4);
    read(pass, "", sample);
    for (char const* unit : {"a", "b", "c"}) {
      auto const scope = pass.forward(unit);
      read(pass, unit, sample);
    }
    for (std::size_t i = 3; std::string const unit : {"c", "b", "a"}) {
      --i;
      if (unit == "b" && batch.first % 3 == 0) continue;  // Left out on some ranks only.
      auto const scope = pass.backward(unit);
      read(pass, unit, 0.25);
      write(pass, unit);
      keel::accumulate(rank_.backend, scope.grad(gains_[i]), scope.weights(gains_[i]), 130, sample);
      if (unit == "b")
        keel::accumulate(rank_.backend, layers_[0].scratch, scope.template weights<T>("b.frozen"),
                         5000);
    }
    write(pass, "");
    return 2 + sample;
  }

 private:
  struct Layer {
    std::string unit;
    keel::Param<T> param;
    std::int64_t count;
    float* scratch;
  };

  void add(std::string const& unit, std::string const& name, std::int64_t count) {
    layers_.push_back({unit, params.declare(name, count, {.unit = unit}), count,
                       rank_.hold(std::vector<float>(static_cast<std::size_t>(count)))});
  }

  void read(keel::Pass const& pass, std::string const& unit, double factor) const {
    if (slow) stall(rank_.backend);
    for (Layer const& layer : layers_) {
      if (layer.unit != unit) continue;
      keel::accumulate(rank_.backend, layer.scratch, pass.weights(layer.param), layer.count,
                       factor);
    }
  }

  void write(keel::Pass const& pass, std::string const& unit) const {
    for (Layer const& layer : layers_) {
      if (layer.unit == unit)
        keel::cast(rank_.backend, pass.grad(layer.param), layer.scratch, layer.count);
    }
  }

  Rank& rank_;
  std::vector<Layer> layers_;
  std::vector<keel::Param<float>> gains_;
};

}  // namespace test

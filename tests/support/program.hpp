#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "support/engine.hpp"

namespace test {

/// All that a program can give an engine, as data.
struct Program {
  struct Declared {
    std::string name;
    keel::Shape shape;
    keel::TensorOptions options = {};
  };

  std::vector<Declared> tensors = {{"embed", {70, 64}},
                                   {"body", 300, {.group = "body"}},
                                   {"gain", 9, {.decay = false}},
                                   {"base", 5, {.frozen = true}}};
  keel::AdamW rule = {.lr = 0.01};
  keel::AdamW body_rule = {.lr = 0.02};
  keel::AnyScale scale = keel::DynamicScale{.initial = 64, .window = 3};
  keel::AnySchedule schedule = keel::LinearDecay{.warmup = 1, .total = 100, .start = 0.5};
  keel::AnyClip clip = {};
  keel::DivergenceGuard guard = {};
  keel::Recovery recovery = {{.budget = 0}, {.budget = 0}};
  keel::Options options = {};
  keel::Sharding sharding = {2, keel::Reduction::ordered, false, 8192};
  keel::AnyBatchSize batch =
      keel::LockedGlobalBatch{.samples = 2, .data = {.size = 50, .shuffle = true}};
  float first_value = 0.25;
};

/// An engine whose gradients depend on the samples and on the weights that the model sees.
class ProgramRun {
 public:
  ProgramRun(Rank& rank, Program const& program)
      : rank_(rank),
        program_(program),
        engine{rank.backend,
               declared(program),
               rank.comm,
               program.rule,
               keel::Group{"body", program.body_rule},
               program.scale,
               program.schedule,
               program.clip,
               program.guard,
               program.recovery,
               program.options,
               program.sharding,
               program.batch} {}

  ProgramRun& initialize() {
    engine.initialize([&](keel::TensorInit const& tensor) {
      std::ranges::fill(tensor.values, program_.first_value);
    });
    return *this;
  }

  /// `factor` multiplies the gradients.
  keel::StepReport step(float factor = 1) {
    float const scale = engine.loss_scale() * factor;
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, 1);
      for (Program::Declared const& tensor : program_.tensors) {
        if (tensor.options.frozen || !tensor.options.unit.empty()) continue;
        std::vector<half> gradient;
        std::int64_t const count = keel::detail::checked_count(tensor.name, tensor.shape);
        for (float const weight : rank_.read(pass.weights<half>(tensor.name), count))
          gradient.emplace_back(
              (weight + static_cast<float>((batch.sample(0) + std::ssize(gradient)) % 7) / 8) *
              scale);
        rank_.write(pass.grad<half>(tensor.name), gradient);
      }
      pass.finish(2);
    }
    return engine.step();
  }

  ProgramRun& train(int steps) {
    for (int i = 0; i < steps; ++i) step();
    return *this;
  }

  /// A tensor's master and its two moments.
  std::vector<std::vector<float>> state_of(std::string const& name) const {
    return {engine.master(name), engine.slot(name, 0), engine.slot(name, 1)};
  }

  /// All state, as numbers.
  std::vector<std::vector<float>> state() const {
    std::vector<std::vector<float>> all{
        {static_cast<float>(engine.attempts()), static_cast<float>(engine.updates()),
         static_cast<float>(engine.window().first), engine.loss_scale()}};
    for (Program::Declared const& tensor : program_.tensors) {
      if (!tensor.options.frozen) std::ranges::copy(state_of(tensor.name), std::back_inserter(all));
    }
    return all;
  }

 private:
  static keel::Parameters<half> declared(Program const& program) {
    keel::Parameters<half> params;
    for (auto const& [name, shape, options] : program.tensors) params.declare(name, shape, options);
    return params;
  }

  Rank& rank_;
  Program program_;

 public:
  TestEngine<half, keel::Probing, keel::Recovery> engine;
};

}  // namespace test

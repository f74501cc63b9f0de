// A current recipe, whole: Muon beside AdamW, a warm-up, stable and decay schedule, a weight
// average, fp8 weights and a locked global batch. A layer learns a teacher's noisy outputs.

#include <array>
#include <cmath>
#include <cstddef>
#include <iostream>
#include <random>

#include <keel/keel.hpp>
#include <keel/muon.hpp>

constexpr std::size_t width = 16;

struct Layer {
  keel::Param<keel::bfloat16> weight;
  keel::Param<float> bias;

  /// The squared error on one sample. In training it also writes the gradients.
  [[nodiscard]] double run(keel::Pass const& pass, std::uint64_t seed) const {
    std::mt19937_64 random(seed);
    std::normal_distribution<float> normal;
    std::array<float, width> x{};
    for (float& value : x) value = normal(random);

    keel::Fp8Weights const w = pass.fp8_weights(weight);  // The update has already cast them.
    double loss = 0;
    for (std::size_t row = 0; row < width; ++row) {
      float sum = 0;
      for (std::size_t i = 0; i < width; ++i) sum += float{w.codes[row * width + i]} * x[i];
      float const teacher = x[(row + 1) % width] - x[row] / 2 + 1;
      float error = sum * w.scale->inverse + pass.weights(bias)[row] - teacher;
      if (pass.training()) {
        error += normal(random);
        for (std::size_t i = 0; i < width; ++i) pass.grad(weight)[row * width + i] = error * x[i];
        pass.grad(bias)[row] = error;
      }
      loss += error * error / 2;
    }
    return loss;
  }
};

int main() {
  // [recipe]
  keel::Parameters<keel::bfloat16> params;
  Layer const layer{params.declare("weight", {width, width},
                                   {.group = "matrices", .fp8 = keel::Fp8Copy::per_tensor}),
                    params.declare<float>("bias", width, {.decay = false})};

  keel::Engine engine{keel::Cpu{},
                      params,
                      keel::AdamW{.lr = 0.05},
                      keel::Group{"matrices", keel::Muon{.lr = 0.1, .momentum = 0.8}},
                      keel::WarmupStableDecay{.warmup = 10, .decay = 50},
                      keel::WeightAverage{.decay = 0.95},
                      keel::Fp8{},
                      keel::LockedGlobalBatch{.samples = 16}};
  // [end]
  engine.initialize([](keel::TensorInit const& tensor) {
    for (float angle = 0; float& value : tensor.values) value = std::sin(++angle) / 4;
  });

  auto const train = [&](int updates) {
    for (int update = 0; update < updates; ++update) {
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        keel::Pass const pass = engine.begin(batch, 1);
        pass.finish(layer.run(pass, batch.seed(0)));
      }
      engine.step();
    }
  };
  auto const evaluate = [&] {
    auto const held_out = [&](std::int64_t i, keel::Pass& pass) {
      return keel::BatchLoss{layer.run(pass, static_cast<std::uint64_t>(i)), 1};
    };
    return engine.evaluate(200, held_out).loss;
  };

  // [use]
  train(150);
  double const stable = evaluate();
  double const averaged = keel::with_average(engine, evaluate);
  engine.start_decay();
  train(50);
  // [end]
  double const decayed = evaluate();
  std::cout << "at the full rate " << stable << ", its average " << averaged << ", after the decay "
            << decayed << '\n';
  return averaged < stable && decayed < stable && decayed < 1 ? 0 : 1;
}

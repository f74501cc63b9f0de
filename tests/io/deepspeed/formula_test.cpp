// Configs that name LAMB or Muon, against DeepSpeed 0.20.4's formulas in double. Part of the rules'
// CPU suite, which has their kernels.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <keel/io/deepspeed_dispatch.hpp>

#include "io/deepspeed/support.hpp"
#include "support/recipe.hpp"

namespace test {
namespace {

using Doubles = std::vector<double>;

double length_of(Doubles const& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

/// A tensor as DeepSpeed would train it.
struct ExactTensor {
  Doubles start;
  Doubles weights = start;
  Doubles first = Doubles(start.size());
  Doubles second = Doubles(start.size());

  void add_moments(std::vector<float> const& grad, double beta1, double beta2) {
    for (std::size_t i = 0; i < grad.size(); ++i) {
      first[i] = beta1 * first[i] + (1 - beta1) * grad[i];
      second[i] = beta2 * second[i] + (1 - beta2) * grad[i] * grad[i];
    }
  }

  void check(std::vector<float> const& actual) const {
    CHECK(distance(actual, weights) <= 1e-4 * distance(weights, start));
  }
};

ExactTensor exact_tensor(std::vector<float> const& values) {
  return {Doubles(values.begin(), values.end())};
}

struct FusedLamb {
  double lr = 1e-3;
  double decay = 0;
  bool corrects = true;
  double highest = 10;
  double lowest = 0.01;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool inside = false;

  void step(ExactTensor& x, std::vector<float> const& grad, int count, bool decays) const {
    x.add_moments(grad, beta1, beta2);
    Doubles update(grad.size());
    for (std::size_t i = 0; i < grad.size(); ++i) {
      double const root = inside ? std::sqrt(x.second[i] + eps) : std::sqrt(x.second[i]) + eps;
      update[i] = x.first[i] / root + (decays ? decay : 0) * x.weights[i];
    }
    double size = lr;
    if (corrects) size *= std::sqrt(1 - std::pow(beta2, count)) / (1 - std::pow(beta1, count));
    if (length_of(x.weights) != 0 && length_of(update) != 0)
      size *= std::clamp(length_of(x.weights) / length_of(update), lowest, highest);
    for (std::size_t i = 0; i < grad.size(); ++i) x.weights[i] -= size * update[i];
  }
};

/// Five iterations of X = aX + bXX'X + c(XX')²X, and the factor for a tall matrix.
Doubles orthogonalised(Doubles x, std::size_t rows) {
  std::size_t const columns = x.size() / rows;
  double const divisor = length_of(x) + 1e-7;
  for (double& value : x) value /= divisor;
  auto const times_gram = [&](Doubles const& y) {
    Doubles z(y.size());
    for (std::size_t i = 0; i < z.size(); ++i) {
      for (std::size_t j = 0; j < x.size(); ++j) {
        z[i] += x[i - i % columns + j % columns] * x[j] * y[j - j % columns + i % columns];
      }
    }
    return z;
  };
  for (int iteration = 0; iteration < 5; ++iteration) {
    Doubles const once = times_gram(x);
    Doubles const twice = times_gram(once);
    for (std::size_t i = 0; i < x.size(); ++i)
      x[i] = 3.4445 * x[i] - 4.775 * once[i] + 2.0315 * twice[i];
  }
  double const aspect = static_cast<double>(rows) / static_cast<double>(columns);
  for (double& value : x) value *= std::sqrt(std::max(1.0, aspect));
  return x;
}

/// A tensor, and the matrices that DeepSpeed makes of it: none if it is Adam's.
struct MuonCase {
  char const* name;
  keel::Shape shape;
  std::size_t matrices;
  std::size_t rows = 0;
};

void muon_step(ExactTensor& x, std::vector<float> const& grad, MuonCase const& c, double lr) {
  x.add_moments(grad, 0.8, 0);
  std::size_t const size = grad.size() / c.matrices;
  for (std::size_t at = 0; at < grad.size(); at += size) {
    Doubles ahead(size);
    for (std::size_t i = 0; i < size; ++i) ahead[i] = 0.2 * grad[at + i] + 0.8 * x.first[at + i];
    for (std::size_t i = at; double const update : orthogonalised(ahead, c.rows)) {
      x.weights[i] -= lr * (0.1 * x.weights[i] + update);
      ++i;
    }
  }
}

void adamw_step(ExactTensor& x, std::vector<float> const& grad, int count, double lr) {
  x.add_moments(grad, 0.9, 0.95);
  for (std::size_t i = 0; i < grad.size(); ++i) {
    double const root = std::sqrt(x.second[i] / (1 - std::pow(0.95, count))) + 1e-10;
    x.weights[i] -= lr * (0.1 * x.weights[i] + x.first[i] / (1 - std::pow(0.9, count)) / root);
  }
}

}  // namespace

TEST_CASE("a LAMB config trains by DeepSpeed's formula") {
  std::vector<std::pair<char const*, FusedLamb>> const cases{
      {R"("lr": 0.05)", {.lr = 0.05}},
      {R"("lr": 11e-3, "weight_decay": 0.01, "bias_correction": false, "max_coeff": 0.3,
          "min_coeff": 0.01)",
       {11e-3, 0.01, false, 0.3, 0.01}},
      {R"("lr": 0.1, "weight_decay": 0.2, "min_coeff": 0.05, "betas": [0.5, 0.8], "eps": 0.1,
          "eps_inside_sqrt": true)",
       {0.1, 0.2, true, 10, 0.05, 0.5, 0.8, 0.1, true}}};
  for (auto const& [params, formula] : cases) {
    INFO(params);
    // The ratio starts undefined, under its floor, within its limits and over them.
    Shaped<float> model;
    std::vector<ExactTensor> exact;
    for (double const size : {0.0, 1e-3, 0.5, 50.0}) {
      std::vector<float> const first = random_values<float>(150, 1, size);
      model.add(first, first.size(), {.decay = size != 0.5});
      exact.push_back(exact_tensor(first));
    }
    Recipe opt{backend(), model.params,
               std::get<keel::Lamb>(with_any(optimizer_key("Lamb", params)).rule), unit_scale,
               no_limit};
    for (int count = 1; count <= 6; ++count) {
      std::vector<float> const grad = random_values<float>(150, static_cast<unsigned>(count + 1));
      for (std::size_t t = 0; t < exact.size(); ++t) {
        model.tensors[t].grads.set(grad);
        formula.step(exact[t], grad, count, t != 2);
      }
      opt.step();
    }
    for (std::size_t t = 0; t < exact.size(); ++t) exact[t].check(model.tensors[t].weights.get());
  }
}

TEST_CASE("BERT's large-batch LAMB config runs in an engine") {
  keel::AnyDeepSpeedConfig const config = keel::parse_any_deepspeed(R"({
    "train_batch_size": 65536, "train_micro_batch_size_per_gpu": 64, "gradient_clipping": 1.0,
    "optimizer": {"type": "Lamb", "params": {"lr": 11e-3, "weight_decay": 0.01,
                  "bias_correction": false, "max_coeff": 0.3, "min_coeff": 0.01}},
    "fp16": {"enabled": true, "loss_scale": 0}})");
  keel::Parameters<half> params;
  auto const weight = params.declare("weight", 40);
  std::vector<float> const first = random_values<float>(40, 1);
  ExactTensor exact = exact_tensor(first);
  std::vector<float> trained;
  keel::dispatch_deepspeed<half, keel::Lamb>(config, [&](auto choice) {
    auto engine = choice.engine(backend(), params);
    engine.initialize(
        [&](keel::TensorInit const& tensor) { std::ranges::copy(first, tensor.values.begin()); });
    for (int count = 1; count <= 3; ++count) {
      // Exact in fp16 under the scale, and short of the clip.
      std::vector<float> grad(first.size());
      for (int i = 0; float& value : grad) value = static_cast<float>(++i * count % 7 - 3) / 1024;
      float const scale = engine.loss_scale();
      REQUIRE(engine.micro_batches().size() == 1024);
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        keel::Pass const pass = engine.begin(batch, 64);
        std::ranges::transform(grad, pass.grad(weight), [&](float g) { return half(g * scale); });
        pass.finish(1.0);
      }
      REQUIRE(engine.step().applied());
      FusedLamb{11e-3, 0.01, false, 0.3, 0.01}.step(exact, grad, count, true);
    }
    trained = engine.master("weight");
  });
  REQUIRE(trained.size() == first.size());
  exact.check(trained);
}

TEST_CASE("a Muon config trains each tensor by DeepSpeed's formula for it") {
  std::vector<MuonCase> const cases{{"embed_tokens", {6, 5}, 0},  {"bias", 7, 0},
                                    {"wide", {4, 9}, 1, 4},       {"tall", {10, 3}, 1, 10},
                                    {"conv", {5, 2, 2, 3}, 1, 5}, {"experts", {3, 6, 4}, 3, 6},
                                    {"lm_head", {6, 5}, 0}};
  keel::Parameters<bfloat16> params;
  for (MuonCase const& c : cases) params.declare<float>(c.name, c.shape);
  keel::AnyDeepSpeedConfig const config =
      with_any(optimizer_key(
                   "Muon", R"("lr": 0.01, "muon_lr": 0.05, "momentum": 0.8, "weight_decay": 0.1)") +
               R"(, "bf16": true, "scheduler": {"type": "WarmupLR",
                                      "params": {"warmup_num_steps": 4, "warmup_type": "linear"}})");
  check_refused(
      [&] { keel::dispatch_deepspeed<bfloat16, keel::AdamW, keel::Lamb>(config, [](auto) {}); },
      {"Muon with AdamW in bf16", "only for bf16, AdamW, LAMB"});

  std::vector<ExactTensor> exact;
  keel::dispatch_deepspeed<bfloat16, keel::MuonWith<keel::AdamW>>(config, [&](auto choice) {
    auto engine = choice.engine(backend(), params);
    engine.initialize([&](keel::TensorInit const& tensor) {
      std::vector<float> const first = random_values<float>(tensor.values.size(), 1);
      std::ranges::copy(first, tensor.values.begin());
      exact.push_back(exact_tensor(first));
    });
    for (int count = 1; double const factor : {0.0, 0.0, 0.25, 0.5, 0.75, 1.0}) {
      keel::Pass const pass = engine.begin(engine.micro_batches().at(0), 1);
      for (std::size_t t = 0; t < cases.size(); ++t) {
        auto const grad = random_values<float>(exact[t].start.size(), static_cast<unsigned>(count));
        std::ranges::copy(grad, pass.grad(keel::Param<float>{t}));
        if (cases[t].matrices > 0) {
          muon_step(exact[t], grad, cases[t], 0.05 * factor);
        } else {
          adamw_step(exact[t], grad, count, 0.01 * factor);
        }
      }
      pass.finish(1.0);
      engine.step();
      ++count;
    }
    for (std::size_t t = 0; t < cases.size(); ++t) {
      INFO(cases[t].name);
      exact[t].check(engine.master(cases[t].name));
    }
  });
  CHECK(exact.size() == cases.size());
}

}  // namespace test

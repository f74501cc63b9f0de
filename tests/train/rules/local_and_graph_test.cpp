#include <algorithm>

#include "support/ranks.hpp"
#include "support/recipe.hpp"

#if defined(__CUDACC__)
#include "support/graph.cuh"
#endif

namespace test {

/// LAMB, Muon and an average, with gradients that stay on the back end.
class RecipeSteps {
 public:
  keel::Engine<Backend, bfloat16, SpyComm, keel::Lamb, keel::Group<keel::Muon>, keel::WeightAverage,
               keel::Rollback>
      engine;

  RecipeSteps(Rank& rank, keel::ShardingStrategy auto strategy)
      : engine{rank.backend,
               declared(),
               rank.comm,
               keel::Lamb{.lr = 0.05},
               keel::Group{"m", keel::Muon{.lr = 0.1}},
               keel::WeightAverage{0.5},
               keel::Rollback{.budget = 0},
               strategy},
        rank_(rank),
        sums_(rank.hold(random_values<float>(size, 2 + static_cast<unsigned>(rank.number)))) {
    engine.initialize([](keel::TensorInit const& tensor) {
      std::ranges::copy(random_values<float>(size, 1), tensor.values.begin());
    });
  }

  void passes() {
    keel::Pass const pass = engine.begin(engine.micro_batches().at(0), 1);
    for (char const* name : {"vector", "matrix"}) {
      keel::accumulate(rank_.backend, sums_, pass.weights<bfloat16>(name), size);
      keel::cast(rank_.backend, pass.grad<bfloat16>(name), sums_, size);
    }
    pass.finish(1.0);
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      passes();
      engine.step_async();
    }
  }

  [[nodiscard]] std::vector<std::vector<float>> state() const {
    return {engine.master("vector"), engine.master("matrix"), engine.average("vector"),
            engine.average("matrix")};
  }

  static constexpr std::int64_t size = 96;

 private:
  static keel::Parameters<bfloat16> declared() {
    keel::Parameters<bfloat16> params;
    params.declare("vector", size);
    params.declare("matrix", {8, size / 8}, {.group = "m"});
    return params;
  }

  Rank& rank_;
  float* sums_;
};

TEST_CASE("a meeting averages the weights of tensor rules, and their weight averages") {
  auto const ranks = on_ranks(2, [](Rank& rank) {
    RecipeSteps run(rank, keel::LocalSteps{});
    run.train(2);
    auto const apart = run.state();
    run.engine.meet();
    keel::with_average(run.engine, [] {});
    return std::pair(apart, run.state());
  });
  auto const& [first, met] = ranks[0];
  auto const& second = ranks[1].first;
  CHECK((met == ranks[1].second));
  for (std::size_t array = 0; array < met.size(); ++array) {
    CHECK(first[array] != second[array]);
    for (std::size_t i = 0; i < RecipeSteps::size; ++i)
      check_near(met[array][i], (double{first[array][i]} + second[array][i]) / 2, 0, 2e-7);
  }
}

#if defined(__CUDACC__)
TEST_CASE("an engine's graph holds the tensor pass and the average") {
  auto const [replayed, eager] = on_ranks(1, [](Rank& rank) {
    RecipeSteps run(rank, keel::Sharding{});
    keel::CapturedUpdate update;
    Graph const graph(
        rank.backend.stream, [&] { update = run.engine.capture([&] { run.passes(); }); },
        cudaStreamCaptureModeThreadLocal);
    for (int step = 0; step < 3; ++step) run.engine.replay(update, [&] { return graph.launch(); });

    RecipeSteps plain(rank, keel::Sharding{});
    plain.train(3);
    return std::pair(run.state(), plain.state());
  })[0];
  CHECK((replayed == eager));
}
#endif

}  // namespace test

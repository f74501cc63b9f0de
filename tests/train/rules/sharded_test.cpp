#include <algorithm>
#include <functional>

#include <keel/io/checkpoint.hpp>
#include <keel/io/export_weights.hpp>
#include <keel/io/load_weights.hpp>
#include <keel/io/transfer_state.hpp>

#include "support/folder.hpp"
#include "support/mirrored_rule.hpp"
#include "support/ranks.hpp"
#include "support/recipe.hpp"

namespace test {
namespace {

using RecipeEngine = keel::Engine<Backend, bfloat16, SpyComm, keel::Lamb, keel::Group<keel::Muon>,
                                  keel::Group<Mirrored>, keel::WeightAverage, keel::Rollback>;

/// Small buckets cut its matrices among ranks and buckets. Gradients depend on the weights.
class RecipeRun {
 public:
  using State = std::vector<std::vector<float>>;

  RecipeRun(Rank& rank, int stage, bool offload = false, bool muon = true,
            keel::Rollback rollback = {.budget = 0})
      : rank_(rank),
        params_(declared(muon)),
        engine{rank.backend,
               params_,
               rank.comm,
               keel::Lamb{.lr = 0.05},
               muon ? std::vector{keel::Group{"m", keel::Muon{.lr = 0.1}}}
                    : std::vector<keel::Group<keel::Muon>>{},
               keel::WeightAverage{0.5},
               rollback,
               keel::Sharding{stage, keel::Reduction::ordered, offload, 1},
               keel::LockedGlobalBatch{.samples = 3}} {}

  static keel::Parameters<bfloat16> declared(bool muon) {
    std::string const group = muon ? "m" : "";
    keel::Parameters<bfloat16> params;
    params.declare("embed", 14001);
    params.declare("wide", {12, 1500}, {.group = group});
    params.declare("bias", 77);
    params.declare("tall", {700, 9}, {.group = group});
    params.declare("small", {5, 3}, {.group = group});
    params.declare("last", {8, 40}, {.group = group});
    params.declare("empty", {0, 4}, {.group = group});
    return params;
  }

  RecipeRun& start() {
    engine.initialize([](keel::TensorInit const& tensor) {
      std::ranges::copy(random_values<float>(tensor.values.size(), 1), tensor.values.begin());
    });
    return *this;
  }

  RecipeRun& train(int steps, float last_value = 0) {
    for (int step = 0; step < steps; ++step) {
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        keel::Pass const pass = engine.begin(batch, 1);
        for (std::size_t t = 0; t < 6; ++t) {
          keel::Param<bfloat16> const param{t};
          std::vector<float> const weights =
              rank_.read(pass.weights(param), tensors_of(params_).all()[t].count);
          auto gradient =
              random_values<bfloat16>(weights.size(), static_cast<unsigned>(batch.first));
          for (std::size_t i = 0; i < weights.size(); ++i) gradient[i] = gradient[i] + weights[i];
          gradient.back() = last_value;
          rank_.write(pass.grad(param), gradient);
        }
        pass.finish(1.0);
      }
      engine.step();
    }
    return *this;
  }

  /// The master, first slot and average of each tensor.
  [[nodiscard]] State state() const {
    State all;
    for (keel::detail::Tensor const& tensor : tensors_of(params_).all()) {
      all.push_back(engine.master(tensor.name));
      all.push_back(engine.slot(tensor.name, 0));
      all.push_back(engine.average(tensor.name));
    }
    return all;
  }

  /// "wide", as a model would read it.
  std::vector<float> evaluated() {
    std::vector<float> seen;
    engine.evaluate(1, [&](std::int64_t /*batch*/, keel::Pass& pass) {
      seen = rank_.read(pass.weights(keel::Param<bfloat16>{1}), 18000);
      return keel::BatchLoss{1.0, 1};
    });
    return seen;
  }

 private:
  Rank& rank_;
  keel::Parameters<bfloat16> params_;

 public:
  RecipeEngine engine;
};

using RecipeWork = std::function<void(RecipeRun&)>;

RecipeRun::State recipe_after(int world, int stage, RecipeWork const& work, bool offload = false,
                              bool muon = true) {
  auto const states = on_ranks(world, [&](Rank& rank) {
    RecipeRun run(rank, stage, offload, muon);
    work(run);
    return run.state();
  });
  REQUIRE(std::ranges::count(states, states[0]) == world);
  return states[0];
}

std::vector<float> rounded_to_bf16(std::vector<float> values) {
  for (float& value : values) value = bfloat16(value);
  return values;
}

}  // namespace

TEST_CASE("Muon, Lamb and the average have the same bits on any ranks and at any stage") {
  auto const work = [](RecipeRun& run) { run.start().train(1).train(1, not_a_number()).train(1); };
  RecipeRun::State const alone = recipe_after(1, 0, work);
  CHECK((alone != recipe_after(1, 0, [](RecipeRun& run) { run.start().train(1); })));
  for (auto const& [world, stage] : {std::pair{3, 0}, {2, 1}, {3, 2}, {5, 3}}) {
    INFO(world << " ranks at stage " << stage);
    CHECK((recipe_after(world, stage, work) == alone));
  }
}

TEST_CASE("an engine's tensor pass is an optimizer's") {
  Shaped<bfloat16> model;
  model.add(random_values<bfloat16>(14001, 1), 14001);
  model.add(random_values<bfloat16>(18000, 1), {12, 1500}, {.group = "m"});
  for (Tensor<bfloat16> const& tensor : model.tensors)
    tensor.grads.set(random_values<bfloat16>(tensor.grads.span().size(), 2));
  keel::Group const muon{"m", keel::Muon{.lr = 0.1}};

  // Borrowed, and so gathered back into the user's arrays.
  auto const results = on_ranks(2, [&, weights = model.tensors[1].weights.get(),
                                    grads = model.tensors[1].grads.get()](Rank& rank) {
    keel::Parameters<bfloat16> params;
    params.add("0", rank.hold(random_values<bfloat16>(14001, 1)),
               rank.hold(random_values<bfloat16>(14001, 2)), 14001);
    bfloat16* const matrix = rank.hold(weights);
    params.add("1", matrix, rank.hold(grads), {12, 1500}, {.group = "m"});
    RecipeEngine engine{rank.backend, params, rank.comm, muon, keel::Zero1{.bucket_elements = 1}};
    engine.begin(engine.micro_batches().at(0), 1).finish(1.0);
    return RecipeRun::State{std::vector<float>(engine.cross_check().size()), engine.master("0"),
                            rank.read(matrix, 18000)};
  });
  Recipe opt{backend(), model.params, muon, unit_scale, no_limit};
  opt.step();
  for (RecipeRun::State const& result : results)
    CHECK((result == RecipeRun::State{{}, opt.master("0"), model.tensors[1].weights.floats()}));
}

TEST_CASE("a user's rule sees a whole tensor and its norms, though three ranks hold it") {
  constexpr std::size_t count = 30001;
  std::vector<bfloat16> const grads = random_values<bfloat16>(count, 2);
  auto const masters = on_ranks(3, [&](Rank& rank) {
    keel::Parameters<bfloat16> params;
    auto const param = params.declare("w", count, {.group = "own"});
    RecipeEngine engine{rank.backend,
                        params,
                        rank.comm,
                        keel::Group{"own", Mirrored{}},
                        keel::Sharding{.stage = 2},
                        keel::LockedGlobalBatch{.samples = 3}};
    engine.initialize([](keel::TensorInit const& init) { std::ranges::fill(init.values, 1); });
    auto const pass = engine.begin(engine.micro_batches().at(0), 1);
    rank.write(pass.grad(param), grads);
    pass.finish(1.0);
    engine.step();
    return engine.master("w");
  });
  std::vector<double> expected(grads.rbegin(), grads.rend());
  double const rate = 0.25 * std::sqrt(count) / distance(expected, std::vector<double>(count));
  for (double& value : expected) value = 1 - rate * value;
  for (std::vector<float> const& master : masters)
    CHECK(distance(master, expected) < 1e-6 * std::sqrt(count));
}

TEST_CASE("each matrix has one owner, and owners' work differs by at most one matrix") {
  keel::Parameters<bfloat16> params;
  for (int layer = 0; layer < 12; ++layer) {
    for (keel::Shape const& shape : {keel::Shape{768, 2304}, {768, 768}, {768, 3072}, {3072, 768}})
      params.declare(std::to_string(params.size()), shape);
  }
  keel::detail::TensorList const& list = tensors_of(params);
  keel::detail::GroupTable const groups(list,
                                        {keel::detail::GroupSettings::of("", 0, keel::Muon{})});
  for (int const world : {2, 3, 5, 8}) {
    keel::detail::Arena arena;
    keel::detail::TransformPlan plan(arena, {0, world}, groups, list, {});
    std::vector<int> owners(params.size());
    std::vector<double> work(static_cast<std::size_t>(world));
    plan.for_each_job([&](keel::detail::TransformPlan::Job const& job) {
      ++owners[job.tensor];
      work[static_cast<std::size_t>(job.owner)] +=
          static_cast<double>(list.all()[job.tensor].count);
    });
    CHECK(owners == std::vector<int>(48, 1));
    CHECK(std::ranges::max(work) - std::ranges::min(work) <= 768 * 3072);
  }
}

TEST_CASE("a matrix that fails on its owner is kept by every rank that holds a part of it") {
  RecipeRun::State const before = recipe_after(1, 0, [](RecipeRun& run) { run.start().train(1); });
  RecipeRun::State const after = recipe_after(3, 2, [](RecipeRun& run) {
    run.start().train(1).engine.set_group("m", keel::Muon{.polynomial = {1e30, 0, 0}});
    try {
      run.train(2);
    } catch (keel::TrainingError const& error) {
      if (error.report().tensor != "wide") throw;
      return run.engine.clear_error();
    }
    throw std::logic_error("the run went on");
  });
  CHECK(same_bits(after[3], before[3]));
  CHECK(same_bits(after[4], before[4]));
}

TEST_CASE("Muon, Lamb and the average resume on another number of ranks") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  RecipeRun::State const unbroken = recipe_after(3, 2, [&](RecipeRun& run) {
    checkpoints.save(run.start().train(1).engine);
    run.train(1);
  });
  for (auto const& [world, stage] : {std::pair{2, 3}, {2, 0}}) {
    CHECK((unbroken == recipe_after(world, stage, [&](RecipeRun& run) {
             static_cast<void>(checkpoints.resume(run.engine));
             run.train(1);
           })));
  }

  auto const transferred = on_ranks(2, [&](Rank& rank) {
    RecipeRun first(rank, 1);
    RecipeRun second(rank, 3);
    keel::transfer_state(first.start().train(1).engine, second.engine);
    return second.train(1).state();
  });
  CHECK((transferred[0] == unbroken));

  RecipeRun::State const fresh = recipe_after(2, 1, [&](RecipeRun& run) {
    static_cast<void>(checkpoints.resume(run.engine, {.weights_only = true}));
  });
  CHECK(same_bits(fresh[2], fresh[0]));
}

TEST_CASE("a sharded average can be evaluated and exported, and a rollback restores it") {
  Folder const folder;
  auto const seen = on_ranks(3, [&](Rank& rank) {
    RecipeRun run(rank, 3, false, true, {.every = 100, .skips = 1});
    RecipeRun::State const first = run.start().state();
    run.train(2);
    RecipeRun::State all{run.engine.average("wide"), run.engine.master("wide")};
    all.push_back(keel::with_average(run.engine, [&] { return run.evaluated(); }));
    all.push_back(run.evaluated());
    keel::export_weights(run.engine, folder / "average.safetensors", {.average = true});
    // The snapshot from before the loan is still there.
    if (run.train(1, not_a_number()).state() != first) throw std::logic_error("no rollback");
    static_cast<void>(keel::load_weights(run.engine, folder / "average.safetensors"));
    all.push_back(run.engine.master("wide"));
    all.push_back(run.engine.average("wide"));
    return all;
  });
  for (RecipeRun::State const& all : seen) {
    CHECK(!same_bits(all[0], all[1]));
    CHECK(same_bits(all[2], rounded_to_bf16(all[0])));
    CHECK(same_bits(all[3], rounded_to_bf16(all[1])));
    CHECK(same_bits(all[4], all[0]));
    CHECK(same_bits(all[5], all[0]));
  }

  auto const refusal = [&](RecipeWork const& work) {
    return errors_on_ranks(1, [&](Rank& rank) {
      RecipeRun run(rank, 0);
      keel::with_average(run.start().engine, [&] { work(run); });
    })[0];
  };
  check_mentions(refusal([](RecipeRun& run) { run.train(1); }), {"begin", "inside with_average"});
  check_mentions(
      refusal([&](RecipeRun& run) { keel::Checkpoints(folder.path()).save(run.engine); }),
      {"saving", "inside with_average"});
}

#if defined(__CUDACC__)
TEST_CASE("under offload Lamb and the average keep their bits, and Muon is refused") {
  auto const work = [](RecipeRun& run) {
    keel::with_average(run.start().train(1).engine, [] {});
    run.train(1);
  };
  CHECK((recipe_after(2, 2, work, true, false) == recipe_after(1, 0, work, false, false)));
  check_mentions(errors_on_ranks(1, [](Rank& rank) { RecipeRun const run(rank, 2, true); })[0],
                 {"Muon", "offload"});
}
#endif

}  // namespace test

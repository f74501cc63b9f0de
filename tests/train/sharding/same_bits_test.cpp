#include "support/engine.hpp"

namespace test {

struct ToyRun {
  std::uint64_t digest = 0;
  std::string reports;
  std::vector<float> weight;
};

enum class Slow : std::uint8_t { nothing, collectives, model };

/// Three updates, of which the second ends an epoch short.
std::vector<ToyRun> run_toy(int world, keel::Sharding sharding, Slow slow = Slow::nothing) {
  sharding.bucket_elements = 20000;
  sharding.digest_every = 1;
  return on_ranks(world, [&](Rank& rank) {
    ToyModel<half> model(rank);
    model.slow = slow == Slow::model;
    TestEngine<half> engine{
        rank.backend,
        model.params,
        rank.comm,
        sharding,
        keel::AdamW{.lr = 0.05},
        keel::CosineDecay{.total = 9},
        keel::LockedGlobalBatch{.samples = 9, .micro = 2, .data = {.size = 14, .shuffle = true}}};
    engine.initialize([&](keel::TensorInit const& tensor) { model.fill(tensor); });
    rank.comm.notes->slow = slow == Slow::collectives;
    ToyRun run;
    while (engine.attempts() < 3) {
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        auto const pass = engine.begin(batch, model.tokens(batch));
        pass.finish(model(pass, batch));
      }
      engine.step_async();
    }
    keel::StepReport const last = engine.report();
    run.reports =
        keel::detail::concat(last.loss, " ", last.grad_norm, " ", last.tokens, " ", last.updates);
    run.digest = engine.digest();
    run.weight = engine.master("b.weight");
    return run;
  });
}

void check_same_runs(std::vector<ToyRun> const& runs, ToyRun const& expected) {
  for (ToyRun const& run : runs) {
    CHECK(run.digest == expected.digest);
    CHECK(run.reports == expected.reports);
    CHECK(same_bits(run.weight, expected.weight));
  }
}

TEST_CASE("one rank gives the same bits under every strategy") {
  ToyRun const alone = run_toy(1, {})[0];
  REQUIRE(alone.reports.ends_with(" 3"));
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    check_same_runs(run_toy(1, sharding), alone);
  }
}

TEST_CASE("the ordered reduction gives one rank's bits on any number under every stage") {
  ToyRun const alone = run_toy(1, {})[0];
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.reduction != keel::Reduction::ordered) continue;
    for (int const world : {2, 3, 4}) {
      INFO(describe(sharding) << "world " << world);
      check_same_runs(run_toy(world, sharding), alone);
    }
  }
}

TEST_CASE("the plain reduction agrees with the ordered one within rounding") {
  for (keel::Sharding const& sharding : strategies()) {
    std::vector<Given> script;
    script.reserve(7);
    for (unsigned j = 0; j < 7; ++j) script.push_back({random_values<float>(20000, j), 1 + j});
    std::vector<double> expected(20000);
    for (Given const& given : script) {
      for (std::size_t i = 0; i < expected.size(); ++i) {
        expected[i] += double{half(given.gradient[i])} * static_cast<double>(given.tokens) / 28;
      }
    }
    INFO(describe(sharding));
    CHECK(std::ranges::equal(
        run_script(3, sharding, script)[2].gradient, expected,
        [](float actual, double exact) { return std::abs(actual - exact) < 2e-7; }));
  }
}

TEST_CASE("slow collectives and a slow model change no bit") {
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.stage == 2) continue;
    INFO(describe(sharding));
    // Two ranks' plain sum has no order to vary.
    ToyRun const prompt = run_toy(2, {sharding.stage, sharding.reduction, sharding.offload})[0];
    check_same_runs(run_toy(2, sharding, Slow::collectives), prompt);
    check_same_runs(run_toy(2, sharding, Slow::model), prompt);
  }
}

/// A root with no units, so that no other wait hides a missing one. The tensor "rare" has a
/// gradient in every other update. Returns the weights, and the step at which a stop was heard.
std::vector<std::vector<float>> run_root(int world, keel::Sharding sharding, bool borrowed,
                                         Slow slow) {
  sharding.bucket_elements = 1;
  return on_ranks(world, [&](Rank& rank) {
    constexpr std::int64_t count = 9000;
    std::vector<float> const start(count, 1);
    keel::Parameters<half> params;
    for (char const* name : {"common", "rare"}) {
      if (borrowed) {
        params.add(name, rank.hold(start), rank.hold(std::vector<float>(count)), count);
      } else {
        params.declare<float>(name, count);
      }
    }
    TestEngine<half> engine{rank.backend,
                            params,
                            rank.comm,
                            sharding,
                            keel::AdamW{.lr = 0.05},
                            keel::LockedGlobalBatch{.samples = 4}};
    engine.initialize([](keel::TensorInit const& tensor) { std::ranges::fill(tensor.values, 1); });
    rank.comm.notes->slow = slow == Slow::collectives;
    while (!engine.done() && engine.attempts() < 6) {
      if (engine.attempts() == 2) engine.request_stop();
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        auto const pass = engine.begin(batch, 1 + batch.index);
        if (slow == Slow::model) stall(rank.backend);
        auto const* const weights = pass.weights<float>("common");
        keel::accumulate(rank.backend, pass.grad<float>("common"), weights, count,
                         static_cast<double>(batch.index + engine.attempts()));
        if (engine.attempts() % 2 == 0) {
          keel::accumulate(rank.backend, pass.grad<float>("rare"), weights, count);
        } else {
          pass.mark_unused("rare");
        }
        pass.finish(1);
      }
      engine.step_async();
    }
    bool const lags = !std::same_as<Backend, keel::Cpu> && !sharding.offload;
    return std::vector{engine.master("common").back(), engine.master("rare").back(),
                       engine.slot("common", 0).front(), engine.slot("rare", 0).front(),
                       static_cast<float>(engine.attempts() - (lags ? 1 : 0))};
  });
}

TEST_CASE("a root alone keeps its buffers and verdicts in order") {
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.reduction != keel::Reduction::ordered || sharding.stage % 2 == 0) continue;
    INFO(describe(sharding));
    std::vector<float> const alone =
        run_root(1, {0, sharding.reduction, sharding.offload}, false, Slow::nothing)[0];
    CHECK(alone.back() == 3);
    for (Slow const slow : {Slow::collectives, Slow::model}) {
      for (auto const& rank : run_root(2, sharding, sharding.stage == 1, slow))
        CHECK(same_bits(rank, alone));
    }
  }
}

}  // namespace test

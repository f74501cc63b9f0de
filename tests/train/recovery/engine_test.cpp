#include "support/engine.hpp"

#include <map>

namespace test {

using RescuedEngine = TestEngine<half, keel::Probing, keel::Recovery>;

TEST_CASE("a retry gives every rank the same samples again") {
  auto const ranks = on_ranks(2, [](Rank& rank) {
    keel::Parameters<half> params;
    auto const w = params.declare("w", 1);
    RescuedEngine engine{rank.backend, params, rank.comm,
                         keel::Sharding{.stage = 2, .offload = true},
                         keel::DynamicScale{.initial = 1024}};
    engine.initialize([](keel::TensorInit const& /*tensor*/) {});
    std::string seen;
    while (engine.attempts() < 3) {
      keel::MicroBatch const batch = engine.micro_batches().at(0);
      float const scale = rank.read(engine.loss_scale_ptr(), 1)[0];
      seen += keel::detail::concat(batch.first, "@", scale, " ");
      auto const pass = engine.begin(batch, 1);
      rank.write(pass.grad(w), {half((batch.first == 3 ? 200 : 1) * scale)});
      pass.finish(1);
      engine.step_async();
    }
    return seen + keel::detail::concat(engine.updates());
  });
  CHECK(ranks[0] == "0@1024 2@1024 2@512 2@256 4@256 3");
  CHECK(ranks[1] == "1@1024 3@1024 3@512 3@256 5@256 3");
}

TEST_CASE("a rollback is exact and the run goes on alike under every strategy") {
  struct Result {
    keel::StepReport rollback;
    bool exact = false;
    std::int64_t position = 0;
    std::uint64_t digest = 0;
  };
  auto const run = [](int world, keel::Sharding sharding) {
    return on_ranks(world, [&](Rank& rank) {
      ToyModel<half> model(rank);
      RescuedEngine engine{rank.backend,
                           model.params,
                           rank.comm,
                           sharding,
                           keel::AdamW{.lr = 0.01},
                           keel::LockedGlobalBatch{.samples = 3},
                           keel::Recovery{.rollback = {.every = 1, .skips = 1}}};
      engine.initialize([&](keel::TensorInit const& tensor) { model.fill(tensor); });
      Result result;
      std::map<std::int64_t, std::pair<std::uint64_t, std::vector<float>>> states;
      while (engine.attempts() < 4) {
        for (keel::MicroBatch const& batch : engine.micro_batches()) {
          auto const pass = engine.begin(batch, 1);
          double const loss = model(pass, batch);
          pass.finish(batch.first == 7 ? not_a_number() : loss);
        }
        keel::StepReport const report = engine.step();
        states[report.attempts] = {engine.digest(), engine.slot("b.weight", 1)};
        if (report.action != keel::Action::roll_back) continue;
        result = {report, states[report.attempts] == states.at(report.restored_step),
                  engine.window().first};
      }
      result.digest = engine.digest();
      return result;
    });
  };
  std::uint64_t const alone = run(1, {})[0].digest;
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.reduction != keel::Reduction::ordered) continue;
    INFO(describe(sharding));
    for (Result const& result : run(3, sharding)) {
      CHECK(result.rollback.attempts == 3);
      CHECK(result.rollback.restored_step == 1);
      CHECK(result.exact);
      CHECK(result.position == 9);
      // The last step's gradients depend on the weights that the model was given back.
      CHECK(result.digest == alone);
    }
  }
}

TEST_CASE("ranks with different recovery settings are refused") {
  for (std::string const& error : errors_on_ranks(2, [](Rank& rank) {
         keel::Parameters<half> const params;
         RescuedEngine const engine{rank.backend, params, rank.comm,
                                    keel::Recovery{.retry = {.budget = rank.number}}};
       })) {
    check_mentions(error, {"Retry.budget = 0", "Retry.budget = 1"});
  }
}

TEST_CASE("the model gets the scale back after retries that did not help") {
  for (float const scale : on_ranks(2, [](Rank& rank) {
         keel::Parameters<half> params;
         auto const w = params.declare("w", 1);
         RescuedEngine engine{rank.backend, params, rank.comm,
                              keel::Sharding{.stage = 2, .offload = true},
                              keel::DynamicScale{.initial = 16}};
         engine.initialize([](keel::TensorInit const& /*tensor*/) {});
         while (engine.attempts() < 1) {
           auto const pass = engine.begin(engine.micro_batches().at(0), 1);
           rank.write(pass.grad(w), {half(not_a_number())});
           pass.finish(1);
           engine.step_async();
         }
         return rank.read(engine.loss_scale_ptr(), 1)[0];
       })) {
    CHECK(scale == 8);
  }
}

TEST_CASE("ranks that hold none of the weights that were set roll back to the same step") {
  for (std::int64_t const restored : on_ranks(2, [](Rank& rank) {
         half* const data = rank.hold<half>({1, 0});
         keel::Parameters<half> params;
         params.add("w", data, data + 1, 1);
         RescuedEngine engine{rank.backend, params, rank.comm, keel::Sharding{.stage = 1},
                              keel::Recovery{.rollback = {.skips = 1}}};
         auto const step = [&](double loss) {
           engine.begin(engine.micro_batches().at(0), 1).finish(loss);
           return engine.step();
         };
         for (int i = 0; i < 3; ++i) step(1);
         engine.refresh_masters();
         return step(not_a_number()).restored_step;
       })) {
    CHECK(restored == 3);
  }
}

}  // namespace test

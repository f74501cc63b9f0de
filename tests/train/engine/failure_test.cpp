#include <new>

#include "support/engine.hpp"

namespace test {
namespace {

struct FallibleRun {
  ToyModel<half> model;
  TestEngine<half> engine;

  FallibleRun(Rank& rank, keel::Sharding sharding)
      : model(rank),
        engine{rank.backend,
               model.params,
               rank.comm,
               sharding,
               keel::DynamicScale{.initial = 4},
               keel::LockedGlobalBatch{.samples = 4}} {
    engine.initialize([&](keel::TensorInit const& tensor) { model.fill(tensor); });
  }

  keel::StepReport step() {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, 1);
      pass.finish(model(pass, batch));
    }
    return engine.step();
  }

  /// Leaves NaNs in the gradients, and a scope to be unwound.
  void fail_a_pass(Rank& rank) {
    try {
      auto const pass = engine.begin(engine.micro_batches().at(0), 1);
      rank.write(pass.grad<half>("tied"), {not_a_number()});
      auto const unit = pass.backward("b");
      rank.write(unit.grad<half>("b.weight"), {not_a_number()});
      throw std::bad_alloc();
    } catch (std::bad_alloc const&) {  // NOLINT(bugprone-empty-catch)
    }
  }
};

}  // namespace

TEST_CASE("an exception in one rank's pass costs all ranks one update") {
  // The update is skipped here because no pass runs.
  std::uint64_t const expected = on_ranks(1, [](Rank& rank) {
    FallibleRun run(rank, {.reduction = keel::Reduction::ordered});
    run.engine.step();
    run.step();
    return run.engine.digest();
  })[0];
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    for (auto const& [skipped, next, digest] : on_ranks(2, [&](Rank& rank) {
           FallibleRun run(rank, sharding);
           if (rank.number == 1) run.fail_a_pass(rank);
           keel::StepReport const first = run.step();
           keel::StepReport const second = run.step();
           return std::tuple(first, second, run.engine.digest());
         })) {
      CHECK(skipped.cause == keel::Cause::abandoned);
      CHECK((skipped.rank == 1 && skipped.micro_batch == 1 && skipped.tensor.empty()));
      CHECK(skipped.next_loss_scale == 4);
      CHECK((next.cause == keel::Cause::none && next.updates == 1));
      if (sharding.reduction == keel::Reduction::ordered) CHECK(digest == expected);
    }
  }
}

TEST_CASE("after a failed pass the state can be taken, and other calls say what to do") {
  auto const [error, attempts] = on_ranks(1, [](Rank& rank) {
    FallibleRun run(rank, {.stage = 3});
    run.fail_a_pass(rank);
    std::string text;
    try {
      static_cast<void>(run.engine.digest());
    } catch (std::invalid_argument const& refusal) {
      text = refusal.what();
    }
    std::string counts = run_state(run.engine)->counters().at("run.attempts");
    keel::StepReport const reported = run.engine.step();
    counts += keel::detail::concat(" ", name_of(reported.cause), " ", reported.attempts);
    run.fail_a_pass(rank);
    run_state(run.engine);
    return std::pair(text, counts + " " + std::to_string(run.step().attempts));
  })[0];
  check_mentions(error, {"abandoned update", "call step"});
  CHECK(attempts == "1 abandoned 1 3");
}

TEST_CASE("an update that is abandoned before its first pass is still to come at a save") {
  for (auto const& [saved_at, cause] : on_ranks(2, [](Rank& rank) {
         FallibleRun run(rank, {});
         if (rank.number == 1) run.engine.abandon_update();
         std::string const attempts = run_state(run.engine)->counters().at("run.attempts");
         return std::pair(attempts, run.step().cause);
       }))
    CHECK((saved_at == "0" && cause == keel::Cause::abandoned));
}

TEST_CASE("an exception in one rank's evaluation is raised on all, and training goes on") {
  auto const ranks = on_ranks(2, [](Rank& rank) {
    FallibleRun run(rank, {.stage = 3});
    std::string error;
    try {
      run.engine.evaluate(3, [&](std::int64_t i, keel::Pass& pass) {
        auto const unit = pass.forward("b");
        if (rank.number == 1 && i == 1) throw std::runtime_error("no memory");
        return keel::BatchLoss{1, 1};
      });
    } catch (std::exception const& thrown) {
      error = thrown.what();
    }
    return run.step().applied() ? error : "the step was skipped";
  });
  CHECK(ranks == std::vector<std::string>{"keel: rank 1 failed: no memory", "no memory"});
}

TEST_CASE("two forward passes and one backward give the joint loss's gradient under every stage") {
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    // The last of three ranks is idle. With three units, the first and the last share a buffer.
    for (std::vector<float> const& gradient : on_ranks(3, [&](Rank& rank) {
           std::vector<std::string> const units{"a", "bb", "ccc"};
           keel::Parameters<half> params;
           for (std::string const& unit : units) params.declare(unit, 1, {.unit = unit});
           TestEngine<half> engine{rank.backend,
                                   params,
                                   rank.comm,
                                   sharding,
                                   keel::AdamW{.beta1 = 0},
                                   keel::LockedGlobalBatch{.samples = 2},
                                   keel::Options{.forward_passes = 2}};
           engine.initialize(
               [](keel::TensorInit const& t) { t.values[0] = static_cast<float>(t.name.size()); });
           for (keel::MicroBatch const& batch : engine.micro_batches()) {
             auto const pass = engine.begin(batch, 1);
             float product = 1;  // The loss is f(1) f(2), where f(x) = a b c x.
             for (float const input : {1.0F, 2.0F}) {
               product *= input;
               for (std::string const& unit : units)
                 product *= rank.read(pass.forward(unit).weights<half>(unit), 1)[0];
             }
             for (std::size_t i = 3; i-- > 0;) {
               auto const unit = pass.backward(units[i]);
               rank.write(unit.grad<half>(units[i]),
                          {2 * product / rank.read(unit.weights<half>(units[i]), 1)[0]});
             }
             pass.finish(product);
           }
           engine.step();
           return std::vector{engine.slot("a", 0)[0], engine.slot("bb", 0)[0],
                              engine.slot("ccc", 0)[0]};
         }))
      CHECK(gradient == std::vector<float>{144, 72, 48});
  }
}

}  // namespace test

#include "support/engine.hpp"

namespace test {

/// Two units, each of one tensor named as it is, with weights of 1 and 2.
TestEngine<half> two_units(Rank& rank, keel::Sharding sharding) {
  keel::Parameters<half> params;
  params.declare("a", 5000, {.unit = "a"});
  params.declare("b", 5000, {.unit = "b"});
  TestEngine<half> engine{rank.backend,
                          params,
                          rank.comm,
                          sharding,
                          keel::AdamW{.beta1 = 0},
                          unclipped,
                          keel::FixedAccumulation{.steps = 3}};
  engine.initialize(
      [](keel::TensorInit const& t) { std::ranges::fill(t.values, t.name == "a" ? 1 : 2); });
  return engine;
}

TEST_CASE("a backward pass may recompute and add into its gradients") {
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    auto const ranks = on_ranks(2, [&](Rank& rank) {
      auto engine = two_units(rank, sharding);
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        auto const pass = engine.begin(batch, 1);
        for (char const* unit : {"b", "a"}) {
          auto const scope = pass.backward(unit);
          float const weight = rank.read(pass.forward(unit).weights<half>(unit) + 4999, 1)[0];
          half* const grad = scope.grad<half>(unit) + 4999;
          rank.write(grad, {rank.read(grad, 1)[0] + weight});
        }
        pass.finish(1);
      }
      engine.step();
      return std::vector{engine.slot("a", 0).back(), engine.slot("b", 0).back()};
    });
    CHECK(ranks[1] == std::vector<float>{1, 2});
  }
}

TEST_CASE("evaluation weighs unequal shares by tokens and changes no state") {
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    auto const ranks = on_ranks(3, [&](Rank& rank) {
      auto engine = two_units(rank, sharding);
      std::uint64_t const digest = engine.digest();
      // Rank 0 has no batch, rank 1 has one of 10 tokens, and rank 2 two of 20.
      keel::Evaluation const result =
          engine.evaluate(rank.number, [&](std::int64_t i, keel::Pass& pass) {
            char const* const unit = i == 0 ? "b" : "a";
            return keel::BatchLoss{rank.read(pass.forward(unit).weights<half>(unit) + 4999, 1)[0],
                                   10L * rank.number};
          });
      bool const untouched =
          engine.digest() == digest && engine.attempts() == 0 && engine.window().first == 0;
      engine.begin(engine.micro_batches().at(1), 1).finish(5);
      return std::tuple(result.loss, result.tokens, untouched, engine.step().loss);
    });
    for (auto const& rank : ranks) CHECK((rank == std::tuple(1.6, 50, true, 5.0)));
  }
}

TEST_CASE("misuse of a pass is refused by name") {
  using Misuse = std::function<void(TestEngine<half>&, keel::Pass const&)>;
  auto const check = [](Misuse const& misuse, std::initializer_list<std::string_view> parts) {
    check_mentions(errors_on_ranks(1,
                                   [&](Rank& rank) {
                                     auto engine = two_units(rank, {3});
                                     misuse(engine, engine.begin(engine.micro_batches().at(1), 1));
                                   })[0],
                   parts);
  };
  using Pass = keel::Pass const&;
  check([](auto&, Pass p) { auto const s = p.forward("c"); }, {"no unit named 'c'"});
  check([](auto&, Pass p) { static_cast<void>(p.weights<half>("a")); }, {"'a' needs a scope"});
  check([](auto&, Pass p) { static_cast<void>(p.forward("a").grad<half>("a")); },
        {"backward scope"});
  check([](auto&, Pass p) { static_cast<void>(p.forward("a").weights<float>("a")); },
        {"fp16", "fp32"});
  check([](auto&, Pass p) { static_cast<void>(p.forward("b")), static_cast<void>(p.forward("a")); },
        {"'a' is out of order"});
  check([](auto&, Pass p) { static_cast<void>(p.forward("a")), p.finish(1); },
        {"'a' is still open"});
  check([](auto&, Pass p) { p.finish(1), p.finish(1); }, {"has finished"});
  check([](auto& e, Pass) { e.step(); }, {"before the last pass was finished"});
  check([](auto& e, Pass p) { p.finish(1), static_cast<void>(e.begin(e.micro_batches()[0], 1)); },
        {"micro-batch 0"});
  check([](auto& e, Pass p) { p.finish(1), static_cast<void>(e.begin(e.micro_batches()[2], -4)); },
        {"tokens", "-4"});
}

}  // namespace test

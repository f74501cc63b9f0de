#include "support/engine.hpp"
#include "support/faulty_rule.hpp"

namespace test {

TEST_CASE("an engine's cross-check passes under every stage and takes the step") {
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.reduction != keel::Reduction::ordered) continue;
    INFO(describe(sharding));
    auto const ranks = on_ranks(2, [&](Rank& rank) {
      ToyModel<half> model(rank);
      TestEngine<half> engine{rank.backend, model.params, rank.comm, sharding};
      engine.initialize([&](keel::TensorInit const& tensor) { model.fill(tensor); });
      keel::MicroBatch const batch = engine.micro_batches().at(0);
      auto const pass = engine.begin(batch, 1);
      pass.finish(model(pass, batch));
      bool const same = engine.cross_check().empty();
      return same && engine.updates() == 1 ? 1 : 0;
    });
    CHECK(ranks == std::vector<int>{1, 1});
  }
}

#if !defined(__CUDACC__)
TEST_CASE("an engine's cross-check names the element on the rank that updates it") {
  auto const ranks = on_ranks(2, [](Rank& rank) {
    keel::Parameters<float> params;
    float* const grads = rank.hold(std::vector<float>(8192));
    params.add("w", rank.hold(std::vector<float>(8192)), grads, 8192);
    int calls = 0;
    keel::Engine engine{rank.backend, params, rank.comm, FaultyRule{.calls = &calls},
                        keel::Zero1{}};
    grads[5000] = 1;
    engine.begin(engine.micro_batches().at(0), 1).finish(1);
    return engine.cross_check();
  });
  CHECK(ranks[0].empty());
  check_mentions(to_string(ranks[1].at(0)), {"'w' at index 5000 is -2"});
}
#endif

}  // namespace test

#include "support/engine.hpp"

namespace test {

TEST_CASE("a fault is traced to its rank and micro-batch and sample under every strategy") {
  std::vector<Given> script(7, {std::vector<float>(9000, 1)});
  script[1] = {std::vector<float>(9000, not_a_number()), 0, not_a_number()};  // Has no tokens.
  for (bool const forward : {false, true}) {
    script[5].gradient[100] = script[6].gradient[8999] = not_a_number();
    if (forward) script[4].loss = script[6].loss = infinity();
    for (keel::Sharding const& sharding : strategies()) {
      INFO(describe(sharding));
      for (Seen const& seen : run_script(3, sharding, script)) {
        CHECK(seen.report.cause ==
              (forward ? keel::Cause::non_finite_loss : keel::Cause::non_finite_gradient));
        CHECK(seen.report.index == (forward ? -1 : 100));
        CHECK(seen.report.rank == (forward ? 1 : 2));
        CHECK(seen.report.suspect_samples == std::vector<std::int64_t>{forward ? 4 : 5});
      }
    }
  }
}

TEST_CASE("headroom is measured on the micro-batches and not on their mean") {
  // The mean is 0 everywhere, and the peak lies once in a whole register and once in a tail.
  for (std::size_t const index : {std::size_t{4100}, std::size_t{9002}}) {
    std::vector<Given> script(4, {std::vector<float>(9003)});
    script[1].gradient[index] = 250;
    script[2].gradient[index] = -250;
    for (keel::Sharding const& sharding : strategies(1)) {
      INFO(describe(sharding));
      for (Seen const& seen :
           run_script(2, sharding, script, unclipped, keel::HeadroomScale{.initial = 128}))
        CHECK(seen.report.next_loss_scale == 16);
    }
  }
}

TEST_CASE("what another bucket left in the padding is no gradient") {
  auto const scales = on_ranks(2, [](Rank& rank) {
    keel::Parameters<half> params;
    half* const grads = rank.hold(std::vector<half>(3));
    params.add("narrow", rank.hold(std::vector<half>(3, 1)), grads, 3);
    params.add("wide", rank.hold(std::vector<float>(500, 60000)),
               rank.hold(std::vector<float>(500)), 500);
    TestEngine<half> engine{rank.backend, params, rank.comm, keel::Zero1{},
                            keel::HeadroomScale{.initial = 4}};
    for (int step = 0; step < 3; ++step) {
      rank.write(grads, {1, 1, 1});
      engine.begin(engine.micro_batches().at(0), 1).finish(1);
      engine.step_async();
    }
    return engine.loss_scale();
  });
  CHECK(scales == std::vector<float>{32, 32});
}

TEST_CASE("every rank names the first bad probe and evaluation stops no step") {
  auto const ranks = on_ranks(3, [](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("w", 10);
    half const* const bad = rank.hold(std::vector<half>{1, infinity()});
    TestEngine<half, keel::Probing> engine{rank.backend, params, rank.comm,
                                           keel::LockedGlobalBatch{.samples = 10, .micro = 2}};
    engine.initialize([](keel::TensorInit const& /*tensor*/) {});
    engine.evaluate(1, [&](std::int64_t /*batch*/, keel::Pass& /*pass*/) {
      engine.probes().record("evaluation", bad, 2);
      return keel::BatchLoss{1, 1};
    });
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, batch.index == 0 ? 0 : 1);
      if (batch.index != 1)
        engine.probes().record(keel::detail::concat("batch", batch.index), bad, 2);
      pass.finish(1);
    }
    std::string const first = to_string(engine.step());
    // The samples named are those of the cause, though an earlier one has a bad probe.
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, 1);
      engine.probes().record_gradient("gradient", bad, 2);
      pass.finish(batch.index == 4 ? not_a_number() : 1);
    }
    return first + to_string(engine.step());
  });
  for (std::string const& text : ranks)
    check_mentions(text,
                   {"skipped", "probe 'batch2' at index 1", "rank 2, micro-batch 2, sample(s) 4 5",
                    "rank 1, micro-batch 4, sample(s) 18 19"});
}

TEST_CASE("a corrupt weight on one rank ends the run on all") {
  for (keel::Sharding const& sharding : strategies(1)) {
    INFO(describe(sharding));
    auto const errors = errors_on_ranks(2, [&](Rank& rank) {
      keel::Parameters<half> params;
      half* const weights = rank.hold(std::vector<half>(9000, 1));
      params.add("w", weights, rank.hold(std::vector<half>(9000)), 9000);
      TestEngine<half> engine{rank.backend, params, rank.comm, sharding};
      if (rank.number == 1) rank.write(weights + 8999, {not_a_number()});
      for (int step = 0; step < 2; ++step) {
        engine.begin(engine.micro_batches().at(0), 1).finish(rank.number == 1 ? not_a_number() : 1);
        engine.step();
      }
    });
    for (std::string const& error : errors)
      check_mentions(error, {"step 2", "already not finite", "'w' at index 8999", "on rank 1"});
  }
}

}  // namespace test

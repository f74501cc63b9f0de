#include <array>
#include <cmath>

#include "support/engine.hpp"

namespace test {

/// Checks the gradient that the rule sees, on every rank under every strategy.
void check_mean(int world, std::vector<Given> const& script, std::vector<double> const& expected,
                keel::ClipNorm clip = unclipped, keel::AnyScale scale = {},
                std::function<void(Seen const&)> const& check_more = {}) {
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding) << "world " << world);
    auto const ranks = run_script(world, sharding, script, clip, scale);
    for (Seen const& seen : ranks) {
      for (std::size_t i = 0; i < expected.size(); ++i)
        check_near(seen.gradient[i], expected[i], 5e-7);
      CHECK(seen.calls == ranks[0].calls);
      CHECK(seen.report.updates == 1);
      if (check_more) check_more(seen);
    }
  }
}

TEST_CASE("micro-batches count by their valid tokens") {
  for (int const world : {1, 2}) {
    check_mean(world, {{{1}, 10, 3}, {{2}, 100, 14}}, {21.0 / 11}, unclipped, {},
               [](Seen const& seen) {
                 CHECK(seen.report.tokens == 110);
                 CHECK(seen.report.samples == 2);
                 CHECK(seen.report.loss == 13);
               });
  }
}

TEST_CASE("every micro-batch reaches the sum") {
  check_mean(1, {{{1}}, {{2}}, {{3}}, {{4}}}, {2.5});
  check_mean(2, {{{0}}, {{0}}, {{4}}, {{0}}}, {1});
}

TEST_CASE("bf16 gradients are summed in fp32") {
  CHECK(run_script<bfloat16>(1, {}, std::vector<Given>(1024, {{1}}))[0].gradient[0] == 1);
}

TEST_CASE("a micro-batch with no tokens is left out whatever it holds") {
  for (int const world : {1, 2}) {
    check_mean(world, {{{not_a_number()}, 0, not_a_number()}, {{3}, 5, 7}}, {3}, unclipped, {},
               [](Seen const& seen) { CHECK(seen.report.loss == 7); });
  }
}

TEST_CASE("a batch with no tokens changes neither weights nor scale") {
  for (keel::Sharding const& sharding : strategies()) {
    for (Seen const& seen : run_script(2, sharding, {{{1}, 0}, {{1}, 0}}, unclipped,
                                       keel::DynamicScale{.initial = 8, .window = 1})) {
      CHECK(seen.report.cause == keel::Cause::empty_batch);
      CHECK(seen.report.next_loss_scale == 8);
      CHECK(seen.master[0] == 1);
    }
  }
}

TEST_CASE("fp16 pieces neither overflow nor underflow on their way to the mean") {
  check_mean(8, std::vector<Given>(8, {{40000, 0x1p-24F}}), {40000, 0x1p-24});
}

TEST_CASE("the norm covers each owned element once and unscaled") {
  std::vector<float> gradient(8192);
  gradient.front() = 3;
  gradient.back() = 4;
  std::vector<double> clipped(gradient.size());
  clipped.front() = 0.6;
  clipped.back() = 0.8;
  check_mean(2, {{gradient}, {gradient}}, clipped, {.max_norm = 1}, keel::StaticScale{.value = 64},
             [](Seen const& seen) { CHECK(seen.report.grad_norm == 5); });
}

TEST_CASE("ranks with no elements or no work keep step with the rest") {
  Seen const alone = run_script(1, {}, {{{2, 3, 6}}})[0];
  check_mean(8, {{{2, 3, 6}}}, {2, 3, 6}, unclipped, {}, [&](Seen const& seen) {
    CHECK(seen.report.grad_norm == 7);
    CHECK(seen.master == alone.master);
  });
}

TEST_CASE("one collective of one size carries the verdict of any model") {
  std::string const record =
      keel::detail::concat("all_gather:", sizeof(keel::detail::StepRecord), " ");
  for (std::size_t const count : {1U, 300000U}) {
    std::string const calls = run_script(2, {2}, {{std::vector<float>(count)}})[0].calls;
    CHECK(calls.find(record) != std::string::npos);
    CHECK(calls.find(record) == calls.rfind(record));
  }
}

TEST_CASE("an indivisible batch takes each sample once") {
  auto const ranks = on_ranks(4, [](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("w", 5, {.unit = "layer"});
    TestEngine<half> engine{rank.backend, params, rank.comm, keel::Zero3{},
                            keel::LockedGlobalBatch{.samples = 37, .micro = 2}};
    engine.initialize([](keel::TensorInit const& /*tensor*/) {});
    for (keel::MicroBatch const& batch : engine.micro_batches())
      engine.begin(batch, batch.count).finish(1);
    std::int64_t const own = engine.window().share_samples();
    std::int64_t const all = engine.step().samples;
    return std::tuple(own, all, rank.comm.notes->calls, engine.warnings().at(0));
  });
  for (std::size_t i = 0; auto const& [own, all, calls, warning] : ranks) {
    CHECK(own == std::vector<int>{10, 10, 9, 8}[i++]);
    CHECK(all == 37);
    CHECK(calls == std::get<2>(ranks[0]));
    check_mentions(warning, {"1 of 4 ranks", "1, 19"});
  }
}

TEST_CASE("a tensor that only a micro-batch with no tokens reaches does not decay") {
  auto const masters = on_ranks(1, [](Rank& rank) {
    keel::Parameters<half> params;
    std::array const tensors{params.declare("unreached", 1), params.declare("reached", 1)};
    TestEngine<half> engine{rank.backend, params, rank.comm, keel::LockedGlobalBatch{.samples = 2},
                            keel::AdamW{.lr = 0.5, .weight_decay = 1}};
    engine.initialize([](keel::TensorInit const& tensor) { tensor.values[0] = 1; });
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, /*tokens=*/batch.index);
      rank.write(pass.grad(tensors.at(static_cast<std::size_t>(batch.index))), {half(0)});
      pass.finish(1);
    }
    engine.step();
    return std::pair(engine.master("unreached")[0], engine.master("reached")[0]);
  });
  CHECK(masters[0] == std::pair(1.0F, 0.5F));
}

TEST_CASE("micro-batches may have weights that are not whole") {
  for (keel::Sharding const& sharding : strategies(2)) {
    INFO(describe(sharding));
    auto const [report, gradient, norm, evaluation] = on_ranks(2, [&](Rank& rank) {
      keel::Parameters<half> params;
      auto const w = params.declare("w", 1);
      TestEngine<half> engine{rank.backend, params, rank.comm, sharding, keel::AdamW{.beta1 = 0}};
      engine.initialize([](keel::TensorInit const& /*tensor*/) {});
      float const value = rank.number == 0 ? 1 : 3;
      double const weight = rank.number == 0 ? 2.5 : 1.5;
      auto const pass = engine.begin(engine.micro_batches().at(0), weight);
      rank.write(pass.grad(w), {value});
      pass.finish(value);
      keel::StepReport const last = engine.step();
      return std::tuple(last, engine.slot("w", 0)[0], engine.grad_stats("w").norm,
                        engine.evaluate(1, [&](std::int64_t, keel::Pass&) {
                          return keel::WeightedLoss{value, weight / 8};
                        }));
    })[0];
    CHECK((gradient == 1.75 && norm == 1.75));
    CHECK((report.loss == 1.75 && report.weight == 4));
    CHECK(evaluation.loss == 1.75);
  }
}

TEST_CASE("an update with micro-batches left out names the shortfall") {
  auto const [report, warnings] = on_ranks(1, [](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("w", 1);
    TestEngine<half> engine{rank.backend, params, rank.comm,
                            keel::LockedGlobalBatch{.samples = 16}};
    engine.initialize([](keel::TensorInit const& /*tensor*/) {});
    engine.begin(engine.micro_batches().at(0), 1).finish(1);
    keel::StepReport const last = engine.step();
    return std::pair(last, engine.warnings());
  })[0];
  CHECK(report.missing_samples == 15);
  REQUIRE(warnings.size() == 1);
  check_mentions(warnings[0], {"only 1 of the batch's 16 samples"});
}

TEST_CASE("more micro-batches than fp32 can sum are refused") {
  auto const error = [](std::int64_t samples) {
    return errors_on_ranks(1, [&](Rank& rank) {
      keel::Parameters<half> params;
      params.declare("w", 1);
      TestEngine<half>{rank.backend, params, rank.comm,
                       keel::LockedGlobalBatch{.samples = samples}};
    })[0];
  };
  CHECK(error(1 << 16).empty());
  check_mentions(error(1 << 30), {"1073741824 samples", "more than 65536 micro-batches"});
}

}  // namespace test

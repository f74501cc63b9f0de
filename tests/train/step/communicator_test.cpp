#include "support/engine.hpp"

namespace test {

using SharedOptimizer = keel::Optimizer<Backend, half, SpyComm, keel::AdamW, keel::AnyScale,
                                        keel::ClipNorm, keel::Rollback>;

TEST_CASE("optimizers of different tensors share one norm and one verdict") {
  auto const ranks = on_ranks(2, [](Rank& rank) {
    half* const data = rank.hold<half>({0, 0, rank.number == 0 ? 2 : 3, 6});
    keel::Parameters<half> params;
    params.add("part " + std::to_string(rank.number), data, data + 2, 1);
    params.add("gain", data + 1, data + 3, 1, {.replicated = true});
    SharedOptimizer opt{rank.backend, params, rank.comm, keel::AdamW{.beta1 = 0},
                        keel::DynamicScale{.initial = 1, .floor = 0.5}};
    keel::StepReport const good = rank.number == 1 ? opt.step(2.5) : opt.step();
    if (rank.number == 1) rank.write(data + 3, {infinity()});
    keel::StepReport const bad = opt.step();
    return std::tuple(good, opt.slot("gain", 0)[0], bad);
  });
  for (auto const& [good, clipped, bad] : ranks) {
    CHECK(good.grad_norm == 7);
    CHECK(good.loss == 2.5);
    check_near(clipped, 6.0 / 7, 1e-6);
    check_mentions(to_string(bad), {"skipped", "on rank 1", "1 -> 0.5"});
  }
  CHECK(std::get<2>(ranks[0]).tensor.empty());
  CHECK(std::get<2>(ranks[1]).tensor == "gain");
}

TEST_CASE("optimizers with different settings are refused") {
  for (std::string const& error : errors_on_ranks(2, [](Rank& rank) {
         SharedOptimizer const opt{rank.backend, {}, rank.comm, keel::ClipNorm{1.0 + rank.number}};
       })) {
    check_mentions(error, {"ClipNorm.max_norm = 2"});
  }
}

TEST_CASE("optimizers roll back to one step after one of them has set its weights") {
  for (std::int64_t const restored : on_ranks(2, [](Rank& rank) {
         half* const data = rank.hold<half>({1, 1});
         keel::Parameters<half> params;
         params.add("w", data, data + 1, 1);
         SharedOptimizer opt{rank.backend, params, rank.comm, keel::Rollback{.skips = 1}};
         for (int step = 0; step < 3; ++step) opt.step(1);
         if (rank.number == 1) opt.refresh_masters();
         return opt.step(not_a_number()).restored_step;
       })) {
    CHECK(restored == 3);
  }
}

}  // namespace test

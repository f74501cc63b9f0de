#include <bit>

#include "support/engine.hpp"

namespace test {

/// Two updates of borrowed tensors with a backward that adds. Returns the user's arrays, end to
/// end. If they are `moving`, each pass finds them elsewhere, and the old places hold NaN.
std::vector<std::vector<float>> run_borrowed(int world, keel::Sharding sharding,
                                             bool moving = false) {
  sharding.bucket_elements = 1;
  sharding.digest_every = 1;
  return on_ranks(world, [&](Rank& rank) {
    constexpr std::int64_t count = 30001;
    auto const seed = static_cast<unsigned>(rank.number);
    half* narrow = rank.hold(random_values<half>(count + 1, seed)) + 1;
    float* narrow_grads = rank.hold(std::vector<float>(count));
    float* wide = rank.hold(random_values<float>(99, seed));
    float* wide_grads = rank.hold(std::vector<float>(99));
    half* const frozen = rank.hold(random_values<half>(5, seed));
    auto const list = [&] {
      keel::Parameters<half> params;
      params.add("narrow", narrow, narrow_grads, count);
      params.add("wide", wide, wide_grads, 99);
      params.add("frozen", frozen, nullptr, 5, {.frozen = true});
      return params;
    };
    auto const move = [&]<keel::Element T>(T*& array, std::int64_t size) {
      T* const old =
          std::exchange(array, rank.hold(keel::detail::fetch(rank.device(), array, size)));
      rank.write(old, std::vector<T>(static_cast<std::size_t>(size), not_a_number()));
    };
    TestEngine<half> engine{rank.backend, list(), rank.comm, sharding,
                            keel::LockedGlobalBatch{.samples = 4}};
    engine.set_lr(rank.hold<float>({0.125}));
    while (engine.attempts() < 2) {
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        auto const pass = engine.begin(batch, 1);
        if (moving) {
          move(narrow, count);
          move(narrow_grads, count);
          move(wide, 99);
          move(wide_grads, 99);
          engine.rebind(list());
        }
        keel::accumulate(rank.backend, narrow_grads, narrow, count,
                         static_cast<double>(batch.index) - 1);
        keel::accumulate(rank.backend, wide_grads, narrow, 99);
        pass.finish(1);
      }
      engine.step_async();
    }
    std::vector<float> all = rank.read(narrow, count);
    for (auto const& part :
         {rank.read(wide, 99), rank.read(frozen, 5), rank.read(narrow_grads, count)}) {
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  });
}

TEST_CASE("borrowed tensors train alike on any number of ranks and are left with zero gradients") {
  std::vector<float> const alone = run_borrowed(1, {})[0];
  REQUIRE(std::abs(alone[0] - random_values<half>(2, 0)[1]) > 0.1);
  REQUIRE(std::all_of(alone.end() - 30001, alone.end(), [](float x) { return x == 0; }));
  for (keel::Sharding const& sharding : strategies(1)) {
    INFO(describe(sharding));
    // These sums are exact, so the plain reduction gives the same bits too.
    for (auto const& rank : run_borrowed(3, sharding)) CHECK(same_bits(rank, alone));
  }
}

TEST_CASE("an engine's borrowed tensors can move") {
  std::vector<float> const fixed = run_borrowed(1, {})[0];
  for (keel::Sharding const& sharding : strategies(1)) {
    INFO(describe(sharding));
    for (auto const& rank : run_borrowed(3, sharding, true)) CHECK(same_bits(rank, fixed));
  }
}

TEST_CASE("an engine's rebind takes a late gradient, and refuses another model") {
  std::vector<std::string> errors;
  auto const weights = on_ranks(1, [&](Rank& rank) {
    half* const data = rank.hold<half>({4, 0});
    keel::Parameters<half> absent;
    keel::Parameters<half> present;
    keel::Parameters<half> wider;
    keel::Parameters<half> declared;
    absent.add("w", data, nullptr, 1);
    present.add("w", data, data + 1, 1);
    wider.add("w", data, rank.hold<float>({0}), 1);
    declared.declare("w", 1);
    TestEngine<half> engine{rank.backend, absent, rank.comm,
                            keel::AdamW{.lr = 0.5, .weight_decay = 1}};
    for (auto const* params : {&present, &wider, &declared, &absent}) {
      auto const pass = engine.begin(engine.micro_batches().at(0), 1);
      try {
        engine.rebind(*params);
      } catch (std::invalid_argument const& error) {
        errors.emplace_back(error.what());
      }
      pass.finish(1);
      engine.step();
    }
    return rank.read(data, 1);
  });
  CHECK(weights[0][0] == 0.5);  // Halved by all steps but the last.
  REQUIRE(errors.size() == 2);
  check_mentions(errors[0], {"'w'", "now fp32", "fp16"});
  check_mentions(errors[1], {"'w'", "declared"});
}

TEST_CASE("a refused rate leaves an engine reading the one that it had") {
  for (keel::Sharding const& sharding : strategies(0)) {
    INFO(describe(sharding));
    auto const weights = on_ranks(1, [&](Rank& rank) {
      half* const data = rank.hold<half>({4, 0});
      auto* const rate = rank.hold<float>({0.25});
      keel::Parameters<half> params;
      params.add("w", data, data + 1, 1);
      TestEngine<half> engine{rank.backend, params, rank.comm, sharding,
                              keel::AdamW{.weight_decay = 1}};
      engine.set_lr(rate);
      try {
        engine.set_lr(-1);
      } catch (std::invalid_argument const&) {
        rank.write(rate, {0.5F});
      }
      engine.begin(engine.micro_batches().at(0), 1).finish(1);
      engine.step();
      return rank.read(data, 1);
    });
    CHECK(weights[0][0] == 2);
  }
}

TEST_CASE("only tensors with a gradient on some rank are updated") {
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    auto const ranks = on_ranks(2, [&](Rank& rank) {
      keel::Parameters<half> params;
      auto const frozen = params.declare("frozen", 1, {.frozen = true});
      auto const unused = params.declare("unused", 1);
      auto const once = params.declare("once", 1);
      TestEngine<half> engine{
          rank.backend, params, rank.comm, sharding, keel::AdamW{.lr = 0.25, .weight_decay = 0},
          unclipped};
      engine.initialize([](keel::TensorInit const& tensor) { tensor.values[0] = 1; });
      for (bool const warm_up : {true, false}) {
        auto const pass = engine.begin(engine.micro_batches().at(0), 1);
        if (warm_up) rank.write(pass.grad(unused), {1});
        if (rank.number == 1) rank.write(pass.grad(once), {2});
        pass.finish(1);
        engine.step();
      }
      std::vector<float> seen;
      engine.evaluate(1, [&](std::int64_t /*i*/, keel::Pass& pass) {
        for (auto const tensor : {frozen, unused, once})
          seen.push_back(rank.read(pass.weights(tensor), 1)[0]);
        return keel::BatchLoss{0.0, 0};
      });
      return seen;
    });
    for (auto const& seen : ranks) CHECK(seen == std::vector<float>{1, 0.75, 0.5});
  }
}

TEST_CASE("a borrowed tensor can sit a pass out") {
  auto const weights = on_ranks(1, [](Rank& rank) {
    half* const data = rank.hold<half>({1, 1, 0, 0});
    keel::Parameters<half> params;
    params.add("resting", data, data + 2, 1);
    params.add("decaying", data + 1, data + 3, 1);
    TestEngine<half> engine{rank.backend, params, rank.comm,
                            keel::AdamW{.lr = 0.5, .weight_decay = 1}};
    rank.write(data, {4, 4});
    engine.refresh_masters();
    auto const pass = engine.begin(engine.micro_batches().at(0), 1);
    pass.mark_unused("resting");
    pass.finish(1);
    engine.step();
    return rank.read(data, 2);
  });
  CHECK(weights[0] == std::vector<float>{4, 2});
}

TEST_CASE("what one bucket leaves in the padding of the next is no gradient") {
  auto const scales = on_ranks(2, [](Rank& rank) {
    // Its low half is the largest fp16 value.
    std::vector<float> const wide(20000, std::bit_cast<float>(0x3f807bffU));
    std::vector<half> const narrow(3, 1);
    keel::Parameters<half> params;
    float* const wide_grads = rank.hold(wide);
    half* const narrow_grads = rank.hold(narrow);
    params.add("wide", rank.hold(wide), wide_grads, wide.size());
    params.add("narrow", rank.hold(narrow), narrow_grads, narrow.size());
    TestEngine<half> engine{rank.backend, params, rank.comm, keel::HeadroomScale{.initial = 8}};
    for (int step = 0; step < 2; ++step) {
      rank.write(wide_grads, wide);
      rank.write(narrow_grads, narrow);
      engine.begin(engine.micro_batches()[0], 1).finish(1);
      engine.step();
    }
    return engine.loss_scale();
  });
  CHECK(scales[0] == 32);
}

}  // namespace test

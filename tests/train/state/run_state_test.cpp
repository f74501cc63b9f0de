#include <keel/io/checkpoint.hpp>
#include <keel/io/export_weights.hpp>
#include <keel/io/load_weights.hpp>

#include "support/engine.hpp"
#include "support/folder.hpp"

namespace test {

/// A bf16 run whose gradients depend on the samples alone, so that every storage gets the same.
template <keel::StatePolicy State>
class StoredRun {
 public:
  StoredRun(Rank& rank, keel::Sharding sharding, State state = {})
      : rank_(rank),
        engine_{rank.backend,
                declared(),
                rank.comm,
                state,
                keel::Sharding{sharding.stage, sharding.reduction, sharding.offload, 8192},
                keel::LockedGlobalBatch{.samples = 3}} {
    engine_.initialize([](keel::TensorInit const& tensor) {
      std::ranges::copy(random_values<float>(tensor.values.size(), 1), tensor.values.begin());
      tensor.values[0] = 1 + 0x1p-8F;  // A tie.
    });
  }

  auto& engine() { return engine_; }

  StoredRun& train(int steps) {
    for (; steps > 0; --steps) {
      accumulate();
      engine_.step_async();
    }
    return *this;
  }

  void accumulate() {
    for (keel::MicroBatch const& batch : engine_.micro_batches()) {
      auto const seed = static_cast<unsigned>(batch.sample(0));
      auto const pass = engine_.begin(batch, 1);
      {
        auto const unit = pass.backward("a");
        rank_.write(unit.grad(keel::Param<bfloat16>{1}), random_values<bfloat16>(wide, seed));
        rank_.write(unit.grad(keel::Param<float>{2}), random_values<float>(70, seed));
      }
      rank_.write(pass.grad(keel::Param<bfloat16>{0}), random_values<bfloat16>(527, seed));
      pass.finish(1);
    }
  }

  /// The digest, masters and second moments, and last the weights that the model sees.
  std::pair<std::uint64_t, std::vector<std::vector<float>>> view() {
    std::vector<std::vector<float>> arrays;
    for (char const* const name : {"a.weight", "a.gain", "embed"}) {
      arrays.push_back(engine_.master(name));
      arrays.push_back(engine_.slot(name, 1));
    }
    engine_.evaluate(1, [&](std::int64_t /*batch*/, keel::Pass const& pass) {
      arrays.push_back(rank_.read(pass.forward("a").weights(keel::Param<bfloat16>{1}), wide));
      return keel::BatchLoss{1, 1};
    });
    return {engine_.digest(), arrays};
  }

 private:
  static constexpr std::size_t wide = 13001;

  static keel::Parameters<bfloat16> declared() {
    keel::Parameters<bfloat16> params;
    params.declare("embed", 527);
    params.declare("a.weight", wide, {.unit = "a"});
    params.declare<float>("a.gain", 70, {.unit = "a"});
    params.declare("a.frozen", 6, {.frozen = true, .unit = "a"});
    return params;
  }

  Rank& rank_;
  TestEngine<bfloat16, State> engine_;
};

template <keel::StatePolicy State>
auto stored_view(int world, keel::Sharding sharding, int steps, State state = {}) {
  auto const views = on_ranks(world, [&](Rank& rank) {
    return StoredRun<State>(rank, sharding, state).train(steps).view();
  });
  REQUIRE(std::ranges::count(views, views[0]) == world);
  return views[0];
}

/// Goes on from what the folder holds, and saves.
template <keel::StatePolicy State>
auto resumed_view(Folder const& folder, int world, keel::Sharding sharding, int steps,
                  State state = {}) {
  keel::Checkpoints const checkpoints(folder.path());
  return on_ranks(world, [&](Rank& rank) {
    StoredRun<State> run(rank, sharding, state);
    static_cast<void>(checkpoints.resume(run.engine()));
    checkpoints.save(run.train(steps).engine());
    return run.view();
  })[0];
}

template <keel::StatePolicy State>
void check_one_run_everywhere() {
  auto const unbroken = stored_view<State>(1, {}, 3);
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.reduction == keel::Reduction::plain) continue;
    INFO(describe(sharding));
    Folder const folder;
    resumed_view<State>(folder, 3, sharding, 2);
    keel::Sharding const other{3 - sharding.stage, sharding.reduction, !sharding.offload};
    CHECK((resumed_view<State>(folder, 2, other, 1) == unbroken));
  }
}

TEST_CASE("stochastic rounding gives the same bits on 1, 2 and 3 ranks, across a resume") {
  check_one_run_everywhere<keel::StochasticState>();
  CHECK(stored_view(1, {}, 1, keel::StochasticState{}).first !=
        stored_view(1, {}, 1, keel::StochasticState{.seed = 1}).first);
}

TEST_CASE("the quadratic generator has its own bits on any ranks, and a change of it is noted") {
  keel::StochasticState const quadratic{.generator = keel::RandomBits::quadratic};
  Folder const folder;
  resumed_view(folder, 3, {.stage = 3}, 1, quadratic);
  auto const resumed = resumed_view(folder, 2, {.stage = 1}, 1, quadratic);
  CHECK((resumed == stored_view(1, {}, 2, quadratic)));
  CHECK(resumed.first != stored_view(1, {}, 2, keel::StochasticState{}).first);
  auto const notes = on_ranks(2, [&](Rank& rank) {
    StoredRun<keel::StochasticState> run(rank, {.stage = 1});
    return keel::Checkpoints(folder.path()).resume(run.engine()).notes;
  })[0];
  REQUIRE(notes.size() == 1);
  CHECK(notes[0].find("StochasticState.generator = quadratic") != std::string::npos);
}

TEST_CASE("remainders give the same bits on 1, 2 and 3 ranks, across a resume") {
  check_one_run_everywhere<keel::RemainderState>();
}

TEST_CASE("a checkpoint opens under another storage") {
  auto const split = stored_view<keel::RemainderState>(1, {}, 0);
  CHECK(split.second.front()[0] == 1 + 0x1p-8F);
  CHECK(split.second.back()[0] == 1 + 0x1p-7F);

  Folder const folder;
  auto const exact = resumed_view<keel::RemainderState>(folder, 2, {.stage = 3}, 2);
  auto const narrow = resumed_view<keel::StochasticState>(folder, 1, {}, 0);
  CHECK(std::ranges::equal(narrow.second[0], exact.second[0],
                           [](float a, float b) { return a == float{bfloat16(b)}; }));
  CHECK(narrow.second[2] == exact.second[2]);  // An fp32 tensor loses nothing.
  CHECK((resumed_view<keel::RemainderState>(folder, 2, {.stage = 1}, 0) == narrow));
}

TEST_CASE("an export in bf16 holds the weights that the model saw, and one in fp32 the masters") {
  Folder const folder;
  auto const saved = stored_view<keel::RemainderState>(1, {}, 0).second;
  for (keel::DType const dtype : {keel::DType::bf16, keel::DType::f32}) {
    auto const loaded = on_ranks(2, [&](Rank& rank) {
      StoredRun<keel::RemainderState> run(rank, {.stage = 3});
      keel::export_weights(run.engine(), folder / name_of(dtype), {.dtype = dtype});
      static_cast<void>(keel::load_weights(run.train(1).engine(), folder / name_of(dtype)));
      return run.view().second;
    })[0];
    CHECK(loaded.back() == saved.back());
    CHECK(loaded.front() == (dtype == keel::DType::f32 ? saved.front() : saved.back()));
  }
}

#if !defined(__CUDACC__)
TEST_CASE("optimizers round a replica alike wherever it lies, and their own parts differently") {
  auto const seen = on_ranks(2, [](Rank& rank) {
    keel::Parameters<bfloat16> params;
    auto const add = [&](char const* name, bool replicated) {
      std::vector<bfloat16> const ones(1000, 1);
      params.add(name, rank.hold(ones), rank.hold(ones), ones.size(), {.replicated = replicated});
    };
    add("part", false);
    if (rank.number == 1) add("more", false);
    add("gain", true);
    keel::Optimizer opt{rank.backend, params, rank.comm, keel::StochasticState{}};
    opt.step();
    return std::pair(opt.master("gain"), opt.master("part"));
  });
  CHECK(seen[0].first == seen[1].first);
  CHECK(seen[0].second != seen[1].second);
}
#endif

TEST_CASE("the digest of weights and remainders is that of their fp32 masters") {
  auto const [digest, arrays] = stored_view<keel::RemainderState>(2, {.stage = 2}, 2);
  auto const digests = on_ranks(1, [&](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("4", 527);
    params.declare("0", arrays[0].size());
    params.declare("2", 70);
    TestEngine<half> engine{rank.backend, params, rank.comm};
    engine.initialize([&](keel::TensorInit const& tensor) {
      std::ranges::copy(arrays[static_cast<std::size_t>(tensor.name[0] - '0')],
                        tensor.values.begin());
    });
    return engine.digest();
  });
  CHECK(digests[0] == digest);
}

TEST_CASE("stochastic rounding passes the cross-check, and ranks must share its seed") {
  auto const found = on_ranks(1, [](Rank& rank) {
    StoredRun<keel::StochasticState> run(rank, {}, {.seed = 5});
    run.train(1).accumulate();
    return run.engine().cross_check().size();
  });
  CHECK(found[0] == 0);
  for (std::string const& error : errors_on_ranks(2, [](Rank& rank) {
         StoredRun<keel::StochasticState> const run(rank, {}, {.seed = rank.number});
       })) {
    CHECK(error.find("StochasticState.seed") != std::string::npos);
  }
}

TEST_CASE("borrowed weights start with a remainder of zero, and a refresh keeps what they gain") {
  auto const seen = on_ranks(2, [](Rank& rank) {
    std::vector<bfloat16> const ones(5000, 1);
    auto* const weights = rank.hold(ones);
    auto* const grads = rank.hold(ones);
    keel::Parameters<bfloat16> params;
    params.add("w", weights, grads, ones.size());
    TestEngine<bfloat16, keel::RemainderState> engine{
        rank.backend, params, rank.comm, keel::Zero1{}, keel::AdamW{.lr = 1e-4, .weight_decay = 0}};
    engine.begin(engine.micro_batches()[0], 1).finish(1);
    engine.step();
    std::vector<float> values{engine.master("w").back(), rank.read(weights, 5000).back()};
    engine.refresh_masters();
    values.push_back(engine.master("w").back());
    return values;
  });
  check_near(seen[0][0], 1 - 1e-4, 1e-6);
  CHECK(seen[0][1] == 1);
  CHECK(seen[0][2] == seen[0][0]);
}

TEST_CASE("under RemainderState too, a refresh keeps the low bits of what was not edited") {
  std::vector<float> const master = on_ranks(1, [](Rank& rank) {
    keel::Parameters<bfloat16> params;
    bfloat16* const weights = rank.hold(std::vector<bfloat16>(2, 1.0F));
    bfloat16* const grads = rank.hold(std::vector<bfloat16>(2, 0.0F));
    params.add("w", weights, grads, 2);
    TestEngine<bfloat16, keel::RemainderState> engine{rank.backend, params, rank.comm,
                                                      keel::AdamW{.weight_decay = 0}};
    for (int step = 0; step < 20; ++step) {
      auto const pass = engine.begin(engine.micro_batches().at(0), 1);
      rank.write(grads, {1.0F, 1.0F});
      pass.finish(1);
      engine.step();
      rank.write(weights, {0.0F});
      engine.refresh_masters();
    }
    return engine.master("w");
  })[0];
  CHECK(master[0] == 0);
  check_near(master[1], 0.98, 1e-5);
}

}  // namespace test

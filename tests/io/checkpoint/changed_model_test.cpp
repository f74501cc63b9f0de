#include <keel/io/edit_weights.hpp>
#include <keel/io/export_weights.hpp>
#include <keel/io/load_weights.hpp>
#include <keel/io/transfer_state.hpp>

#include "io/checkpoint/support.hpp"
#include "support/program.hpp"

namespace test {
namespace {

using Arrays = std::vector<std::vector<float>>;

/// "embed" has grown, "gain" is gone, "head" is new and "base" is thawed.
Program changed_program() {
  return {.tensors = {{"head", 11},
                      {"embed", {140, 64}},
                      {"body", 300, {.group = "body"}},
                      {"base", 5}},
          .sharding = {3, keel::Reduction::ordered, true, 16384},
          .first_value = 0.5};
}

keel::LoadOptions const any_change{
    .allow_missing = true, .allow_unused = true, .allow_resized = true};

Arrays fresh_state(std::size_t count, float value) {
  return {std::vector(count, value), std::vector<float>(count), std::vector<float>(count)};
}

}  // namespace

TEST_CASE("what matches in a changed model keeps its state, from a file or from the live run") {
  for (bool const live : {false, true}) {
    Folder const folder;
    keel::Checkpoints const checkpoints(folder.path());
    struct Loaded {
      Arrays embed, body;
      std::vector<Arrays> now;
      keel::LoadedCheckpoint loaded;
      std::int64_t updates;
    };
    Loaded seen = on_ranks(2, [&](Rank& rank) {
      ProgramRun old(rank, {});
      checkpoints.save(old.initialize().train(3).engine);
      ProgramRun run(rank, changed_program());
      run.initialize().train(1);
      run.initialize();
      keel::LoadedCheckpoint const loaded =
          live ? keel::transfer_state(old.engine, run.engine, any_change)
               : checkpoints.resume(run.engine, any_change);
      std::vector const now{run.state_of("embed"), run.state_of("body"), run.state_of("head"),
                            run.state_of("base")};
      return Loaded{old.state_of("embed"), old.state_of("body"), now, loaded, run.step().updates};
    })[1];
    for (std::size_t i = 0; i < 3; ++i)
      seen.embed[i].resize(std::size_t{140} * 64, i == 0 ? 0.5F : 0);
    CHECK((seen.now ==
           std::vector{seen.embed, seen.body, fresh_state(11, 0.5), fresh_state(5, 0.25)}));
    CHECK(seen.updates == 4);
    using List = std::vector<std::string>;
    CHECK((std::tuple(seen.loaded.missing, seen.loaded.unused, seen.loaded.resized) ==
           std::tuple(List{"head"}, List{"gain"}, List{"embed"})));
    check_mentions(joined(seen.loaded.notes),
                   {"keep their values: 'head'", "lacks them: 'gain'", "are loaded: 'embed'"});
  }
}

TEST_CASE("a changed model is refused with the option that would allow it") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  on_ranks(1, [&](Rank& rank) {
    return checkpoints.save(ProgramRun(rank, {}).initialize().engine).step;
  });
  auto const error = [&](Program const& program, keel::LoadOptions const& options) {
    return errors_on_ranks(1, [&](Rank& rank) {
      ProgramRun run(rank, program);
      static_cast<void>(checkpoints.resume(run.engine, options));
    })[0];
  };
  check_mentions(error(changed_program(), {}), {"{70, 64}", "{140, 64}", "allow_resized"});
  check_mentions(error(changed_program(), {.allow_resized = true}),
                 {"lacks 'head'", "lacks 'gain'", "allow_missing"});
  check_mentions(error(changed_program(), any_change), {"'head'", "before initialize"});
  check_mentions(error({}, {.skip = {"typo"}}), {"skip names 'typo'"});
  check_mentions(error({.tensors = {{"other", 1, {.group = "body"}}}}, any_change),
                 {"of another model"});
  Program wider;
  wider.tensors[0].shape = {70, 65};
  check_mentions(error(wider, any_change), {"{70, 65}", "the option skip"});
  wider.tensors[0].shape = {7, 64};
  CHECK(error(wider, any_change).empty());
}

TEST_CASE("a load takes the weights alone, or restarts what it is told to") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const saved = on_ranks(1, [&](Rank& rank) {
    ProgramRun run(rank, {});
    checkpoints.save(run.initialize().train(3).engine);
    return run.state();
  })[0];
  auto const loaded = [&](keel::LoadOptions const& options) {
    return on_ranks(2, [&](Rank& rank) {
      ProgramRun run(rank, {});
      static_cast<void>(checkpoints.resume(run.initialize().train(1).engine, options));
      return run.state();
    })[1];
  };
  using Counts = std::vector<float>;  // Attempts, updates, position and scale.
  REQUIRE(saved[0] == Counts{3, 3, 6, 128});
  Arrays expected = saved;
  expected[0] = {3, 3, 0, 128};
  CHECK((loaded({.restart_data = true}) == expected));
  expected[0] = {0, 0, 6, 128};
  CHECK((loaded({.restart_counters = true}) == expected));
  expected[0] = {0, 0, 0, 64};
  for (std::size_t i = 1; i < expected.size(); ++i)
    if (i % 3 != 1) std::ranges::fill(expected[i], 0);
  CHECK((loaded({.weights_only = true}) == expected));
  Arrays const skipped = loaded({.skip = {"gain"}});
  CHECK((skipped[4] == saved[4] && skipped[7] != saved[7] && skipped[8] == Counts(9)));
}

TEST_CASE("pretrained weights load into a grown tensor, and past a new head") {
  Folder const folder;
  Program grown{.first_value = 0.5};
  grown.tensors[0].shape = {71, 64};
  grown.tensors[2].shape = {2, 2};
  auto const [loaded, embed, gain] = on_ranks(2, [&](Rank& rank) {
    ProgramRun old(rank, {});  // Freeing it would wait for the other thread's device too.
    keel::export_weights(old.initialize().engine, folder / "model");
    ProgramRun run(rank, grown);
    auto const found = keel::load_weights(run.initialize().engine, folder / "model",
                                          {.allow_resized = true, .skip = {"gain"}});
    return std::tuple(found, run.engine.master("embed"), run.engine.master("gain"));
  })[0];
  CHECK(
      (loaded.resized.at(0) == "embed" && loaded.missing.at(0) == "gain" && loaded.unused.empty()));
  CHECK((embed[4479] == 0.25 && embed[4480] == 0.5 && gain[0] == 0.5));
}

TEST_CASE("an edit changes only its own elements, under every strategy") {
  for (keel::Sharding sharding : strategies()) {
    if (sharding.reduction != keel::Reduction::ordered) continue;
    INFO(describe(sharding));
    auto [before, after, seen] = on_ranks(2, [&](Rank& rank) {
      ProgramRun run(rank, {.sharding = sharding});
      Arrays const old = run.initialize().train(1).state_of("embed");
      for (char const* name : {"embed", "base"})
        keel::edit_weights(run.engine, name, [&](keel::TensorInit const& t) {
          t.values.back() = static_cast<float>(3 + rank.number);
        });
      std::vector<float> model;
      run.engine.evaluate(1, [&](std::int64_t, keel::Pass& pass) {
        model = {rank.read(pass.weights<half>("embed") + 4479, 1)[0],
                 rank.read(pass.weights<half>("base") + 4, 1)[0]};
        return keel::BatchLoss{1, 1};
      });
      return std::tuple(old, run.state_of("embed"), model);
    })[1];
    before[0].back() = 3;
    CHECK((after == before));
    CHECK(seen == std::vector<float>{3, 3});
  }
  for (std::string const& error : errors_on_ranks(2, [](Rank& rank) {
         keel::edit_weights(ProgramRun(rank, {}).initialize().engine, "gain",
                            [&](keel::TensorInit const& t) {
                              t.values[2] = 1e6F * static_cast<float>(rank.number);
                            });
       }))
    check_mentions(error, {"rank 1", "'gain' was given 1e+06 at index 2"});
}

#if !defined(__CUDACC__)
TEST_CASE("an optimizer takes over from another on the same arrays, with a tensor added") {
  BrainRun old({1.0F}, {.lr = 1, .momentum = 0.5});
  old.grads[0] = -0x1p-12F;
  old.opt.step();
  std::vector<bfloat16> added{2.0F, 0.0F};
  keel::Parameters<bfloat16> params;
  params.add("added", added.data(), added.data() + 1, 1);
  params.add("w", old.weights.data(), old.grads.data(), 1);
  decltype(old.opt) opt{keel::Cpu{}, params, keel::Sgd{.lr = 1, .momentum = 0.5}};
  check_refused([&] { return keel::transfer_state(old.opt, opt); }, {"the old run", "'added'"});
  keel::transfer_state(old.opt, opt, {.allow_missing = true});
  CHECK(opt.step().updates == 2);
  CHECK(opt.master("w")[0] == 1 + 0x1p-12F * 2.5F);
  CHECK(added[0] == 2);
}
#endif

}  // namespace test

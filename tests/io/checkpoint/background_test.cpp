#include <tuple>
#include <utility>

#include "io/checkpoint/support.hpp"

namespace test {

TEST_CASE("a save in the background writes the files of a plain one, while the run goes on") {
  for (auto const& [ranks, stage, offload] :
       {std::tuple{1, 0, false}, {2, 0, false}, {3, 2, true}, {2, 3, false}}) {
    INFO(ranks << " ranks, stage " << stage);
    TwoFolders const folders;
    view_after(ranks, {.stage = stage, .offload = offload, .wide = 5000}, [&](SmallRun& run) {
      run.start(0);
      for (int save = 0; save < 2; ++save)  // The second has the first's memory.
        folders.save_both_ways(run.train(1).engine(), [&] { run.train(1); });
    });
    folders.check_same(2);
  }
}

TEST_CASE("8-bit state is saved in the background, and loaded with or without staging") {
  using Engine = TestEngine<bfloat16, keel::Int8State, keel::Fp8, keel::Recovery>;
  constexpr std::int64_t count = 1001;
  auto const with_engine = [](Rank& rank, std::function<void(Engine&)> const& work) {
    keel::Parameters<bfloat16> params;
    params.declare("w", count, {.fp8 = keel::Fp8Copy::per_tensor});
    Engine engine{rank.backend, params, rank.comm, keel::Sharding{.stage = 1},
                  keel::LockedGlobalBatch{.samples = 3}};
    work(engine);
    return std::vector{engine.master("w"), engine.slot("w", 0), engine.slot("w", 1)};
  };
  TwoFolders const folders;
  auto const saved = on_ranks(3, [&](Rank& rank) {
    return with_engine(rank, [&](Engine& engine) {
      engine.initialize([](keel::TensorInit const& init) { std::ranges::fill(init.values, 1); });
      for (keel::MicroBatch const& batch : engine.micro_batches()) {
        auto const pass = engine.begin(batch, 1);
        rank.write(pass.grad(keel::Param<bfloat16>{0}), random_values<bfloat16>(count, 1));
        pass.finish(1);
      }
      engine.step();
      folders.save_both_ways(engine, [] {});
    });
  })[0];
  folders.check_same(1);
  for (std::int64_t const bytes : {0, 1 << 20}) {
    CHECK((saved == on_ranks(2, [&](Rank& rank) {
             return with_engine(rank, [&](Engine& engine) {
               static_cast<void>(folders.background.resume(engine, {.staging_bytes = bytes}));
             });
           })[0]));
  }
}

#if !defined(__CUDACC__)

TEST_CASE("ranks with models of their own save in the background") {
  TwoFolders const folders;
  on_ranks(2, [&](Rank& rank) {
    PeerRun run(rank, {{"w", std::vector<half>(9, half(rank.number + 1))}});
    run.opt.step();
    folders.save_both_ways(run.opt, [&] { run.opt.step(); });
    return 0;
  });
  folders.check_same(1);
}

TEST_CASE("a checkpoint appears with no wait, after its handle and its run are gone") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = 1});
  RunView const saved =
      view_after(3, {.stage = 3}, [&](SmallRun& run) { checkpoints.save(run.start(2).engine()); });
  view_after(3, {.stage = 3}, [&](SmallRun& run) {
    keel::Checkpoints const own(folder / "own", {.keep = 1});
    own.save_async(run.start(1).engine());
    own.save_async(run.train(1).engine());
    run.train(1);
  });
  CHECK(listing(folder / "own") == Names{"step-00000002-save-2"});
  CHECK(saved == view_after(1, {}, [&](SmallRun& run) {
          keel::load_checkpoint(run.engine(), folder / "own/step-00000002-save-2");
        }));
}

TEST_CASE("a handle can be moved, asked again, and outlive its run and its Checkpoints") {
  Folder const folder;
  keel::PendingSave first;
  CHECK((!first.valid() && first.done()));
  CHECK_THROWS_WITH(first.wait(), Catch::Contains("is of no save"));
  first = [&] {
    BrainRun run({3.0F});
    return keel::Checkpoints(folder.path()).save_async(run.opt, std::string(100, 'b'));
  }();
  keel::PendingSave second = std::move(first);
  CHECK(second.wait().path == folder / "step-00000000-save-1");
  CHECK((second.done() && second.wait().notes.empty()));
  BrainRun other({0.0F});
  CHECK(keel::load_checkpoint(other.opt, second.wait().path).blob == std::string(100, 'b'));
  CHECK(other.weights[0] == 3.0F);

  keel::Checkpoints const shared(folder / "two");
  auto handles = on_ranks(
      2, [&](Rank& rank) { return shared.save_async(SmallRun(rank, {}).start(0).engine()); });
  CHECK_THROWS_WITH(handles[1].wait(), Catch::Contains("2 ranks, so wait needs the run"));
  CHECK_THROWS_WITH(handles[1].wait(other.opt), Catch::Contains("was given rank 0 of 1"));
  // A new run resumes from what the old one was still writing.
  CHECK(!on_ranks(1, [&](Rank& rank) { return shared.resume(SmallRun(rank, {}).engine()); })[0]
             .fresh);
}

TEST_CASE("saves and resumes keep their order with one in the background") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = 2});
  auto const seen = on_ranks(2, [&](Rank& rank) {
    SmallRun run(rank, {.stage = 2});
    keel::PendingSave first = checkpoints.save_async(run.start(1).engine());
    checkpoints.save_async(run.train(1).engine());
    checkpoints.save(run.train(1).engine());
    checkpoints.save_async(run.train(1).engine());
    std::int64_t const resumed = checkpoints.resume(run.train(1).engine()).step;
    return std::pair(resumed, first.wait(run.engine()).path);
  });
  for (auto const& one : seen) CHECK((one == std::pair{4L, folder / "step-00000001-save-1"}));
  CHECK(listing(folder.path()) == Names{"step-00000003-save-3", "step-00000004-save-4"});
}

TEST_CASE("a full disk in the background reaches all ranks, even with no handle") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = 1});
  std::string const blob(100000, 'x');
  SmallDisk const disk(50000);
  auto const after_a_failure = [&](std::function<void(SmallRun&, keel::PendingSave)> const& next) {
    return errors_on_ranks(3, [&](Rank& rank) {
      SmallRun run(rank, {});
      if (checkpoints.resume(run.engine()).fresh) checkpoints.save(run.start(1).engine());
      next(run, checkpoints.save_async(run.train(1).engine(), blob));
    });
  };
  auto const check_told = [&](std::vector<std::string> const& errors) {
    for (std::string const& error : errors)
      check_mentions(error, {"rank 0: cannot write", "File too large"});
  };
  check_told(
      after_a_failure([](SmallRun& run, keel::PendingSave save) { save.wait(run.engine()); }));
  check_told(after_a_failure(
      [&](SmallRun& run, keel::PendingSave const&) { checkpoints.save_async(run.engine()); }));
  CHECK(listing(folder.path()) == Names{"step-00000001-save-1"});

  // An engine that is to take the failed one's place hears of it.
  after_a_failure([](SmallRun&, keel::PendingSave const&) {});
  check_told(errors_on_ranks(3, [&](Rank& rank) {
    SmallRun next(rank, {});
    throw std::runtime_error(joined(checkpoints.resume(next.engine()).notes));
  }));

  // The save at a stop goes ahead.
  check_told(after_a_failure([&](SmallRun& run, keel::PendingSave const&) {
    throw std::runtime_error(joined(checkpoints.save(run.engine()).notes));
  }));
  CHECK(listing(folder.path()) == Names{"step-00000002-save-2"});
}

TEST_CASE("in the background too, ranks that do not share the folder do not save") {
  Folder const folder;
  check_mentions(refusal_of(2, {},
                            [&](SmallRun& run) {
                              keel::Checkpoints(folder / std::to_string(run.engine().rank()))
                                  .save_async(run.engine())
                                  .wait(run.engine());
                            }),
                 {"rank 1: cannot create"});
  CHECK(listing(folder / "0").empty());
}

TEST_CASE("a rank with no memory for a copy writes before it returns, and all are told") {
  TwoFolders const folders;
  auto const notes = on_ranks(2, [&](Rank& rank) {
    SmallRun run(rank, {});
    folders.plain.save(run.start(1).engine());
    keel::Checkpoints const own(folders.background.folder(),
                                {.staging_bytes = rank.number == 1 ? 100 : 1 << 20});
    keel::PendingSave save = own.save_async(run.engine());
    bool const in_time = rank.number == 0 || save.done();
    return std::pair(in_time, joined(save.wait(run.train(1).engine()).notes));
  });
  for (auto const& [in_time, text] : notes) {
    CHECK(in_time);
    check_mentions(text, {"rank 1 could not have", "training waited"});
  }
  folders.check_same(1);
  CHECK_THROWS_WITH(keel::Checkpoints("a", {.staging_bytes = -1}),
                    Catch::Contains("staging_bytes") && Catch::Contains("-1"));
}

#endif

}  // namespace test

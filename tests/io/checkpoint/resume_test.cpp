#include "io/checkpoint/support.hpp"

namespace test {
namespace {

/// Saves after three steps, and holds other layouts to the state then and to that two steps later.
void check_resized(RunSetup const& setup, int world,
                   std::vector<std::pair<int, int>> const& others) {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  RunView const saved =
      view_after(world, setup, [&](SmallRun& run) { checkpoints.save(run.start(3).engine()); });
  RunView const later = view_after(1, setup, [](SmallRun& run) { run.start(5); });
  for (auto const& [ranks, stage] : others) {
    INFO("from stage " << setup.stage << " to stage " << stage << " on " << ranks);
    RunSetup other = setup;
    other.stage = stage;
    RunView loaded;
    CHECK(later == view_after(ranks, other, [&](SmallRun& run) {
            static_cast<void>(checkpoints.resume(run.engine()));
            RunView const seen = run.view();
            if (run.engine().rank() == 0) loaded = seen;
            run.train(2);
          }));
    CHECK(loaded == saved);
  }
}

/// The bytes that this thread has read from files, or -1 where the system does not say.
std::int64_t bytes_read() {
  std::string name;
  std::int64_t bytes = -1;
  std::ifstream("/proc/thread-self/io") >> name >> bytes;
  return bytes;
}

}  // namespace

TEST_CASE("a checkpoint resumes to the same bits on other ranks and under other stages") {
  check_resized({.stage = 2}, 4, {{1, 0}, {3, 0}, {8, 3}});
  check_resized({.stage = 0, .wide = 140001}, 2, {{3, 3}});
  check_resized({.stage = 3, .wide = 40001}, 3, {{2, 1}});
}

TEST_CASE("a run that is resumed after every step keeps its scales and its weights") {
  RunSetup const setup{.overflows = {2, 5, 6, 7, 13, 18}};
  std::vector<RunView> unbroken;
  view_after(1, setup, [&](SmallRun& run) {
    for (run.start(0); unbroken.size() < 20;) unbroken.push_back(run.train(1).view());
  });
  CHECK(unbroken[7].scale < 64);
  CHECK(unbroken[12].scale > unbroken[7].scale);
  Folder const folder;
  keel::Checkpoints const checkpoints(folder / "not/there/yet");
  for (RunView const& expected : unbroken) {
    CHECK(expected == view_after(1, setup, [&](SmallRun& run) {
            if (checkpoints.resume(run.engine()).fresh) run.start(0);
            checkpoints.save(run.train(1).engine());
          }));
  }
}

TEST_CASE("a checkpoint keeps the bits that only a master has") {
  Folder const folder;
  BrainRun first({1.0F});
  first.grads[0] = -0x1p-12F;
  first.opt.step();
  Path const path = keel::Checkpoints(folder.path()).save(first.opt).path;
  BrainRun second({5.0F});
  CHECK(keel::load_checkpoint(second.opt, path).notes.empty());
  CHECK(second.opt.master("w")[0] == 1 + 0x1p-12F);
  CHECK(second.weights[0] == 1);
  CHECK(second.opt.updates() == 1);
}

TEST_CASE("a checkpoint loads in another precision, and another rule starts fresh") {
  Folder const folder;
  BrainRun first({1.0F, 131072.0F}, {.lr = 1, .momentum = 0.5});
  first.grads = {-0x1p-12F, 0.0F};
  first.opt.step();
  Path const path = keel::Checkpoints(folder.path()).save(first.opt).path;
  using Floats = std::vector<float>;
  auto const [notes, master, weights, moment] = on_ranks(1, [&](Rank& rank) {
    PeerRun run(rank, {{"w", {3, 3}}});
    run.opt.step();
    std::string const text = joined(keel::load_checkpoint(run.opt, path).notes);
    return std::tuple(text, run.opt.master("w"), rank.read(run.weights[0], 2),
                      run.opt.slot("w", 0));
  })[0];
  CHECK(master == Floats{1 + 0x1p-12F, 131072});
  CHECK(weights == Floats{1, 65504});
  CHECK(moment == Floats{0, 0});
  check_mentions(notes,
                 {"the update rule was", "start fresh", "was bf16 and is now fp16",
                  "'w' has 1 value outside fp16's range, up to 131072", "Sgd.momentum = 0.5"});

  BrainRun plain({0.0F, 0.0F});
  check_mentions(joined(keel::load_checkpoint(plain.opt, path).notes),
                 {"the number of slots has changed: 'w'"});
}

TEST_CASE("settings come from the program, and the differences are listed") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  std::string const blob("cursor\0\xff\"", 9);
  RunView const saved = view_after(2, {}, [&](SmallRun& run) {
    checkpoints.save(run.start(2).engine(), run.engine().rank() == 0 ? blob : "");
  });
  std::vector<keel::LoadedCheckpoint> loaded(3);
  RunView const after =
      view_after(3, {.stage = 3, .lr = 0, .scale = keel::StaticScale{8}}, [&](SmallRun& run) {
        loaded[static_cast<std::size_t>(run.engine().rank())] = checkpoints.resume(run.engine());
        run.train(1);
      });
  CHECK(after.arrays[0] == saved.arrays[0]);
  CHECK(after.arrays[1] != saved.arrays[1]);
  CHECK(after.scale == 8);
  for (keel::LoadedCheckpoint const& one : loaded) {
    CHECK((!one.fresh && one.step == 2 && one.blob == blob));
    check_mentions(joined(one.notes), {"AdamW.lr was 0.01 and is now 0\n", "fresh",
                                       "the number of ranks was 2 and is now 3"});
  }
}

TEST_CASE("a run that has ended can be saved, and loading clears its verdict") {
  Folder const folder;
  BrainRun run({1.0F});
  run.grads[0] = NAN;
  auto const fail = [&] {
    for (int step = 0; step < 200; ++step) run.opt.step();
  };
  check_refused<keel::TrainingError>(fail, {"'w'"});
  keel::load_checkpoint(run.opt, keel::Checkpoints(folder.path()).save(run.opt).path);
  run.grads[0] = 0.5F;
  CHECK(run.opt.step().applied());
  CHECK(run.weights[0] == 0.5F);
}

TEST_CASE("a checkpoint of another model is refused, and no older one is tried") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  for (std::int64_t const wide : {401, 400})
    view_after(1, {.wide = wide},
               [&](SmallRun& run) { checkpoints.save(run.start(wide == 400).engine()); });
  check_mentions(
      refusal_of(2, {.wide = 401},
                 [&](SmallRun& run) { static_cast<void>(checkpoints.resume(run.engine())); }),
      {"'a.weight' has the shape {400}", "{401}"});
  BrainRun other({1.0F});
  check_refused([&] { return checkpoints.resume(other.opt); },
                {"it lacks 'w'", "program lacks 'embed'"});
}

TEST_CASE("a tied tensor is found by any of its names, whatever they hold") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  std::string const odd = "a\"\\\n/slot0@7 caf\xc3\xa9";
  BrainRun first({2.0F}, {}, {odd, "head"});
  checkpoints.save(first.opt);
  BrainRun second({0.0F}, {}, {"other", "head"});
  CHECK(checkpoints.resume(second.opt).notes.empty());
  CHECK(second.weights[0] == 2);
  BrainRun latin({0.0F}, {}, {"caf\xe9"});
  check_refused([&] { checkpoints.save(latin.opt); }, {"caf", "not UTF-8"});
  CHECK(listing(folder.path()).size() == 1);
}

TEST_CASE("ranks with models of their own each get their own back") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const ranks = on_ranks(2, [&](Rank& rank) {
    std::vector<half> const values(static_cast<std::size_t>(rank.number) + 1, rank.number + 2);
    PeerRun first(rank, {{"w", values}});
    first.opt.step();
    checkpoints.save(first.opt, std::to_string(rank.number));
    PeerRun second(rank, {{"w", std::vector<half>(values.size(), 0)}});
    std::string const blob = checkpoints.resume(second.opt).blob;
    return second.opt.master("w") == first.opt.master("w") &&
                   second.opt.slot("w", 1) == first.opt.slot("w", 1)
               ? blob
               : "another state";
  });
  CHECK(ranks == std::vector<std::string>{"0", "1"});
  BrainRun alone({1.0F});
  check_refused([&] { return checkpoints.resume(alone.opt); }, {"cannot be resized", "has 2"});
}

TEST_CASE("a rank reads only its own part of a checkpoint, and what it stages only once") {
  if (bytes_read() < 0) skip("the system does not count the bytes that a thread reads");
  for (int const stage : {0, 3}) {
    Folder const folder;
    keel::Checkpoints const checkpoints(folder.path());
    RunSetup const setup{.stage = stage, .wide = 200000};
    view_after(4, setup, [&](SmallRun& run) { checkpoints.save(run.start(0).engine()); });
    // With no staging it reads to verify, and again to load.
    for (int const readings : {1, 2}) {
      keel::LoadOptions const options{.staging_bytes = readings == 1 ? 1 << 20 : 1000};
      for (std::int64_t const bytes : on_ranks(4, [&](Rank& rank) {
             SmallRun run(rank, setup);
             std::int64_t const before = bytes_read();
             static_cast<void>(checkpoints.resume(run.engine(), options));
             return bytes_read() - before;
           })) {
        check_near(static_cast<double>(bytes), readings * 12 * 200000 / 4.0, 0.2);
      }
    }
  }
}

}  // namespace test

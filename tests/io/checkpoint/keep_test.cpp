#include "io/checkpoint/support.hpp"

namespace test {
namespace {

/// Saves a run at any step that it is told to.
struct Keeper {
  Folder folder;
  keel::Checkpoints checkpoints{folder.path(), {.keep = 2}};
  BrainRun run{{1.0F}};

  keel::SavedCheckpoint save(std::int64_t step, std::int64_t diverged_at = 0, float weight = 1) {
    run.weights[0] = weight;
    run.opt.refresh_masters();
    auto const state = run_state(run.opt);
    keel::detail::Counters counters = state->counters();
    counters["run.attempts"] = std::to_string(step);
    counters["run.diverged_at"] = std::to_string(diverged_at);
    return keel::detail::disk::CheckpointWriter(*state, "", counters).save(folder.path(), 2);
  }

  /// The last saved first.
  [[nodiscard]] std::string steps() const {
    std::string text;
    for (keel::CheckpointInfo const& info : checkpoints.list())
      text += (text.empty() ? "" : " ") + std::to_string(info.step);
    return text;
  }
};

}  // namespace

TEST_CASE("the last checkpoints are kept, and a step that is saved again is replaced") {
  Keeper keeper;
  for (int const step : {10, 20, 30}) keeper.save(step);
  CHECK(keeper.steps() == "30 20");
  keeper.save(30, 0, 7);
  CHECK(listing(keeper.folder.path()) == Names{"step-00000020-save-2", "step-00000030-save-4"});
  keeper.run.weights[0] = 0;
  CHECK(keeper.checkpoints.resume(keeper.run.opt).step == 30);
  CHECK(keeper.run.weights[0] == 7);
  check_refused([] { return keel::Checkpoints("x", {.keep = 0}); }, {"keep", "0"});
}

TEST_CASE("a run that goes back resumes from its own last save, and spares later steps") {
  Keeper keeper;
  for (int const step : {100, 200, 110}) keeper.save(step);
  CHECK(keeper.steps() == "110 200 100");
  for (int const step : {120, 130}) keeper.save(step);
  CHECK(keeper.steps() == "130 120 200");
  CHECK(keeper.checkpoints.resume(keeper.run.opt).step == 130);
  keeper.save(210);
  CHECK(keeper.steps() == "210 130");
}

TEST_CASE("the last checkpoint from before a divergence is kept") {
  Keeper keeper;
  for (int const step : {10, 20}) keeper.save(step);
  for (int const step : {30, 40, 50, 60}) keeper.save(step, 25);
  CHECK(keeper.steps() == "60 50 20");
  check_mentions(joined(keeper.checkpoints.resume(keeper.run.opt).notes),
                 {"climb at step 25", "step-00000020-save-2"});
  for (int const step : {30, 40, 50}) keeper.save(step);
  CHECK(keeper.steps() == "50 40 60 20");
}

TEST_CASE("the earliest checkpoint is kept if a divergence is dated before them all") {
  Keeper keeper;
  for (int const step : {10, 20, 30, 40}) keeper.save(step);
  for (int const step : {50, 60, 70}) keeper.save(step, 25);
  CHECK(keeper.steps() == "70 60 30");
  check_mentions(joined(keeper.checkpoints.resume(keeper.run.opt).notes),
                 {"climb at step 25", "earliest", "step-00000030-save-3"});
}

TEST_CASE("a resume does not report a rise that was never flagged") {
  Keeper keeper;
  auto const state = run_state(keeper.run.opt);
  keel::detail::Counters counters = state->counters();
  counters["run.attempts"] = "30";
  counters["run.diverged_at"] = counters["run.rising_since"] = "25";
  keel::detail::disk::CheckpointWriter(*state, "", counters).save(keeper.folder.path(), 2);
  CHECK(joined(keeper.checkpoints.resume(keeper.run.opt).notes).empty());
}

TEST_CASE("a checkpoint from before a climb outlasts the steps that it takes to flag it") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = 2});
  bool flagged = false;
  view_after(1, {.climb_from = 100}, [&](SmallRun& run) {
    for (run.start(0); run.engine().attempts() < 200;) checkpoints.save(run.train(20).engine());
    flagged = run.engine().report().diverged_at > 0;
  });
  CHECK(flagged);
  std::vector<keel::CheckpointInfo> const list = checkpoints.list();
  REQUIRE(list.size() == 3);
  CHECK((list[0].step == 200 && list[1].step == 180 && list[2].step <= 100));
}

TEST_CASE("checkpoints that are not finite push out no good one, and are loaded only by name") {
  Keeper keeper;
  for (int const step : {10, 20}) keeper.save(step);
  for (int const step : {20, 30}) keeper.save(step, 0, NAN);
  keel::SavedCheckpoint const bad = keeper.save(40, 0, INFINITY);
  check_mentions(joined(bad.notes), {"'w' is not finite"});
  CHECK(keeper.steps() == "40 20 10");
  keel::LoadedCheckpoint const loaded = keeper.checkpoints.resume(keeper.run.opt);
  CHECK((loaded.step == 20 && keeper.run.weights[0] == 1));
  check_mentions(joined(loaded.notes), {"save-5", "not finite", "falling back"});
  CHECK(keel::Checkpoints(bad.path).resume(keeper.run.opt).step == 40);
  CHECK(keeper.run.weights[0] == INFINITY);
}

TEST_CASE("a checkpoint that cannot be opened for now is not pruned as damaged") {
  namespace fs = std::filesystem;
  Keeper keeper;
  fs::path const manifest = keeper.save(10).path / "manifest.json";
  // A loop of links stops root too, as a lack of permission would not.
  fs::rename(manifest, keeper.folder / "aside");
  fs::create_symlink(manifest.filename(), manifest);
  for (int const step : {20, 30}) keeper.save(step, 15);
  REQUIRE(keeper.steps() == "30 20 10");
  fs::rename(keeper.folder / "aside", manifest);
  for (int const step : {40, 50}) keeper.save(step, 15);
  CHECK(keeper.steps() == "50 40 10");
}

TEST_CASE("pruning removes what killed saves left, and nothing that is not keel's") {
  namespace fs = std::filesystem;
  Keeper keeper;
  Folder const elsewhere;
  Folder const& folder = keeper.folder;
  fs::copy(keeper.save(1).path, elsewhere.path());
  fs::create_directory_symlink(elsewhere.path(), folder / "step-00000000-save-0");
  fs::copy(elsewhere.path(), folder / "best");
  fs::copy(elsewhere.path(), folder / ".step-00000009-save-2.partial");
  write_file(folder / "step-00000001-save-1/tokenizer.json", "mine");
  write_file(folder / "log.txt", "mine");
  for (int const step : {2, 3, 4}) CHECK(keeper.save(step).notes.empty());
  CHECK(listing(folder.path()) == Names{"best", "log.txt", "step-00000000-save-0",
                                        "step-00000001-save-1", "step-00000003-save-3",
                                        "step-00000004-save-4"});
  CHECK(listing(folder / "step-00000001-save-1") == Names{"tokenizer.json"});
  CHECK(listing(elsewhere.path()).size() == 2);
  CHECK(listing(folder / "best").size() == 2);
  CHECK(keeper.steps() == "4 3 0");
}

}  // namespace test

#include <sys/wait.h>

#include <array>
#include <chrono>
#include <csignal>
#include <iostream>
#include <random>

#include <keel/io/export_weights.hpp>

#include "io/checkpoint/support.hpp"

namespace test {
namespace {

/// A child process's life: it resumes on two ranks, and steps and saves twice. It tells the pipe
/// how long the first save took as the second begins, and writes again when that has returned.
[[noreturn]] void save_until_killed(keel::Checkpoints const& checkpoints, RunSetup const& setup,
                                    bool background, int pipe) {
  errors_on_ranks(2, [&](Rank& rank) {
    SmallRun run(rank, setup);
    if (checkpoints.resume(run.engine()).fresh) run.start(0);
    std::chrono::nanoseconds took{};
    for (int save = 0; save < 2; ++save) {
      run.train(1);
      auto const tell = [&] {
        if (save == 1 && rank.number == 0 && write(pipe, &took, sizeof took) < 0) std::_Exit(1);
      };
      tell();
      auto const start = std::chrono::steady_clock::now();
      background ? checkpoints.save_async(run.engine()).wait(run.engine())
                 : checkpoints.save(run.engine());
      took = std::chrono::steady_clock::now() - start;
      tell();
    }
  });
  std::_Exit(0);
}

/// Whether the save that it was aimed at had returned.
bool kill_a_save(keel::Checkpoints const& checkpoints, RunSetup const& setup, bool background,
                 double moment) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  pid_t const child = fork();
  if (child == 0) save_until_killed(checkpoints, setup, background, ends[1]);
  REQUIRE(child > 0);
  close(ends[1]);
  std::chrono::nanoseconds took{};
  bool const began = read(ends[0], &took, sizeof took) > 0;
  std::this_thread::sleep_for(took * moment);
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  bool const returned = read(ends[0], &took, sizeof took) > 0;
  close(ends[0]);
  REQUIRE(began);
  return returned;
}

}  // namespace

TEST_CASE("a full disk under one rank fails the save on all, and loses nothing") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = 1});
  RunView const saved = view_after(3, {}, [&](SmallRun& run) {
    checkpoints.save(run.start(1).engine());
    keel::export_weights(run.engine(), folder / "model.safetensors");
  });
  std::string const exported = read_file(folder / "model.safetensors");
  std::string const blob(100000, 'x');
  std::vector<std::string> save_errors;
  std::vector<std::string> export_errors;
  {
    SmallDisk const disk(50000);
    save_errors = errors_on_ranks(
        3, [&](Rank& rank) { checkpoints.save(SmallRun(rank, {}).start(2).engine(), blob); });
    export_errors = errors_on_ranks(3, [&](Rank& rank) {
      keel::export_weights(SmallRun(rank, {.stage = 3, .wide = 20000}).start(0).engine(),
                           folder / "model.safetensors");
    });
  }
  for (std::string const& error : save_errors)
    check_mentions(error,
                   {"rank 0: cannot write", "rank-00000-of-00003.safetensors': File too large"});
  for (std::string const& error : export_errors) check_mentions(error, {"rank 0: cannot write"});
  CHECK(listing(folder.path()) == Names{"model.safetensors", "step-00000001-save-1"});
  CHECK(read_file(folder / "model.safetensors") == exported);
  CHECK(saved == view_after(1, {}, [&](SmallRun& run) {
          static_cast<void>(checkpoints.resume(run.engine()));
        }));
}

TEST_CASE("ranks that do not share the folder do not save") {
  Folder const folder;
  check_mentions(
      refusal_of(
          2, {},
          [&](SmallRun& run) {
            keel::Checkpoints(folder / std::to_string(run.engine().rank())).save(run.engine());
          }),
      {"rank 1: cannot create"});
  CHECK(listing(folder / "0").empty());
}

TEST_CASE("a kill at any moment of a save loses nothing", "[kills]") {
  bool const background = GENERATE(false, true);
  char const* const asked = std::getenv("KEEL_KILLS");
  int const kills = asked != nullptr ? std::stoi(asked) : 5;
  RunSetup const setup{.stage = 2, .wide = 9000};
  // A kill that comes after its save has returned is checked too, but does not count.
  int const most_tries = 2 * kills + 20;
  std::vector<RunView> unbroken;
  view_after(1, setup, [&](SmallRun& run) {
    for (run.start(0); std::ssize(unbroken) <= 2L * most_tries; run.train(1))
      unbroken.push_back(run.view());
  });
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = 1});
  std::mt19937 random(1);
  std::int64_t step = 0;
  int early = 0;
  int late = 0;
  int tries = 0;
  for (; early + late < kills && tries < most_tries; ++tries) {
    bool const returned =
        kill_a_save(checkpoints, setup, background, std::uniform_real_distribution()(random));
    std::vector<keel::CheckpointInfo> const list = checkpoints.list();
    REQUIRE(!list.empty());
    REQUIRE(list[0].step >= step + (returned ? 2 : 1));
    for (keel::CheckpointInfo const& info : list) {
      REQUIRE(unbroken.at(static_cast<std::size_t>(info.step)) ==
              view_after(1, setup,
                         [&](SmallRun& run) { keel::load_checkpoint(run.engine(), info.path); }));
    }
    REQUIRE(listing(folder.path()).size() <= 2);
    if (!returned) ++(list[0].step == step + 1 ? early : late);
    step = list[0].step;
  }
  // A busy machine may miss with a few kills, but a study must make all that it claims.
  if (asked != nullptr) CHECK(early + late == kills);
  std::cout << tries << (background ? " kills in the background: " : " kills: ") << early
            << " before a save's rename, " << late << " between that and its return, and "
            << tries - early - late << " later\n";
}

}  // namespace test

#include "io/checkpoint/support.hpp"
#include "support/program.hpp"

namespace test {

// The CPU back end saved it on two ranks, after six steps of which two overflowed. Users have files
// like it, so it is never made again.
TEST_CASE("a checkpoint of format version 1 opens") {
  RunView loaded;
  keel::LoadedCheckpoint from;
  std::uint64_t digest = 0;
  std::vector<std::int64_t> steps;
  RunView const next = view_after(1, {.stage = 3}, [&](SmallRun& run) {
    from = keel::load_checkpoint(run.engine(), KEEL_CHECKPOINT_V1);
    loaded = run.view();
    digest = run.engine().digest();
    steps = run_state(run.engine())->steps();
    run.train(1);
  });
  CHECK(from.step == 6);
  CHECK(from.blob == "epoch 0, line 24");
  for (char const* untrue : {"fresh", "set_lr", "zero_grads", "set_has_gradient"})
    CHECK(joined(from.notes).find(untrue) == std::string::npos);
  CHECK((loaded.attempts == 6 && loaded.updates == 4 && loaded.position == 24));
  CHECK(steps == std::vector<std::int64_t>{4, 4, 4, 0, 0});
  CHECK(digest == 0x9823681f0d153689);
  CHECK(loaded.scale == 32);
  CHECK(next.scale == 64);  // The fourth clean step of its window.

  // The first and last of each tensor's master and its two moments.
  std::vector<std::pair<float, float>> ends;
  ends.reserve(loaded.arrays.size());
  for (std::vector<float> const& array : loaded.arrays)
    ends.emplace_back(array.front(), array.back());
  CHECK(ends == decltype(ends){{0x1.998d8p-3F, -0x1.cf50e6p-3F},
                               {0x1.be7298p-7F, 0x1.6dfaecp-8F},
                               {0x1.a4f066p-18F, 0x1.1fbe22p-20F},
                               {-0x1.b80798p-2F, -0x1.b492e6p-3F},
                               {0x1.b00fe6p-10F, 0x1.7e25fap-8F},
                               {0x1.6cc6d6p-23F, 0x1.38988cp-20F},
                               {0x1.489b9ap-2F, -0x1.5a3d1ap-2F},
                               {0x1.04829cp-6F, 0x1.c56a5cp-9F},
                               {0x1.1f533ap-17F, 0x1.e3bb4p-22F}});
}

// The same run, saved with "a.gain" held and a rate from set_lr. It too is never made again.
TEST_CASE("a checkpoint of format version 2 opens") {
  keel::LoadedCheckpoint from;
  std::uint64_t digest = 0;
  RunView loaded;
  RunView const next = view_after(1, {.stage = 2}, [&](SmallRun& run) {
    from = keel::load_checkpoint(run.engine(), KEEL_CHECKPOINT_V2);
    digest = run.engine().digest();
    loaded = run.view();
    run.train(1);
  });
  CHECK((from.step == 6 && from.blob == "epoch 0, line 24"));
  check_mentions(joined(from.notes), {"still false for 'a.gain'", "set_lr's rate was 0.005"});
  CHECK(digest == 0x9823681f0d153689);
  CHECK((loaded.updates == 4 && loaded.position == 24 && loaded.scale == 32));
  CHECK((loaded.arrays[1].front() == 0x1.be7298p-7F && loaded.arrays[8].back() == 0x1.e3bb4p-22F));
  CHECK((next.arrays[0] != loaded.arrays[0] && next.arrays[6] == loaded.arrays[6]));
}

TEST_CASE("version 1 knows the size of its data") {
  std::string const error = errors_on_ranks(1, [](Rank& rank) {
    ProgramRun run(rank, {.tensors = {{"embed", {17, 31}, {.group = "body"}}}});
    keel::load_checkpoint(run.engine, KEEL_CHECKPOINT_V1, {.allow_unused = true});
  })[0];
  check_mentions(error, {"24 samples", "size 0", "size 50"});
}

}  // namespace test

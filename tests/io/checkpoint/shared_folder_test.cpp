#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <latch>

#include <keel/io/export_weights.hpp>
#include <keel/io/safetensors.hpp>

#include "io/checkpoint/support.hpp"

namespace test {

/// The error that reads fail with, once so many more have succeeded.
std::atomic<int> read_error = 0;
std::atomic<int> good_reads = 0;

}  // namespace test

extern "C" ssize_t pread(int file, void* to, size_t bytes, off_t position) {
  if (test::read_error == 0 || test::good_reads-- > 0)
    return syscall(SYS_pread64, file, to, bytes, position);
  errno = test::read_error;
  return -1;
}

namespace test {

TEST_CASE("a run removes no other run's checkpoints") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = 1});
  BrainRun a({1.0F});
  BrainRun b({2.0F});
  Path const first = checkpoints.save(a.opt).path;
  check_mentions(joined(checkpoints.save(b.opt).notes),
                 {"not known to be this run's", "step-00000000-save-1"});
  b.opt.step();
  CHECK(checkpoints.save(b.opt).notes.empty());
  CHECK(listing(folder.path()) == Names{"step-00000000-save-1", "step-00000001-save-3"});

  BrainRun tuned({0.0F});
  keel::load_checkpoint(tuned.opt, first, {.weights_only = true});
  checkpoints.save(tuned.opt);
  CHECK(std::filesystem::exists(first));
  keel::load_checkpoint(tuned.opt, first);
  checkpoints.save(tuned.opt);
  CHECK(listing(folder.path()) ==
        Names{"step-00000001-save-3", "step-00000000-save-4", "step-00000000-save-5"});
}

TEST_CASE(
    "a run that is resumed from version 1 goes on to prune those checkpoints, and only those") {
  Folder const folder;
  for (char const* name : {"own", "other"}) {
    std::filesystem::create_directory(folder / name);
    std::filesystem::copy(KEEL_CHECKPOINT_V1, folder / name / "step-00000006-save-1");
  }
  view_after(1, {}, [&](SmallRun& run) {
    static_cast<void>(keel::Checkpoints(folder / "own").resume(run.engine()));
    for (char const* name : {"own", "other"})
      keel::Checkpoints(folder / name, {.keep = 1}).save(run.train(1).engine());
  });
  CHECK(keel::Checkpoints(folder / "own").list().size() == 1);
  CHECK(keel::Checkpoints(folder / "other").list().size() == 2);
}

TEST_CASE("what another run's killed save or export has left goes once it is old") {
  namespace fs = std::filesystem;
  Folder const folder;
  auto const long_ago = fs::file_time_type::clock::now() - std::chrono::hours(2);
  for (std::string const age : {"old", "new"}) {
    Path const partial = folder / (".save-" + age + ".partial");
    Path const exported = folder / (".model." + age + "0123456789abc.partial");
    fs::create_directory(partial);
    for (Path const& file : {partial / "manifest.json", exported}) {
      write_file(file, "part");
      if (age == "old") fs::last_write_time(file, long_ago);
    }
    fs::last_write_time(partial, long_ago);
  }
  BrainRun run({1.0F});
  check_mentions(joined(keel::Checkpoints(folder.path()).save(run.opt).notes),
                 {".save-new.partial"});
  keel::export_weights(run.opt, folder / "model");
  CHECK(listing(folder.path()) == Names{".model.new0123456789abc.partial", ".save-new.partial",
                                        "model", "step-00000000-save-1"});
}

TEST_CASE("two writers leave whole files and whole checkpoints") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder / "run", {.keep = 1});
  std::latch start(2);
  std::atomic<int> whole = 0;
  auto const write = [&](float value) {
    BrainRun run(std::vector<bfloat16>(20000, value));
    start.arrive_and_wait();
    for (int i = 0; i < 10; ++i) {
      keel::export_weights(run.opt, folder / "model.safetensors");
      std::vector<float> const read =
          keel::SafetensorsFile(folder / "model.safetensors").read<float>("w");
      whole += read[0] != 0 && std::ranges::count(read, read[0]) == 20000 ? 1 : 0;
      keel::load_checkpoint(run.opt, checkpoints.save(run.opt).path);
      whole += run.weights[0] == value ? 1 : 0;
    }
  };
  std::thread other(write, 1.0F);
  write(2);
  other.join();
  CHECK(whole == 40);
  CHECK(listing(folder.path()) == Names{"model.safetensors", "run"});
  CHECK(listing(folder / "run").size() == 2);
}

TEST_CASE("a read error that passes costs no checkpoint") {
  for (int const code : {EIO, ESTALE}) {
    Folder const folder;
    keel::Checkpoints const checkpoints(folder.path(), {.keep = 2});
    BrainRun run({1.0F});
    checkpoints.save(run.opt);
    run.opt.step();
    Path const last = checkpoints.save(run.opt).path;
    for (int const reads : {0, 1, 4}) {  // Its manifest, a shard's head, and the data.
      good_reads = reads;
      read_error = code;
      check_refused<std::system_error>([&] { return checkpoints.resume(run.opt); },
                                       {"cannot read", last.string()});
      read_error = 0;
    }
    CHECK(listing(last).size() == 2);
    run.opt.step();
    read_error = code;
    checkpoints.save(run.opt);
    read_error = 0;
    CHECK(std::ranges::count(checkpoints.list(), "", &keel::CheckpointInfo::problem) == 3);
  }
}

TEST_CASE("a save that can remove nothing reads no older checkpoint") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path(), {.keep = keel::CheckpointOptions::all});
  BrainRun run({1.0F});
  checkpoints.save(run.opt);
  good_reads = 100;
  read_error = EIO;
  for (int step = 0; step < 5; ++step) {
    run.opt.step();
    checkpoints.save(run.opt);
  }
  read_error = 0;
  CHECK(good_reads == 100);
  CHECK(checkpoints.save(run.opt).path.filename() == "step-00000005-save-7");
  CHECK(checkpoints.list().size() == 6);
}

TEST_CASE("a resume names what only looks like a checkpoint, and one that was renamed") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  BrainRun run({1.0F});
  Path const saved = checkpoints.save(run.opt).path;
  std::filesystem::create_symlink("step-00000009-save-9", folder / "step-00000009-save-9");
  keel::LoadedCheckpoint const loaded = checkpoints.resume(run.opt);
  CHECK(loaded.path == saved);
  check_mentions(joined(loaded.notes), {"step-00000009-save-9' is passed over", "symbolic links"});
  std::filesystem::rename(saved, folder / "best");
  check_mentions(joined(checkpoints.resume(run.opt).notes), {"starts fresh", "renamed", "'best'"});
}

}  // namespace test

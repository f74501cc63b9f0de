#include "io/checkpoint/support.hpp"

namespace test {
namespace {

namespace fs = std::filesystem;

/// Checkpoints of steps 1 and 2, on two ranks.
struct TwoSaves {
  Folder folder;
  keel::Checkpoints checkpoints{folder.path(), {.keep = 2}};
  RunSetup setup{.stage = 2, .wide = 9000};
  Path older = folder / "step-00000001-save-1";
  Path newer = folder / "step-00000002-save-2";

  TwoSaves() {
    view_after(2, setup, [&](SmallRun& run) {
      checkpoints.save(run.start(1).engine(), "one");
      checkpoints.save(run.train(1).engine(), "two");
    });
  }

  [[nodiscard]] std::string load_refusal() const {
    return refusal_of(2, setup, [&](SmallRun& run) { keel::load_checkpoint(run.engine(), newer); });
  }

  [[nodiscard]] std::string resume_refusal() const {
    return refusal_of(2, setup,
                      [&](SmallRun& run) { static_cast<void>(checkpoints.resume(run.engine())); });
  }

  [[nodiscard]] keel::LoadedCheckpoint resume() const {
    return on_ranks(
        2, [&](Rank& rank) { return checkpoints.resume(SmallRun(rank, setup).engine()); })[1];
  }
};

constexpr char const* second_shard = "rank-00001-of-00002.safetensors";

}  // namespace

TEST_CASE("a damaged checkpoint is refused by name, and a resume falls back to the one before") {
  struct Damage {
    char const* file;
    char const* cause;
    void (*apply)(Path const& file, Path const& older);
  };
  auto const cut = [](Path const& file, Path const&) {
    fs::resize_file(file, fs::file_size(file) - 9);
  };
  auto const flip = [](Path const& file, Path const&) { flip_byte(file, fs::file_size(file) - 1); };
  auto const drop = [](Path const& file, Path const&) { fs::remove(file); };
  auto const mix = [](Path const& file, Path const& older) { write_file(file, read_file(older)); };
  for (Damage const& damage :
       {Damage{second_shard, "but was saved with", cut},
        Damage{second_shard, "does not match its checksum", flip},
        Damage{second_shard, "No such file", drop}, Damage{second_shard, "from another save", mix},
        Damage{"rank-00000-of-00002.safetensors", "'blob'", flip},
        Damage{"manifest.json", "not valid JSON", cut},
        Damage{"manifest.json", "No such file", drop}}) {
    TwoSaves const saves;
    damage.apply(saves.newer / damage.file, saves.older / damage.file);
    check_mentions(saves.load_refusal(), {"save-2' is damaged", damage.file, damage.cause});
    keel::LoadedCheckpoint const loaded = saves.resume();
    CHECK((loaded.path == saves.older && loaded.step == 1 && loaded.blob == "one"));
    check_mentions(joined(loaded.notes), {"save-2' is damaged", damage.cause, "falling back"});
  }
}

TEST_CASE("a change to any byte of a checkpoint is found") {
  Folder const folder;
  BrainRun run({1.0F, 2.0F}, {.momentum = 0.5});
  Path const path = keel::Checkpoints(folder.path()).save(run.opt, "blob").path;
  for (std::string const& name : listing(path)) {
    std::size_t const size = fs::file_size(path / name);
    // Parsing is slow without optimisation, so the manifest is sampled after its first line.
    for (std::size_t at = 0; at < size; at += name == "manifest.json" && at > 32 ? 17 : 1) {
      flip_byte(path / name, at);
      REQUIRE_THROWS_AS(keel::load_checkpoint(run.opt, path), keel::DamagedCheckpoint);
      flip_byte(path / name, at);
    }
  }
  CHECK(keel::load_checkpoint(run.opt, path).blob == "blob");
}

TEST_CASE("a resume starts fresh only where there is no checkpoint at all") {
  TwoSaves const saves;
  flip_byte(saves.older / second_shard, 20);
  fs::remove(saves.newer / "manifest.json");
  check_mentions(saves.resume_refusal(),
                 {"no checkpoint in", "save-1' is damaged", "save-2' is damaged"});

  BrainRun run({1.0F});
  auto const resume = [&](Path const& path) { return keel::Checkpoints(path).resume(run.opt); };
  Folder const empty;
  for (Path const& path : {empty.path(), empty / "missing"}) {
    keel::LoadedCheckpoint const loaded = resume(path);
    CHECK(loaded.fresh);
    check_mentions(joined(loaded.notes), {path.string(), "starts fresh"});
  }
  CHECK(listing(empty.path()).empty());
  check_refused<keel::DamagedCheckpoint>([&] { resume(saves.newer); }, {"manifest.json"});
  check_refused<std::system_error>([&] { resume(empty / "step-00000005-save-1/"); },
                                   {"cannot find"});
  check_refused<std::system_error>([&] { resume(saves.older / second_shard); },
                                   {"Not a directory"});
  check_refused([&] { resume(""); }, {"empty name"});
}

TEST_CASE("pruning does not count on a checkpoint that a resume found damaged") {
  TwoSaves const saves;
  flip_byte(saves.newer / second_shard, 5000);
  view_after(2, saves.setup, [&](SmallRun& run) {
    static_cast<void>(saves.checkpoints.resume(run.engine()));
    saves.checkpoints.save(run.train(2).engine());
  });
  std::vector<keel::CheckpointInfo> const list = saves.checkpoints.list();
  REQUIRE(list.size() == 3);
  check_mentions(list[1].problem, {"damaged"});
  CHECK(list[2].path == saves.older);
}

TEST_CASE("a checkpoint of a later format is refused, and is neither passed over nor removed") {
  TwoSaves const saves;
  forge(saves.newer, R"("version": 2)", R"("version": 3)");
  check_mentions(saves.resume_refusal(), {"format version 3", "only versions 1 to 2"});
  view_after(1, saves.setup, [&](SmallRun& run) {
    keel::load_checkpoint(run.engine(), saves.older);
    for (run.train(1); run.engine().attempts() < 5;) saves.checkpoints.save(run.train(1).engine());
  });
  CHECK(listing(saves.folder.path()) ==
        Names{"step-00000002-save-2", "step-00000004-save-4", "step-00000005-save-5"});
}

TEST_CASE("a manifest with a good checksum is still not trusted") {
  TwoSaves const saves;
  std::string const whole = read_file(saves.newer / "manifest.json");
  auto const check = [&](std::string const& from, std::string const& to, std::string_view cause) {
    forge(saves.newer, from, to);
    check_mentions(saves.load_refusal(), {cause});
    write_file(saves.newer / "manifest.json", whole);
  };
  check(second_shard, "../step-00000001-save-1/x", "inside the same folder");
  check(second_shard, "/x", "inside the same folder");
  check(R"("finite": true)", R"("finite": 1)", "must be true or false, but is '1'");
  check(R"("finite": true)", R"("finite": true, "finite": true)", "'finite' twice");
  check("true", std::string(100000, '['), "limit of 16 levels");
  check("262144", "0", "positive multiple of 8");
  check(R"("a.gain")", R"("embed")", "names 'embed' twice");
  check(R"("a.gain")", R"("other", "a.gain")", "no shard has 'a.gain/weights@0'");
  check(R"("run.attempts": "2")", R"("run.attempts": "two")", "'two'");
  fs::resize_file(saves.newer / "manifest.json", 100'000'001);
  check_mentions(saves.load_refusal(), {"100000001 bytes", "limit"});
}

}  // namespace test

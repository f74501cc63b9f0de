#include <fcntl.h>
#include <sys/resource.h>

#include <array>
#include <utility>

#include "io/checkpoint/support.hpp"

namespace test {
namespace {

namespace disk = keel::detail::disk;

void evict(Path const& path, off_t from = 0) {
  auto const file = disk::File::open(path);
  file.sync();
  posix_fadvise(file.descriptor(), from, 0, POSIX_FADV_DONTNEED);
}

std::int64_t blocks_from_disk(std::function<void()> const& work) {
  rusage before{};
  rusage after{};
  getrusage(RUSAGE_SELF, &before);
  work();
  getrusage(RUSAGE_SELF, &after);
  return after.ru_inblock - before.ru_inblock;
}

/// A checkpoint whose weights are two whole pieces.
struct SavedWeights {
  Folder folder;
  BrainRun run{random_values<bfloat16>(1 << 20, 1)};
  Path path = keel::Checkpoints(folder.path()).save(run.opt).path;
  disk::Manifest manifest = disk::read_manifest(path);
  disk::SavedShard shard = manifest.models[0].shards[0];
  disk::CheckedEntry entry =
      disk::read_shard_head(disk::File::open(file()), shard, manifest.block_bytes).at(0);

  [[nodiscard]] Path file() const { return path / shard.file; }

  [[nodiscard]] disk::StagedRanges ranges() const {
    disk::StagedRanges all(path);
    all.add(shard, entry, 0, entry.bytes);
    return all;
  }
};

}  // namespace

TEST_CASE("a load of many blocks verifies them all first, with or without staging") {
  Folder const folder;
  std::vector<bfloat16> const values = random_values<bfloat16>(1'250'001, 1);
  BrainRun saved(values);
  Path const path = keel::Checkpoints(folder.path()).save(saved.opt).path;
  Path const shard = path / "rank-00000-of-00001.safetensors";
  auto const last = std::filesystem::file_size(shard) - 1;
  // What is not in the page cache is read another way.
  auto const flip_last = [&](bool cached) {
    flip_byte(shard, last);
    if (!cached) evict(shard);
  };
  for (auto const& [bytes, cached] : {std::pair{0, true}, {1 << 30, true}, {1 << 30, false}}) {
    std::vector<bfloat16> const ones(values.size(), 1.0F);
    BrainRun run(ones);
    flip_last(cached);
    CHECK_THROWS_AS(keel::load_checkpoint(run.opt, path, {.staging_bytes = bytes}),
                    keel::DamagedCheckpoint);
    CHECK((run.weights == ones));
    flip_last(cached);
    keel::load_checkpoint(run.opt, path, {.staging_bytes = bytes});
    CHECK((run.weights == values));
  }
}

TEST_CASE("threads load long tensors whole, on other ranks, from files that are cached in part") {
  using Engine = TestEngine<bfloat16, keel::Int8State, keel::Fp8, keel::Recovery>;
  std::array<std::int64_t, 4> const counts{700'001, 3, 400'000, 999};
  auto const state_after = [&](int ranks, std::function<void(Rank&, Engine&)> const& work) {
    return on_ranks(ranks, [&](Rank& rank) {
      keel::Parameters<bfloat16> params;
      for (std::int64_t const count : counts) params.declare(std::to_string(count), count);
      Engine engine{rank.backend, params, rank.comm, keel::Sharding{.stage = 1},
                    keel::LockedGlobalBatch{.samples = 2}};
      work(rank, engine);
      std::vector<std::vector<float>> all;
      for (std::int64_t const count : counts) {
        std::string const name = std::to_string(count);
        all.insert(all.end(), {engine.master(name), engine.slot(name, 0), engine.slot(name, 1)});
      }
      return all;
    })[0];
  };
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const saved = state_after(2, [&](Rank& rank, Engine& engine) {
    engine.initialize([](keel::TensorInit const& init) { std::ranges::fill(init.values, 1); });
    auto const pass = engine.begin(engine.micro_batches().at(0), 1);
    for (std::size_t t = 0; t < counts.size(); ++t) {
      rank.write(pass.grad(keel::Param<bfloat16>{t}),
                 random_values<bfloat16>(static_cast<std::size_t>(counts[t]), 1));
    }
    pass.finish(1);
    engine.step();
    checkpoints.save(engine);
  });
  for (int const ranks : {3, 1}) {
    keel::LoadOptions const options{.staging_bytes = ranks == 3 ? 1 << 30 : 0};
    evict(folder / "step-00000001-save-1/rank-00000-of-00002.safetensors");
    // Within the second file some pieces are staged and some are not.
    evict(folder / "step-00000001-save-1/rank-00001-of-00002.safetensors", 1 << 21);
    CHECK((saved == state_after(ranks, [&](Rank& /*rank*/, Engine& engine) {
             static_cast<void>(checkpoints.resume(engine, options));
           })));
  }
}

TEST_CASE("long pieces are staged only if the page cache lacks them") {
  SavedWeights const saved;
  disk::StagedRanges warm = saved.ranges();
  std::int64_t const wanted_when_warm = warm.lay_out();
  evict(saved.file());
  if (blocks_from_disk([&] { static_cast<void>(read_file(saved.file())); }) == 0)
    skip("the temporary folder is on no disk");
  CHECK(wanted_when_warm == 0);
  evict(saved.file());
  CHECK(saved.ranges().lay_out() >= saved.entry.bytes);
}

TEST_CASE("what was verified can be read after its checkpoint has been removed") {
  SavedWeights const saved;
  disk::StagedRanges ranges = saved.ranges();
  ranges.verify({});
  std::filesystem::remove_all(saved.path);
  std::vector<float> values;
  disk::StagedRanges::Reader(ranges).read(0, [&](std::span<std::byte const> bytes) {
    values.resize(values.size() + bytes.size() / sizeof(float));
    std::ranges::copy_backward(bytes, std::as_writable_bytes(std::span(values)).end());
  });
  CHECK((values == std::vector<float>(saved.run.weights.begin(), saved.run.weights.end())));
}

TEST_CASE("loaded values round to nearest even in bf16 weights, and saturate anywhere in a row") {
  std::vector<float> values = random_values<float>(1000, 1);
  values[1] = 1 + 0x1p-8F;
  values[2] = 1 + 0x3p-8F;
  values[400] = -0x1.fffffep127F;
  BrainRun run(std::vector<bfloat16>(values.size(), 0.0F));
  auto const state = run_state(run.opt);
  keel::detail::write_weights(*state, state->slices()[0], values);
  values[400] = -0x1.fep127F;
  CHECK((run.weights == std::vector<bfloat16>(values.begin(), values.end())));
}

TEST_CASE("spare memory is the least that the machine and its control groups have left") {
  Folder const root;
  auto const put = [&](Path const& name, std::string const& text) {
    std::filesystem::create_directories((root / name).parent_path());
    write_file(root / name, text);
  };
  auto const spare = [&] { return disk::spare_memory(root.path()); };
  CHECK(spare() == INT64_MAX);
  put("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n");
  CHECK(spare() == 102400);
  put("proc/self/cgroup", "4:memory:/old\n0::/job/step\n");
  put("sys/fs/cgroup/job/step/memory.max", "max\n");
  put("sys/fs/cgroup/job/memory.max", "9000\n");
  put("sys/fs/cgroup/job/memory.current", "5000\n");
  put("sys/fs/cgroup/job/memory.stat", "active_file 7\ninactive_file 1000\n");
  CHECK(spare() == 5000);
  put("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "3000\n");
  put("sys/fs/cgroup/memory/old/memory.usage_in_bytes", "1000\n");
  CHECK(spare() == 2000);
}

}  // namespace test

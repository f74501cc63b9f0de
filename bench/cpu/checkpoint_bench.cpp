// Saves and loads an optimizer in $TMPDIR, beside a plain write and read of as many bytes, and
// compares the pause of a save in the background with that of a plain one.

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <utility>
#include <vector>

#include <keel/io/checkpoint.hpp>
#include <keel/keel.hpp>

#include "support/compare.hpp"

namespace {

namespace fs = std::filesystem;
using keel::detail::disk::File;

double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024 / 1e6;
}

/// Makes the next read come from the disk.
void evict(fs::path const& folder) {
  for (auto const& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file())
      posix_fadvise(File::open(entry).descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  }
}

fs::path const& scratch() {
  static fs::path const path =
      fs::temp_directory_path() / ("keel-bench-" + std::to_string(getpid()));
  return path;
}

double cold_seconds(bench::Work const& work) {
  evict(scratch());
  return bench::wall_seconds(work);
}

/// A load does not fill the page cache, so this does.
double warm_seconds(bench::Work const& work) {
  for (auto const& entry : fs::recursive_directory_iterator(scratch())) {
    if (!entry.is_regular_file()) continue;
    File const file = File::open(entry);
    constexpr std::int64_t step = 1 << 16;
    for (std::int64_t at = 0, size = file.size(); at < size; at += step)
      benchmark::DoNotOptimize(file.text(at, std::min(step, size - at)));
  }
  return bench::wall_seconds(work);
}

keel::PendingSave pending;

/// The time for which training would stand still.
double pause_seconds(bench::Work const& work) {
  double const seconds = bench::wall_seconds(work);
  if (pending.valid()) std::exchange(pending, {}).wait();
  return seconds;
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  constexpr std::size_t tensors = 16;
  std::size_t const each = static_cast<std::size_t>(bench::parameter_count(16 << 20)) / tensors;
  std::vector<keel::bfloat16> weights(tensors * each, 1.0F);
  std::vector<keel::bfloat16> grads(weights.size());
  for (std::size_t i = 0; i < grads.size(); ++i) grads[i] = static_cast<float>(i % 1009) - 500;
  keel::Parameters<keel::bfloat16> params;
  for (std::size_t i = 0; i < tensors; ++i)
    params.add(std::to_string(i), &weights[i * each], &grads[i * each], each);
  keel::Optimizer opt{keel::Cpu{.threads = 1}, params};
  opt.step();

  keel::Checkpoints const checkpoints(scratch(), {.keep = 1});
  auto const save = [&] { checkpoints.save(opt); };
  auto const load = [&] { benchmark::DoNotOptimize(checkpoints.resume(opt)); };
  auto const load_twice = [&] {
    benchmark::DoNotOptimize(checkpoints.resume(opt, {.staging_bytes = 0}));
  };
  auto const save_async = [&] { pending = checkpoints.save_async(opt); };
  double const before = peak_megabytes();
  save();
  load_twice();
  double const extra = peak_megabytes() - before;
  double const first_pause = pause_seconds(save_async);
  double const staged = peak_megabytes() - before;

  // Both sides flush their file, and remove the one from the time before.
  std::vector<std::byte> plain(weights.size() * 12, std::byte{1});
  auto const write = [&] {
    File const file = File::create(scratch() / "next");
    file.write(0, plain);
    file.sync();
    fs::rename(scratch() / "next", scratch() / "plain");
  };
  auto const read = [&] { File::open(scratch() / "plain").read(0, plain); };
  write();

  auto const bytes = static_cast<double>(plain.size());
  bench::compare("save", bytes, bench::wall_seconds, save, write);
  // Its ratio is how many times shorter the pause is.
  bench::compare("save_async/pause_beside_save", bytes, pause_seconds, save_async, save);
  bench::compare("load/from_disk", bytes, cold_seconds, load, read);
  bench::compare("load/from_page_cache", bytes, warm_seconds, load, read);
  bench::compare("load/unstaged/from_disk", bytes, cold_seconds, load_twice, read);
  bench::compare("load/unstaged/from_page_cache", bytes, warm_seconds, load_twice, read);
  benchmark::RunSpecifiedBenchmarks();
  std::printf("A save and an unstaged load of %.0f MB raise the peak of memory by %.1f MB\n",
              bytes / 1e6, extra);
  std::printf("The first save_async raises it by %.1f MB, and pauses for %.0f ms\n", staged,
              first_pause * 1e3);
  fs::remove_all(scratch());
  return 0;
}

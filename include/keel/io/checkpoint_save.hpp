#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/rank_part.hpp>
#include <keel/io/detail/checkpoint/run_folder.hpp>
#include <keel/train/detail/state/run_values.hpp>

namespace keel {

/// What a save did. The same on every rank.
struct SavedCheckpoint {
  std::filesystem::path path;
  std::int64_t step = 0;                ///< The run's `attempts()`.
  std::vector<std::string> notes = {};  ///< Worth telling the user; usually none.
};

namespace detail::disk {

/// Writes a part straight from its run.
inline std::string write_from(RunState& state, RankPart const& part, Path const& partial,
                              std::int64_t block_bytes) {
  return part.write(partial, block_bytes,
                    [&](std::size_t slice) { return SliceMemory{state, part.slices()[slice]}; });
}

/// Once all ranks have written their `parts`, makes the hidden folder a checkpoint, and prunes.
inline Json complete(RunFolder& run_folder, Path const& partial, File const& manifest_file,
                     Manifest manifest, std::span<std::string const> parts, std::int64_t keep) {
  std::vector<std::string> notes = add_parts(manifest, partial, parts);
  check_shard_sizes(partial, manifest);  // The ranks might not share a file system.
  manifest_file.write(0, bytes_of(manifest_text(manifest)));
  manifest_file.sync();
  File::folder(partial).sync();
  Path const path = run_folder.commit(partial, manifest.step());
  run_folder.prune(manifest, keep, notes);
  return Json::array({path.filename().string(), notes});
}

/// From what `complete` returned.
inline SavedCheckpoint saved_from(Json const& done, Path const& folder, std::int64_t step) {
  return {folder / done[0].get<std::string>(), step, done[1].get<std::vector<std::string>>()};
}

/// One save. Ranks write their shards into a hidden folder, which rank 0 completes and renames.
class CheckpointWriter {
 public:
  CheckpointWriter(RunState& state, std::string_view blob, Counters counters)
      : state_(state), blob_(blob), manifest_(describe_run(state, std::move(counters))) {}

  SavedCheckpoint save(Path const& folder, std::int64_t keep) {
    RunFolder run_folder(folder, manifest_.run, state_.history().folder);
    Path const partial =
        folder / from_first_rank(state_, [&] { return run_folder.begin().filename().string(); });
    try {
      auto const parts = gather(state_, [&] {
        return write_from(state_, RankPart(state_, blob_), partial, manifest_.block_bytes);
      });
      std::string const done = from_first_rank(state_, [&] {
        File const file = File::create(partial / manifest_name);
        return to_text(complete(run_folder, partial, file, manifest_, parts, keep));
      });
      return saved_from(from_text(done), folder, manifest_.step());
    } catch (...) {
      // A full disk gets its space back now, and not at the next save.
      if (state_.rank() == 0) try_discard(partial);
      throw;
    }
  }

 private:
  RunState& state_;
  std::string_view blob_;
  Manifest manifest_;
};

}  // namespace detail::disk
}  // namespace keel

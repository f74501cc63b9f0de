#pragma once

// Checkpoints of an Optimizer or an Engine. They need nlohmann/json, xxHash and POSIX: link
// keel::checkpoint.

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/checkpoint_resume.hpp>
#include <keel/io/checkpoint_save.hpp>

namespace keel {

/// Settings of `Checkpoints`.
struct CheckpointOptions {
  /// For `keep`: no limit.
  static constexpr std::int64_t all = (std::numeric_limits<std::int64_t>::max)();

  std::int64_t keep = 3;  ///< How many good checkpoints a save leaves: at least 1, or `all`.
};

/// The folder of one run's checkpoints, which all its ranks must see.
///
/// `save` and `resume` are collective, go between steps, and wait. If they fail on one rank, they
/// throw the same error on all.
class Checkpoints {
 public:
  /// Touches no file.
  /// @throws std::invalid_argument for an empty path, or a `keep` below 1.
  explicit Checkpoints(std::filesystem::path folder, CheckpointOptions options = {})
      : folder_(std::move(folder)), options_(options) {
    if (folder_.empty()) detail::refuse("the checkpoints' folder has an empty name");
    detail::check_at_least("CheckpointOptions.keep", options.keep, 1);
  }

  /// Creates the folder and checks that it can be written, so that a bad path shows before the
  /// training and not at the first save. `save` does not need it. Any rank may call it alone.
  /// @throws std::system_error if it cannot be created or written.
  void prepare() const { detail::disk::make_writable_folder(folder_); }

  /// Saves all of the run's state with rank 0's `blob`, and then removes its old checkpoints, but
  /// no other run's. The new one appears whole or not at all, and is on the disk when this returns.
  /// @throws std::system_error if it cannot be written. The run and its checkpoints are unchanged.
  template <Checkpointable Run>
  SavedCheckpoint save(Run& run, std::string_view blob = {}) const {
    auto const state = run_state(run);
    return detail::disk::CheckpointWriter(*state, blob, state->counters())
        .save(folder_, options_.keep);
  }

  /// Loads the last one saved that is whole and finite, or the folder itself if it is a checkpoint.
  /// A folder that is missing or has none gives `fresh`.
  /// @throws DamagedCheckpoint if there are checkpoints but no good one, and otherwise as
  /// `load_checkpoint` does.
  template <Checkpointable Run>
  [[nodiscard]] LoadedCheckpoint resume(Run& run, LoadOptions const& options = {}) const {
    return detail::disk::resume(*run_state(run), folder_, options);
  }

  /// The last saved first. It reads no tensor, and one rank may call it alone.
  /// @throws std::system_error if the folder exists but cannot be listed.
  [[nodiscard]] std::vector<CheckpointInfo> list() const {
    auto const all = detail::disk::list_checkpoints(folder_);
    return {all.begin(), all.end()};
  }

  [[nodiscard]] std::filesystem::path const& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
  CheckpointOptions options_;
};

/// Collective. Loads one checkpoint, from any world size, stage, back end or precision. State comes
/// from the files and settings from the program, and a fatal verdict is cleared.
/// @throws DamagedCheckpoint if its files are not what was saved; std::invalid_argument for a later
/// format, or another model or size of data than `options` allow; std::system_error if it cannot be
/// read. Each leaves the run unchanged.
template <Checkpointable Run>
LoadedCheckpoint load_checkpoint(Run& run, std::filesystem::path const& path,
                                 LoadOptions const& options = {}) {
  using namespace detail::disk;
  auto const state = run_state(run);
  return load_verified(*state, path, agreed_manifest(*state, path), options);
}

}  // namespace keel

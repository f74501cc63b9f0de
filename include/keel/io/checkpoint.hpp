#pragma once

// Checkpoints of an Optimizer or an Engine. They need nlohmann/json, xxHash and POSIX: link
// keel::checkpoint.

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/checkpoint_pending.hpp>
#include <keel/io/checkpoint_resume.hpp>
#include <keel/io/checkpoint_save.hpp>

namespace keel {

/// Settings of `Checkpoints`.
struct CheckpointOptions {
  /// For `keep` and `staging_bytes`: no limit.
  static constexpr std::int64_t all = (std::numeric_limits<std::int64_t>::max)();

  std::int64_t keep = 3;  ///< How many good checkpoints a save leaves: at least 1, or `all`.
  /// The most host memory that `save_async` may take on a rank. The ranks of a machine never take
  /// more than half of what it has to spare.
  std::int64_t staging_bytes = all;
};

/// The folder of one run's checkpoints, which all its ranks must see.
///
/// `save`, `save_async` and `resume` are collective and go between steps. If they fail on one rank,
/// they throw the same error on all. Each first waits for any `save_async` of this object or a
/// copy.
class Checkpoints {
 public:
  /// Touches no file.
  /// @throws std::invalid_argument for an empty path, a `keep` below 1, or negative bytes.
  explicit Checkpoints(std::filesystem::path folder, CheckpointOptions options = {})
      : folder_(std::move(folder)), options_(options) {
    if (folder_.empty()) detail::refuse("the checkpoints' folder has an empty name");
    detail::check_at_least("CheckpointOptions.keep", options.keep, 1);
    detail::check_at_least("CheckpointOptions.staging_bytes", options.staging_bytes, 0);
  }

  /// Copies share their saves in the background, and the memory for them. A move is a copy.
  Checkpoints(Checkpoints const&) = default;
  Checkpoints& operator=(Checkpoints const&) = default;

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
    std::vector<std::string> const earlier = queue_->settle_with_notes(*state);
    SavedCheckpoint saved = detail::disk::CheckpointWriter(*state, blob, state->counters())
                                .save(folder_, options_.keep);
    saved.notes.insert(saved.notes.begin(), earlier.begin(), earlier.end());
    return saved;
  }

  /// Copies the run and the blob to host memory, and returns while a thread writes what `save`
  /// would have. The checkpoint appears, whole, as soon as the last rank has written its part. The
  /// memory is kept for the next call; a rank that cannot have it writes before it returns.
  /// @throws std::system_error if the folder cannot be written; or the error of the last such save,
  /// if no call has told of it yet. No save has begun then.
  template <Checkpointable Run>
  PendingSave save_async(Run& run, std::string_view blob = {}) const {
    auto const state = run_state(run);
    queue_->settle(*state);
    auto save = std::make_shared<detail::disk::BackgroundSave>(*state, blob, folder_, options_.keep,
                                                               options_.staging_bytes,
                                                               queue_->take_staging(state->rank()));
    queue_->add(save);
    return PendingSave(std::move(save));
  }

  /// Loads the last one saved that is whole and finite, or the folder itself if it is a checkpoint.
  /// A folder that is missing or has none gives `fresh`.
  /// @throws DamagedCheckpoint if there are checkpoints but no good one, and otherwise as
  /// `load_checkpoint` does.
  template <Checkpointable Run>
  [[nodiscard]] LoadedCheckpoint resume(Run& run, LoadOptions const& options = {}) const {
    auto const state = run_state(run);
    std::vector<std::string> const earlier = queue_->settle_with_notes(*state);
    LoadedCheckpoint loaded = detail::disk::resume(*state, folder_, options);
    loaded.notes.insert(loaded.notes.begin(), earlier.begin(), earlier.end());
    return loaded;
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
  std::shared_ptr<detail::disk::SaveQueue> queue_ = std::make_shared<detail::disk::SaveQueue>();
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

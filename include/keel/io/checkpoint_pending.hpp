#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/save_queue.hpp>

namespace keel {

/// A save that `Checkpoints::save_async` has begun. It refers to no run, and may outlive its own.
///
/// The save goes on if this is dropped, and the next call on the `Checkpoints` tells of a failure.
/// Whichever of the two is destroyed last waits until this rank has written its part.
class PendingSave {
 public:
  /// Of no save, as is one that has been moved from.
  PendingSave() = default;

  /// Whether it is of a save.
  [[nodiscard]] bool valid() const { return save_ != nullptr; }

  /// Whether this rank's writing is over, for better or worse. Ranks see that at different times,
  /// so on several it must not decide whether to call `wait`.
  [[nodiscard]] bool done() const { return !valid() || save_->written(); }

  /// Collective over the ranks of `run`. Returns once the checkpoint is on the disk, or throws the
  /// same error on all. Calling it again gives the same.
  /// @throws std::system_error if it could not be written. Older checkpoints are unchanged.
  /// @throws std::invalid_argument if it is of no save, or `run` has other ranks.
  template <Checkpointable Run>
  SavedCheckpoint wait(Run& run) {
    auto const state = run_state(run);
    if (state->rank() != save().rank() || state->world() != save().world()) {
      detail::refuse("this save is of rank ", save().rank(), " of ", save().world(),
                     ", but wait was given rank ", state->rank(), " of ", state->world());
    }
    return detail::disk::report(save(), *state);
  }

  /// The same for a run on one rank, which need not exist any more.
  /// @throws std::invalid_argument also if the save is of several ranks.
  SavedCheckpoint wait() {
    if (save().world() > 1) {
      detail::refuse("this save is of ", save().world(),
                     " ranks, so wait needs the run, to hear from the others");
    }
    return save().report([](std::string const& mine) { return std::vector{mine}; });
  }

 private:
  friend class Checkpoints;

  explicit PendingSave(std::shared_ptr<detail::disk::BackgroundSave> save)
      : save_(std::move(save)) {}

  [[nodiscard]] detail::disk::BackgroundSave& save() const {
    if (!valid()) detail::refuse("this PendingSave is of no save: it is new, or was moved from");
    return *save_;
  }

  std::shared_ptr<detail::disk::BackgroundSave> save_;
};

}  // namespace keel

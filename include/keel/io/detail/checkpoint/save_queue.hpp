#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/background_save.hpp>

namespace keel::detail::disk {

inline SavedCheckpoint report(BackgroundSave& save, RunState& state) {
  return save.report([&](std::string const& mine) { return state.all_gather(mine); });
}

/// The background saves into one folder, which keeps them in order and passes each one's memory to
/// the next. Ranks that are threads may share it.
class SaveQueue {
 public:
  /// Collective. Waits for all, and throws the error of this run's last if nobody has had it.
  void settle(RunState& state) {
    std::shared_ptr<BackgroundSave> own;
    for (auto const& save : all()) {
      save->join();
      if (save->is_of(state) && !save->reported()) own = save;
    }
    together(state, [] {});  // Another rank's thread may be the one that renames and prunes.
    if (own) report(*own, state);
  }

  /// The same for a call that must not be given up because an earlier one failed: it gives a note.
  [[nodiscard]] std::vector<std::string> settle_with_notes(RunState& state) {
    try {
      settle(state);
      return {};
    } catch (CommError const&) {
      throw;
    } catch (std::exception const& error) {
      return {"the last save in the background failed: " + reason(error)};
    }
  }

  /// The largest that this rank's finished saves hold. The others' is freed.
  [[nodiscard]] Staging take_staging(int rank) {
    std::scoped_lock const lock(mutex_);
    Staging largest;
    for (auto const& save : saves_) {
      if (save->rank() != rank || !save->written()) continue;
      if (Staging next = save->take_staging(); next.size() > largest.size())
        largest = std::move(next);
    }
    std::erase_if(saves_,
                  [&](auto const& save) { return save->rank() == rank && save->reported(); });
    return largest;
  }

  void add(std::shared_ptr<BackgroundSave> save) {
    std::scoped_lock const lock(mutex_);
    saves_.push_back(std::move(save));
  }

 private:
  [[nodiscard]] std::vector<std::shared_ptr<BackgroundSave>> all() {
    std::scoped_lock const lock(mutex_);
    return saves_;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<BackgroundSave>> saves_;
};

}  // namespace keel::detail::disk

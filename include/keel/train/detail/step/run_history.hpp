#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace keel::detail {

/// A checkpoint folder as a run's last save left it, so that the next need not read it again.
struct FolderAsLeft {
  std::string path;
  std::int64_t changed_at = 0;   ///< The folder's own time stamp.
  std::int64_t last_save = 0;    ///< The highest number of any save there.
  std::int64_t last_step = 0;    ///< The highest step among this run's.
  std::int64_t checkpoints = 0;  ///< How many are this run's.
};

/// What saving and loading know of a run, and steps do not need.
class RunHistory {
 public:
  std::string id;  ///< Tells its checkpoints from other runs'. Empty until it saves or resumes.
  FolderAsLeft folder;
  bool lends_average = false;  ///< The average has taken the place of the weights for a while.

  /// The program has called `set_has_gradient`.
  void note_choice(std::size_t tensor, bool present) {
    if (tensor >= wanted_.size()) wanted_.resize(tensor + 1);
    wanted_[tensor] = present;
  }

  /// Whether the program has itself said that a tensor takes part, which no checkpoint overrules.
  [[nodiscard]] bool is_wanted(std::size_t tensor) const {
    return tensor < wanted_.size() && wanted_[tensor];
  }

 private:
  std::vector<bool> wanted_;
};

}  // namespace keel::detail

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <keel/io/checkpoint_folder.hpp>

// What a save does to its folder, and which checkpoints are kept.
namespace keel::detail::disk {

/// The checkpoints that can go, from a list that starts with the one just saved.
inline std::vector<Path> surplus(std::span<Listed const> list, std::int64_t keep) {
  std::vector<Path> paths;
  std::set<Listed const*> needed;
  std::set<std::int64_t> steps;  // Of the good ones so far.
  std::int64_t counted = 0;
  bool has_non_finite = false;
  for (std::size_t i = 0; i < list.size(); ++i) {
    Listed const& one = list[i];
    bool kept = counted < keep;
    if (one.good()) {
      // Only the way that led here counts, and not a branch that the run has gone back on.
      if (kept && (steps.empty() || one.step < *steps.begin()) && one.step <= list[0].step)
        ++counted;
      bool const replaced = !steps.insert(one.step).second;
      kept = !replaced && (kept || one.step > list[0].step);
    } else if (one.problem.empty()) {
      kept = !std::exchange(has_non_finite, true) && kept;
    }
    if (kept)
      needed.insert({way_back(list, i, one.diverged_at), way_back(list, i, one.rising_since)});
    if (!kept && !needed.contains(&one) && !one.spared) paths.push_back(one.path);
  }
  return paths;
}

/// Removes keel's files from a folder, and the folder if that empties it. Follows no link.
inline void discard(Path const& folder) {
  if (!std::filesystem::is_directory(std::filesystem::symlink_status(folder))) return;
  for (std::string const& name : names_in(folder)) {
    if (is_own_file(name) && ::unlink((folder / name).c_str()) != 0)
      fail_to("remove", folder / name);
  }
  if (names_in(folder).empty()) std::filesystem::remove(folder);
}

/// The same where a failure must not stop the caller, or hide another error.
inline bool try_discard(Path const& folder) {
  try {
    discard(folder);
    return !std::filesystem::exists(std::filesystem::symlink_status(folder));
  } catch (std::exception const&) {
    return false;
  }
}

/// One run's use of a folder for one save. Other writers may be at work there. Each step that they
/// can see is one rename, and only what bears this run's name is removed.
class RunFolder {
 public:
  /// `foreign` is for going on with a save that another object has begun.
  RunFolder(Path folder, std::string run, FolderAsLeft& left, std::vector<std::string> foreign = {})
      : folder_(std::move(folder)),
        run_(std::move(run)),
        stem_("save-" + to_hex(hash_of(bytes_of(run_)))),
        left_(left),
        known_(left_.path == folder_.string()),
        foreign_(std::move(foreign)) {}

  /// A folder that the run has saved to, but has to read again.
  [[nodiscard]] static FolderAsLeft changed_since(Path const& folder) {
    return {.path = folder.string(), .changed_at = INT64_MIN, .last_step = INT64_MAX};
  }

  [[nodiscard]] bool known() const { return known_; }
  [[nodiscard]] std::vector<std::string> const& foreign() const { return foreign_; }

  /// Removes what this run's killed saves have left, and makes the hidden folder to write into.
  [[nodiscard]] Path begin() {
    make_folder(folder_);
    untouched_ = known_ && left_.changed_at == changed_at();
    for (std::string const& name : untouched_ ? std::vector<std::string>{} : names_in(folder_)) {
      bool const is_partial = name.starts_with(".save-") && name.ends_with(partial_suffix);
      // A run that was killed in its first save has left nothing to be known by.
      if (is_partial_of(name, stem_) || version_1_partials.match(name) ||
          (is_partial && is_left_over(folder_ / name))) {
        try_remove(folder_ / name);
      } else if (is_partial) {
        foreign_.push_back(name);
      }
    }
    Path partial = partial_of(folder_ / stem_);
    // Its name need not be on the disk before `commit`, and a flush would add to the pause.
    if (::mkdir(partial.c_str(), 0777) != 0) fail_to("create the folder", partial);
    left_.changed_at = changed_at();
    return partial;
  }

  /// Makes it the last checkpoint, and returns its path.
  [[nodiscard]] Path commit(Path const& partial, std::int64_t step) {
    if (!untouched_ || left_.changed_at != changed_at()) {
      left_.last_save = 0;
      for (std::string const& name : names_in(folder_)) {
        if (auto const numbers = checkpoint_names.match(name))
          left_.last_save = (std::max)(left_.last_save, numbers->second);
      }
    }
    while (true) {
      Path path = folder_ / checkpoint_names.name(step, ++left_.last_save);
      try {
        disk::commit(partial, path);
        return path;
      } catch (std::system_error const& error) {
        // Another writer has just taken that name.
        if (error.code() != std::errc::directory_not_empty &&
            error.code() != std::errc::file_exists)
          throw;
      }
    }
  }

  /// The save has succeeded by now, so a failure here is only a note.
  void prune(Manifest const& saved, std::int64_t keep, std::vector<std::string>& notes) {
    auto const attempt = [&](std::function<void()> const& action) {
      try {
        action();
      } catch (std::exception const& error) {
        notes.push_back("an old checkpoint stays: " + reason(error));
        left_.path.clear();
      }
    };
    left_.path = folder_.string();
    bool const none_can_go =
        known_ && saved.finite && saved.step() > left_.last_step && left_.checkpoints < keep;
    left_.last_step = saved.step();
    left_.checkpoints += 1;
    std::vector<Path> paths;
    if (!none_can_go) attempt([&] { paths = surplus(list_own(), keep); });
    for (Path const& path : paths) attempt([&] { remove(path); });
    attempt([&] { left_.changed_at = changed_at(); });
    if (known_ || foreign_.empty()) return;
    notes.push_back(concat(
        quote(folder_), " also holds what is not known to be this run's, which is left as it is: ",
        some_of(foreign_), "; a resume takes the last one saved, of any run"));
  }

  void try_remove(Path const& path) const {
    try {
      remove(path);
    } catch (std::exception const&) {  // NOLINT(bugprone-empty-catch): it only takes up room.
    }
  }

 private:
  static constexpr NamePattern version_1_partials{".step-", "-save-", ".partial", 8, 1};

  [[nodiscard]] std::int64_t changed_at() const {
    return std::filesystem::last_write_time(folder_).time_since_epoch().count();
  }

  [[nodiscard]] std::vector<Listed> list_own() {
    std::vector<Listed> own;
    for (Listed& one : list_checkpoints(folder_)) {
      if (one.run != run_) {
        foreign_.push_back(one.path.filename().string());
        continue;
      }
      left_.last_step = (std::max)(left_.last_step, one.step);
      own.push_back(std::move(one));
    }
    left_.checkpoints = std::ssize(own);
    return own;
  }

  /// It is renamed first. A kill then leaves no half of a checkpoint in sight, and if it is a save
  /// that is still being written, that one fails whole.
  void remove(Path const& path) const {
    if (std::filesystem::is_symlink(path)) return;
    if (!std::ranges::all_of(names_in(path), is_own_file) &&
        !path.filename().string().starts_with('.'))
      return discard(path);
    Path const hidden = partial_of(folder_ / stem_);
    disk::commit(path, hidden);
    discard(hidden);
  }

  Path folder_;
  std::string run_;
  std::string stem_;
  FolderAsLeft& left_;
  bool known_;              ///< This run's last save went here.
  bool untouched_ = false;  ///< And no name here has changed since.
  std::vector<std::string> foreign_;
};

}  // namespace keel::detail::disk

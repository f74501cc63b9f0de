#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

// What a load is told, and what it tells.
namespace keel {

/// How a run may differ from the one that was saved. By default it is the same run, going on.
struct LoadOptions {
  /// Takes the weights and nothing else. Slots, counters, policies and data start as in a new run.
  bool weights_only = false;
  bool allow_missing = false;  ///< A tensor that was not saved keeps its values, with fresh slots.
  bool allow_unused = false;   ///< A saved tensor that the program lacks is passed over.
  /// A tensor may have more or fewer rows, which is its first dimension. The rows in common are
  /// loaded, and any others keep their values, with fresh slots.
  bool allow_resized = false;
  std::vector<std::string> skip = {};  ///< Tensors that count as not saved, such as a new head.
  bool restart_data =
      false;  ///< From the first sample, with the program's seed. Guards start fresh.
  bool allow_other_data = false;  ///< Keeps the position although the data's size has changed.
  bool restart_schedule = false;  ///< From its first update, and with no cut from rollbacks.
  /// Counts steps from 0. That restarts the schedule and the guards too.
  bool restart_counters = false;
  /// The most host memory in which a rank may hold what the page cache lacks of its part, so as to
  /// read it from the disk once. The ranks of a machine never take more than half of what it has to
  /// spare.
  std::int64_t staging_bytes = (std::numeric_limits<std::int64_t>::max)();
};

/// What a load or a resume did. The same on every rank, unless ranks hold models of their own.
struct LoadedCheckpoint {
  bool fresh = false;  ///< There was no checkpoint, and the run is as it was.
  std::filesystem::path path = {};
  std::int64_t step = 0;  ///< The run's `attempts()` when it was saved.
  std::string blob = {};  ///< The bytes that were given to `save`.
  /// Worth telling the user: what was passed over, what starts fresh, and which settings differ.
  std::vector<std::string> notes = {};
  std::vector<std::string> missing = {};  ///< The program's tensors that were not loaded.
  std::vector<std::string> unused = {};   ///< Saved tensors that the program lacks.
  std::vector<std::string> resized = {};  ///< Tensors that have another number of rows.
};

}  // namespace keel

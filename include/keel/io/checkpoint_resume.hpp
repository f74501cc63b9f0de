#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <keel/io/checkpoint_folder.hpp>
#include <keel/io/detail/checkpoint/load.hpp>

namespace keel {

/// What a load or a resume did. The same on every rank, unless ranks hold models of their own.
struct LoadedCheckpoint {
  bool fresh = false;  ///< There was no checkpoint, and the run is as it was.
  std::filesystem::path path = {};
  std::int64_t step = 0;  ///< The run's `attempts()` when it was saved.
  std::string blob = {};  ///< The bytes that were given to `save`.
  /// Worth telling the user: what was passed over, what starts fresh, and which settings differ.
  std::vector<std::string> notes = {};
};

namespace detail::disk {

/// Blames the checkpoint where that is due. Nothing else is a reason to go back to an older one.
inline void reading(Path const& path, std::function<void()> const& action) {
  try {
    action();
  } catch (std::exception const& error) {
    if (!shows_damage(error)) throw;
    throw DamagedCheckpoint(
        concat("keel: the checkpoint ", quote(path), " is damaged: ", reason(error)));
  }
}

inline Manifest agreed_manifest(RunState& state, Path const& path) {
  Manifest manifest;
  auto const seen = gather(state, [&] {
    if (!std::filesystem::exists(path)) fail_to("find the checkpoint", path, ENOENT);
    std::string text;
    reading(path, [&] {
      text = read_json_text(path / manifest_name);
      manifest = parse_manifest(path / manifest_name, text);
    });
    return text.substr(0, seal_bytes);
  });
  auto const odd = std::ranges::find_if(seen, [&](auto const& seal) { return seal != seen[0]; });
  if (odd != seen.end())
    refuse("rank ", odd - seen.begin(), " has another checkpoint than rank 0 at ", quote(path));
  return manifest;
}

/// Collective. No rank changes its run until all have verified their parts.
inline LoadedCheckpoint load_verified(RunState& state, Path const& path, Manifest const& manifest) {
  std::unique_ptr<Match> match;
  together(state, [&] { match = std::make_unique<Match>(state, path, manifest); });
  std::unique_ptr<CheckpointReader> reader;
  together(state, [&] {
    reading(path, [&] {
      reader = std::make_unique<CheckpointReader>(state, path, *match, manifest.block_bytes);
      reader->verify();
    });
  });

  Saturation saturation(state);
  overwrite_together(state, [&] { reader->load(saturation); });
  state.replicate_owned([](TensorSlice const&) { return true; });
  std::vector<std::int64_t> steps;
  for (auto const& [saved, has_state] : match->sources)
    steps.push_back(has_state ? saved->steps : 0);
  state.set_counters(manifest.counters);
  state.set_steps(steps);
  state.finish_load(true);

  LoadedCheckpoint loaded{false, path, manifest.step(), std::move(reader->blob), match->notes};
  for (OutOfRange const& found : saturation.total()) loaded.notes.push_back(to_string(found));
  if (!manifest.finite) loaded.notes.push_back(quote(path) + " holds values that are not finite");
  return loaded;
}

/// Whether a path with no checkpoints in it is, or was meant to be, one itself.
inline bool is_checkpoint(Path const& path) {
  return std::ranges::any_of(names_in(path), is_own_file) ||
         checkpoint_names.match((path / "").parent_path().filename().string());
}

inline std::string divergence_note(Path const& folder, Path const& loaded, std::int64_t began) {
  std::vector<Listed> const list = list_checkpoints(folder);
  auto const at =
      static_cast<std::size_t>(std::ranges::find(list, loaded, &Listed::path) - list.begin());
  Listed const* const before = at < list.size() ? way_back(list, at, began) : nullptr;
  std::string const start = concat("the loss began to climb at step ", began, "; ");
  if (before == nullptr) return start + "no checkpoint from before it is here";
  return concat(
      start,
      before->step < began ? "the last checkpoint from before it" : "the earliest checkpoint since",
      " is ", quote(before->path));
}

/// Collective. Loads the last good checkpoint in a folder.
inline LoadedCheckpoint resume(RunState& state, Path const& folder) {
  Json const names = from_text(from_first_rank(state, [&] {
    Json found = Json::array();
    for (Path const& path : find_checkpoints(folder)) found.push_back(path.filename().string());
    return found.empty() && is_checkpoint(folder) ? "null" : found.dump();
  }));
  if (names.is_null()) return load_verified(state, folder, agreed_manifest(state, folder));
  if (names.empty())
    return {.fresh = true,
            .notes = {quote(folder) + " has no checkpoint, so the run starts fresh"}};

  std::vector<std::string> passed;
  std::vector<std::pair<Path, std::string>> damaged;
  for (Json const& name : names) {
    Path const path = folder / name.get<std::string>();
    Manifest manifest;
    LoadedCheckpoint loaded;
    try {
      manifest = agreed_manifest(state, path);
      if (!manifest.finite) {
        passed.push_back(
            concat("the checkpoint ", quote(path), " holds values that are not finite"));
        continue;
      }
      loaded = load_verified(state, path, manifest);
    } catch (DamagedCheckpoint const& error) {
      passed.push_back(damaged.emplace_back(path, reason(error)).second);
      continue;
    }
    std::string const divergence = from_first_rank(state, [&] {
      std::error_code ignored;
      std::filesystem::remove(path / damage_note, ignored);
      for (auto const& [other, cause] : damaged) note_damage(other, cause);
      std::int64_t const began = manifest.diverged_at();
      return began > 0 && !manifest.only_rising() ? divergence_note(folder, path, began) : "";
    });
    if (!divergence.empty()) loaded.notes.push_back(divergence);
    for (std::string& note : passed) note += "; falling back to " + quote(path);
    loaded.notes.insert(loaded.notes.begin(), passed.begin(), passed.end());
    return loaded;
  }
  std::string causes;
  for (std::string const& note : passed) causes += "\n  " + note;
  throw DamagedCheckpoint(
      concat("keel: no checkpoint in ", quote(folder), " can be resumed:", causes));
}

}  // namespace detail::disk
}  // namespace keel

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

namespace keel::detail::disk {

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
    std::vector<std::string> strays;
    if (std::filesystem::is_directory(path) && !find_checkpoints(path, strays).empty() &&
        !std::filesystem::exists(path / manifest_name)) {
      throw DamagedCheckpoint(
          concat("keel: ", quote(path),
                 " is no checkpoint but a folder of them; name one, or use Checkpoints::resume"));
    }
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
inline LoadedCheckpoint load_verified(RunState& state, Path const& path, Manifest const& manifest,
                                      LoadOptions const& options) {
  std::unique_ptr<Match> match;
  together(state, [&] {
    check_at_least("LoadOptions.staging_bytes", options.staging_bytes, 0);
    match = std::make_unique<Match>(state, quote(path), manifest, options);
  });
  std::unique_ptr<CheckpointReader> reader;
  together(state, [&] {
    reading(path, [&] {
      reader = std::make_unique<CheckpointReader>(state, path, *match, manifest.block_bytes);
    });
  });
  std::int64_t const bytes =
      reader->staging_bytes() <= options.staging_bytes ? reader->staging_bytes() : 0;
  MachineShare const share = share_machine(state, bytes);
  together(state, [&] {
    reading(path,
            [&] { reader->verify(share.has_room && bytes > 0 ? Staging(bytes) : Staging()); });
  });

  Restorer restorer(state, *match);
  overwrite_together(state, [&] { reader->load(restorer, share.threads); });
  LoadedCheckpoint loaded = restorer.finish();
  loaded.path = path;
  loaded.blob = std::move(reader->blob);
  if (!manifest.finite) loaded.notes.push_back(quote(path) + " holds values that are not finite");
  return loaded;
}

/// Whether a path with no checkpoints in it is, or was meant to be, one itself.
inline bool is_checkpoint(Path const& path) {
  return std::ranges::any_of(names_in(path), is_own_file) ||
         checkpoint_names.match((path / "").parent_path().filename().string());
}

inline std::string divergence_note(Path const& folder, Path const& loaded,
                                   Manifest const& manifest) {
  std::vector<Listed> list = list_checkpoints(folder);
  std::erase_if(list, [&](Listed const& one) { return one.run != manifest.run; });
  std::int64_t const began = manifest.diverged_at();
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

/// Checkpoints under names of the user's, which a resume does not take.
inline void note_renamed(Path const& folder, std::vector<std::string>& notes) {
  std::vector<std::string> renamed;
  std::error_code ignored;
  for (std::string const& name : names_in(folder)) {
    if (!name.starts_with('.') && std::filesystem::exists(folder / name / manifest_name, ignored))
      renamed.push_back(name);
  }
  if (renamed.empty()) return;
  std::ranges::sort(renamed);
  notes.push_back(concat(
      quote(folder),
      " holds renamed checkpoints, which are loaded only by their own paths: ", some_of(renamed)));
}

/// Collective. Loads the last good checkpoint in a folder.
inline LoadedCheckpoint resume(RunState& state, Path const& folder, LoadOptions const& options) {
  Json const seen = from_text(from_first_rank(state, [&] {
    std::vector<std::string> found;
    std::vector<std::string> notes;
    for (Path const& path : find_checkpoints(folder, notes))
      found.push_back(path.filename().string());
    if (found.empty() && is_checkpoint(folder)) return to_text(nullptr);
    if (found.empty()) note_renamed(folder, notes);
    return to_text(Json::array({found, notes}));
  }));
  if (seen.is_null()) return load_verified(state, folder, agreed_manifest(state, folder), options);
  Json const& names = seen[0];
  auto strays = seen[1].get<std::vector<std::string>>();
  if (names.empty()) {
    strays.insert(strays.begin(), quote(folder) + " has no checkpoint, so the run starts fresh");
    return {.fresh = true, .notes = std::move(strays)};
  }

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
      loaded = load_verified(state, path, manifest, options);
    } catch (DamagedCheckpoint const& error) {
      passed.push_back(damaged.emplace_back(path, reason(error)).second);
      continue;
    }
    std::string const divergence = from_first_rank(state, [&] {
      std::error_code ignored;
      std::filesystem::remove(path / damage_note, ignored);
      for (auto const& [other, cause] : damaged) note_damage(other, cause);
      std::int64_t const began = manifest.diverged_at();
      return began > 0 && !manifest.only_rising() ? divergence_note(folder, path, manifest) : "";
    });
    if (!divergence.empty()) loaded.notes.push_back(divergence);
    for (std::string& note : passed) note += "; falling back to " + quote(path);
    loaded.notes.insert(loaded.notes.begin(), strays.begin(), strays.end());
    loaded.notes.insert(loaded.notes.begin(), passed.begin(), passed.end());
    return loaded;
  }
  std::string causes;
  for (std::string const& note : passed) causes += "\n  " + note;
  throw DamagedCheckpoint(
      concat("keel: no checkpoint in ", quote(folder), " can be resumed:", causes));
}

}  // namespace keel::detail::disk

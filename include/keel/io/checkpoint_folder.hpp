#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/manifest.hpp>
#include <keel/io/together.hpp>

namespace keel {

/// A checkpoint as its manifest and the sizes of its files describe it.
struct CheckpointInfo {
  std::filesystem::path path;
  std::int64_t step = 0;  ///< The run's `attempts()` when it was saved.
  /// The step at which its last flagged divergence began, or a climb that may become one; or 0.
  std::int64_t diverged_at = 0;
  bool finite = true;        ///< Whether all its trained weights and their slots are.
  std::string problem = {};  ///< Why it cannot be loaded, if that is known.
};

// The folder of a run's checkpoints: their names, and what they are.
namespace detail::disk {

/// Left by a resume that had to pass over a checkpoint, so that pruning does not count on it.
inline constexpr char const* damage_note = "damaged.txt";

/// A name with two numbers in it.
struct NamePattern {
  std::string_view before;
  std::string_view between;
  std::string_view after;
  std::size_t first_digits;  ///< At least, so that names sort.
  std::size_t second_digits;

  using Numbers = std::pair<std::int64_t, std::int64_t>;

  [[nodiscard]] std::string name(std::int64_t first, std::int64_t second) const {
    auto const padded = [](std::string const& number, std::size_t digits) {
      return std::string(digits - (std::min)(digits, number.size()), '0') + number;
    };
    return concat(before, padded(concat(first), first_digits), between,
                  padded(concat(second), second_digits), after);
  }

  [[nodiscard]] std::optional<Numbers> match(std::string const& text) const {
    std::size_t const middle = text.find(between, before.size());
    if (middle == std::string::npos) return {};
    Numbers found{-1, -1};
    char const* const end = text.data() + text.size();
    std::from_chars(text.data() + before.size(), end, found.first);
    std::from_chars(text.data() + middle + between.size(), end, found.second);
    bool const sane = found.first >= 0 && found.second >= 0 && found.second < INT64_MAX;
    return sane && name(found.first, found.second) == text ? std::optional(found) : std::nullopt;
  }
};

// Saves are numbered, because a run that goes back to an earlier step has to resume from there.
inline constexpr NamePattern checkpoint_names{"step-", "-save-", "", 8, 1};
inline constexpr NamePattern shard_names{"rank-", "-of-", ".safetensors", 5, 5};
// Only in the hidden folder of a save in the background.
inline constexpr NamePattern receipt_names{"rank-", "-of-", ".receipt", 5, 5};

inline bool is_own_file(std::string const& name) {
  return name == manifest_name || name == damage_note || shard_names.match(name) ||
         receipt_names.match(name);
}

/// The note only guides pruning, so a folder that cannot be written does without.
inline bool note_damage(Path const& checkpoint, std::string const& cause) {
  try {
    File::create(checkpoint / damage_note).write(0, bytes_of(cause + '\n'));
    return true;
  } catch (std::system_error const&) {
    return false;
  }
}

/// The checkpoints in a folder, the last saved first. Adds a note for each thing that only has the
/// name of one.
inline std::vector<Path> find_checkpoints(Path const& folder, std::vector<std::string>& notes) {
  std::set<std::tuple<std::int64_t, std::int64_t, std::string>, std::greater<>> found;
  for (std::string const& name : names_in(folder)) {
    auto const numbers = checkpoint_names.match(name);
    if (!numbers) continue;
    if (std::error_code error; !std::filesystem::is_directory(folder / name, error)) {
      // Any other error may hide a good checkpoint.
      if (error && error != std::errc::too_many_symbolic_link_levels &&
          error != std::errc::no_such_file_or_directory)
        fail_to("inspect", folder / name, error.value());
      notes.push_back(concat(quote(folder / name),
                             " is passed over: ", error ? error.message() : "it is no folder"));
      continue;
    }
    // Pruning leaves a folder that has files of the user's.
    std::vector<std::string> const files = names_in(folder / name);
    if (files.empty() || std::ranges::any_of(files, is_own_file))
      found.emplace(numbers->second, numbers->first, name);
  }
  std::vector<Path> paths;
  paths.reserve(found.size());
  for (auto const& [save, step, name] : found) paths.push_back(folder / name);
  return paths;
}

/// Whether an error in reading a checkpoint is its fault, unlike a later format, a lack of
/// permission, memory or descriptors, or an error of the disk or the network, which may pass.
inline bool shows_damage(std::exception const& error) {
  if (auto const* const system = dynamic_cast<std::system_error const*>(&error))
    return system->code() == std::errc::no_such_file_or_directory;
  return dynamic_cast<std::invalid_argument const*>(&error) != nullptr &&
         dynamic_cast<LaterVersion const*>(&error) == nullptr;
}

struct Listed : CheckpointInfo {
  std::string run;                ///< Empty if its manifest cannot be read.
  std::int64_t rising_since = 0;  ///< A climb that may yet be flagged, after the one that was.
  bool spared = false;  ///< It cannot be read here and now, which does not make it damaged.

  [[nodiscard]] bool good() const { return problem.empty() && finite; }
};

inline std::vector<Listed> list_checkpoints(Path const& folder) {
  std::vector<Listed> list;
  std::vector<std::string> strays;
  for (Path const& path : find_checkpoints(folder, strays)) {
    Listed& listed = list.emplace_back();
    listed.path = path;
    if (auto const numbers = checkpoint_names.match(path.filename().string()))
      listed.step = numbers->first;
    try {
      Manifest const manifest = read_manifest(path);
      listed.run = manifest.run;
      listed.diverged_at = manifest.diverged_at();
      listed.rising_since = manifest.rising_since();
      listed.finite = manifest.finite;
      check_shard_sizes(path, manifest);
      if (std::filesystem::exists(path / damage_note))
        listed.problem = concat("a resume found it damaged; see ", quote(path / damage_note));
    } catch (std::exception const& error) {
      listed.problem = reason(error);
      listed.spared = !shows_damage(error);
    }
  }
  return list;
}

/// The last good checkpoint that was saved before `list[index]` and is of a step before `began`, or
/// else the earliest. A climb is dated back when it is seen, and frequent saves outrun that.
inline Listed const* way_back(std::span<Listed const> list, std::size_t index, std::int64_t began) {
  if (began <= 0) return nullptr;
  Listed const* earliest = nullptr;
  for (Listed const& older : list.subspan(index + 1)) {
    if (!older.good()) continue;
    if (older.step < began) return &older;
    if (older.step < (earliest != nullptr ? *earliest : list[index]).step) earliest = &older;
  }
  return earliest;
}

}  // namespace detail::disk
}  // namespace keel

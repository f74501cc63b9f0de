#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/core/shape.hpp>
#include <keel/io/detail/checkpoint/hash.hpp>
#include <keel/io/detail/file/json_file.hpp>
#include <keel/policy/detail/counters.hpp>

// manifest.json, as docs/checkpoint-format.md lays it down.
namespace keel::detail::disk {

inline constexpr char const* manifest_name = "manifest.json";
inline constexpr char const* format_name = "keel-checkpoint";
inline constexpr std::int64_t format_version = 2;
inline constexpr std::int64_t max_block_bytes = 1 << 26;

/// Such a checkpoint is not damaged, so it is neither passed over nor removed.
class LaterVersion : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

struct SavedTensor {
  std::vector<std::string> names;  ///< Shards use the first. The others are tied to it.
  Shape shape;
  std::string precision;  ///< Of the weights that the model saw.
  std::int64_t slots = 0;
  std::int64_t steps = 0;
  std::string rule = {};   ///< What the slots mean, if not what the counter "rule.kind" says.
  Counters settings = {};  ///< As `RunState::settings_of` gives them.
  bool held = false;
  bool average = false;
};

struct SavedShard {
  std::string file;
  std::int64_t bytes = 0;
  std::int64_t head_bytes = 0;
  std::string checksum;  ///< Of the head, which holds the checksums of the rest.
};

struct SavedModel {
  std::vector<SavedTensor> tensors;
  std::vector<SavedShard> shards;
  std::vector<std::string> settings;  ///< In place of the manifest's, where ranks differ.
  Counters scale_histories;
};

struct Manifest {
  std::int64_t version = format_version;
  std::string run;  ///< The same in all checkpoints of one run.
  bool finite = true;
  std::int64_t block_bytes = 1 << 18;
  Counters counters;
  std::vector<std::string> settings;
  std::vector<SavedModel> models;  ///< One, or one for each rank where they differ.

  [[nodiscard]] std::int64_t step() const { return counter("attempts"); }
  [[nodiscard]] std::int64_t diverged_at() const { return counter("diverged_at"); }
  [[nodiscard]] std::int64_t rising_since() const { return counter("rising_since"); }

  /// Whether `diverged_at` is of a rise that has not been flagged. Healthy runs have those too.
  [[nodiscard]] bool only_rising() const {
    return counter("flagged_at") == 0 && rising_since() > 0;
  }

 private:
  [[nodiscard]] std::int64_t counter(std::string_view name) const {
    std::int64_t value = 0;
    ReadFields{counters, "run."}(name, value);
    return value;
  }
};

inline Json to_json(SavedModel const& model) {
  Json tensors = Json::array();
  for (SavedTensor const& tensor : model.tensors) {
    for (std::string const& name : tensor.names) require_utf8(name);
    tensors.push_back({{"names", tensor.names},
                       {"shape", tensor.shape.dims},
                       {"precision", tensor.precision},
                       {"slots", tensor.slots},
                       {"steps", tensor.steps}});
    if (!tensor.rule.empty()) tensors.back()["rule"] = tensor.rule;
    tensors.back()["settings"] = tensor.settings;
    if (tensor.held) tensors.back()["held"] = true;
    if (tensor.average) tensors.back()["average"] = true;
  }
  Json shards = Json::array();
  for (SavedShard const& shard : model.shards) {
    shards.push_back({{"file", shard.file},
                      {"bytes", shard.bytes},
                      {"head_bytes", shard.head_bytes},
                      {"checksum", shard.checksum}});
  }
  Json all = {{"tensors", tensors}, {"shards", shards}};
  if (!model.settings.empty()) all["settings"] = model.settings;
  for (auto const& [key, amax] : model.scale_histories) all["fp8"][require_utf8(key)] = amax;
  return all;
}

inline std::vector<std::string> texts_of(JsonView const& list) {
  std::vector<std::string> texts;
  texts.reserve(list.size());
  for (std::size_t i = 0; i < list.size(); ++i) texts.push_back(list.item(i).text());
  return texts;
}

inline Counters texts_by_name(JsonView const& object) {
  Counters texts;
  for (std::string const& name : object.keys()) texts[name] = object[name].text();
  return texts;
}

inline SavedTensor tensor_from(JsonView const& tensor) {
  SavedTensor saved{texts_of(tensor["names"]),
                    {},
                    tensor["precision"].text(),
                    tensor["slots"].count(),
                    tensor["steps"].count(std::int64_t{1} << 62)};
  tensor["names"].require(!saved.names.empty(), "a list with a name in it");
  if (tensor.has("rule")) saved.rule = tensor["rule"].text();
  if (tensor.has("settings")) saved.settings = texts_by_name(tensor["settings"]);
  saved.held = tensor.has("held") && tensor["held"].boolean();
  saved.average = tensor.has("average") && tensor["average"].boolean();
  JsonView const dims = tensor["shape"];
  for (std::size_t i = 0; i < dims.size(); ++i) saved.shape.dims.push_back(dims.item(i).count());
  return saved;
}

inline SavedModel model_from(JsonView const& model) {
  SavedModel saved;
  std::set<std::string> names;
  JsonView const tensors = model["tensors"];
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (std::string const& name : saved.tensors.emplace_back(tensor_from(tensors.item(i))).names) {
      if (!names.insert(name).second) refuse("the manifest names ", excerpt(name), " twice");
    }
  }
  if (model.has("settings")) saved.settings = texts_of(model["settings"]);
  if (model.has("fp8")) saved.scale_histories = texts_by_name(model["fp8"]);
  JsonView const shards = model["shards"];
  shards.require(shards.size() > 0, "a list with a shard in it");
  for (std::size_t i = 0; i < shards.size(); ++i) {
    JsonView const shard = shards.item(i);
    std::int64_t const bytes = shard["bytes"].count();
    saved.shards.push_back({shard["file"].file_name(), bytes, shard["head_bytes"].count(bytes),
                            shard["checksum"].text()});
  }
  return saved;
}

/// A manifest of any version starts with these 32 bytes, which vouch for all that follow.
inline constexpr std::size_t seal_bytes = 32;

inline std::string seal_of(std::string_view rest) {
  return concat(R"({"checksum": ")", to_hex(hash_of(bytes_of(rest))), "\",");
}

inline std::string manifest_text(Manifest const& manifest) {
  Json all = {{"format", format_name},      {"version", format_version},
              {"finite", manifest.finite},  {"block_bytes", manifest.block_bytes},
              {"counters", Json::object()}, {"settings", manifest.settings},
              {"run", manifest.run}};
  for (auto const& [name, value] : manifest.counters)
    all["counters"][require_utf8(name)] = require_utf8(value);
  for (SavedModel const& model : manifest.models) all["models"].push_back(to_json(model));
  std::string const rest = to_text(all, 1).substr(1) + "\n";
  if (std::cmp_greater(seal_bytes + rest.size(), max_json_bytes))
    refuse("the manifest would have ", rest.size(), " bytes, and the limit is ", max_json_bytes);
  return seal_of(rest) + rest;
}

/// Version 1 has the data's size only among its settings, and took a folder to hold one run.
inline void complete_version_1(Manifest& manifest, Path const& path) {
  constexpr std::string_view size = "Dataset.size = ";
  for (std::string const& line : manifest.settings)
    if (line.starts_with(size)) manifest.counters["data.size"] = line.substr(size.size());
  Path const checkpoint = std::filesystem::absolute(path).lexically_normal().parent_path();
  manifest.run = to_hex(
      hash_of(bytes_of(std::filesystem::weakly_canonical(checkpoint.parent_path()).string())));
}

/// Whether version 1 would have recorded a line of the settings.
inline bool is_in_version_1(std::string_view line) {
  for (std::string_view const start :
       {"set_lr's ", "Options.zero_grads ", "recovery: ", "Probing."})
    if (line.starts_with(start)) return false;
  return !is_digest(line);
}

inline Manifest parse_manifest(Path const& path, std::string_view text) {
  Json const tree = parse_json(path, text);
  JsonView const all(tree, path);
  all["format"].require(all["format"].text() == format_name, format_name);
  std::int64_t const version = all["version"].count();
  std::string const other = concat("has format version ", version, ", but this release of keel ",
                                   "reads only versions 1 to ", format_version);
  bool const known = version >= 1 && version <= format_version;
  if (!text.starts_with(seal_of(text.substr((std::min)(seal_bytes, text.size()))))) {
    refuse(quote(path), " does not match its checksum", known ? "" : ", and " + other);
  }
  if (!known) throw LaterVersion(concat("keel: ", quote(path), " ", other));

  Manifest manifest;
  manifest.finite = all["finite"].boolean();
  manifest.block_bytes = all["block_bytes"].count(max_block_bytes);
  all["block_bytes"].require(manifest.block_bytes > 0 && manifest.block_bytes % 8 == 0,
                             "a positive multiple of 8");
  JsonView const counters = all["counters"];
  manifest.counters = texts_by_name(counters);
  counters["run.attempts"].require(manifest.step() >= 0 && manifest.diverged_at() >= 0,
                                   "at least 0, as must run.diverged_at");
  manifest.settings = texts_of(all["settings"]);
  JsonView const models = all["models"];
  models.require(models.size() > 0, "a list with a model in it");
  for (std::size_t i = 0; i < models.size(); ++i)
    manifest.models.push_back(model_from(models.item(i)));
  manifest.version = version;
  if (version == 1) {
    complete_version_1(manifest, path);
  } else {
    manifest.run = all["run"].text();
    all["run"].require(!manifest.run.empty(), "a name");
  }
  return manifest;
}

inline Manifest read_manifest(Path const& checkpoint) {
  return parse_manifest(checkpoint / manifest_name, read_json_text(checkpoint / manifest_name));
}

/// Opens a shard, if it has the size that the manifest gives.
inline File open_shard(Path const& checkpoint, SavedShard const& shard) {
  File file = File::open(checkpoint / shard.file);
  if (file.size() != shard.bytes)
    refuse(quote(file.path()), " has ", file.size(), " bytes, but was saved with ", shard.bytes);
  return file;
}

inline void check_shard_sizes(Path const& checkpoint, Manifest const& manifest) {
  for (SavedModel const& model : manifest.models) {
    for (SavedShard const& shard : model.shards) open_shard(checkpoint, shard);
  }
}

}  // namespace keel::detail::disk

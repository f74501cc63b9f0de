#pragma once

#include <strings.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <keel/io/detail/file/json_file.hpp>
#include <keel/io/detail/safetensors/layout.hpp>

namespace keel::detail::disk {

/// The name of each tensor's file, by the tensor's name.
using WeightMap = std::map<std::string, std::string, std::less<>>;

/// Reads the text of a model.safetensors.index.json.
inline WeightMap parse_index(Path const& path, std::string_view text) {
  Json const tree = parse_json(path, text);
  JsonView const map = JsonView(tree, path)["weight_map"];
  WeightMap files;
  for (std::string const& name : map.keys()) files[name] = map[name].file_name();
  return files;
}

/// A model as Hugging Face stores it: one safetensors file, or several with an index. A file's
/// header is read when one of its tensors is first asked for.
class SafetensorsSet {
 public:
  /// Takes either of those files, or their folder.
  explicit SafetensorsSet(Path const& given) : path_(locate(given)) {
    if (::strcasecmp(path_.extension().c_str(), ".json") == 0) {
      files_ = parse_index(path_, read_json_text(path_));
      return;
    }
    std::string const file = path_.filename().string();
    for (Entry const& entry : layout_of(file).entries) files_[entry.name] = file;
  }

  [[nodiscard]] Path const& path() const { return path_; }
  [[nodiscard]] WeightMap const& files() const { return files_; }

  /// @pre `files()` has the name.
  [[nodiscard]] Path file_of(std::string const& name) const {
    return path_.parent_path() / files_.at(name);
  }

  [[nodiscard]] Entry const& entry(std::string const& name) {
    Entry const* const found = layout_of(files_.at(name)).find(name);
    if (found == nullptr)
      refuse(quote(path_), " puts ", excerpt(name), " in ", quote(file_of(name)),
             ", which lacks it");
    return *found;
  }

  /// Elements of a tensor whose bytes are floats of `dtype`, from number `first`.
  void read(std::string const& name, std::string_view dtype, std::int64_t first,
            std::span<float> values) {
    Entry const& from = entry(name);
    if (Path const file = file_of(name); !open_ || open_->path() != file)
      open_.emplace(File::open(file));
    std::int64_t const bits = stored_bits(dtype);
    std::int64_t const start = first * bits / 8;
    bytes_.resize(
        static_cast<std::size_t>(ceil_div((first + std::ssize(values)) * bits, 8) - start));
    open_->read(from.position + start, bytes_);
    dtype == "F4" ? decode_fp4(bytes_.data(), static_cast<std::size_t>(first % 2), values)
                  : decode(dtype, bytes_.data(), values);
  }

 private:
  static Path locate(Path const& path) {
    if (!std::filesystem::is_directory(path)) return path;
    for (char const* const name : {"model.safetensors", "model.safetensors.index.json"}) {
      if (std::filesystem::exists(path / name)) return path / name;
    }
    refuse(quote(path), " has neither model.safetensors nor model.safetensors.index.json");
  }

  Layout const& layout_of(std::string const& file) {
    auto const found = layouts_.find(file);
    if (found != layouts_.end()) return found->second;
    return layouts_.try_emplace(file, File::open(path_.parent_path() / file)).first->second;
  }

  Path path_;
  WeightMap files_;
  std::map<std::string, Layout> layouts_;
  std::optional<File> open_;
  std::vector<std::byte> bytes_;
};

}  // namespace keel::detail::disk

#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/file/file.hpp>
#include <keel/io/detail/safetensors/header.hpp>

// Strict JSON, for the files that programs write: manifests and indexes.
namespace keel::detail::disk {

using Json = nlohmann::json;

inline constexpr std::int64_t max_json_bytes = 100'000'000;
inline constexpr std::size_t max_json_depth = 16;

inline std::string read_json_text(Path const& path) {
  File const file = File::open(path);
  if (file.size() > max_json_bytes)
    refuse(quote(path), " has ", file.size(), " bytes, and the limit is ", max_json_bytes);
  return file.text(0, file.size());
}

/// Bytes that are not UTF-8 become U+FFFD.
inline std::string to_text(Json const& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// For text that `to_text` wrote.
inline Json from_text(std::string_view text) { return Json::parse(text); }

/// For a name that has to come back from a file as it was.
inline std::string require_utf8(std::string name) {
  if (from_text(to_text(name)) != name)
    refuse("the name ", to_text(name), " cannot be stored, because it is not UTF-8");
  return name;
}

/// "'a', 'b', 'c', 'd', 'e' and 4 more".
inline std::string some_of(std::vector<std::string> const& names) {
  constexpr std::size_t shown = 5;
  std::string text;
  for (std::size_t i = 0; i < (std::min)(names.size(), shown); ++i)
    text += concat(i > 0 ? ", " : "", excerpt(names[i]));
  return names.size() > shown ? concat(text, " and ", names.size() - shown, " more") : text;
}

/// Refuses bad syntax, deep nesting and repeated keys, before any tree is built.
class JsonCheck final : public Json::json_sax_t {
 public:
  explicit JsonCheck(Path path) : path_(std::move(path)) {}

  bool start_object(std::size_t /*size*/) override {
    if (keys_.size() == max_json_depth)
      refuse(quote(path_), " nests deeper than the limit of ", max_json_depth, " levels");
    keys_.emplace_back();
    return true;
  }
  bool end_object() override {
    keys_.pop_back();
    return true;
  }
  bool key(std::string& text) override {
    if (!keys_.back().insert(text).second)
      refuse(quote(path_), " has the key ", excerpt(text), " twice");
    return true;
  }
  bool parse_error(std::size_t /*position*/, std::string const& /*token*/,
                   Json::exception const& error) override {
    refuse(quote(path_), " is not valid JSON in UTF-8: ", excerpt(error.what()));
  }

  bool start_array(std::size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(std::int64_t /*value*/) override { return true; }
  bool number_unsigned(std::uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, std::string const& /*text*/) override { return true; }
  bool string(std::string& /*text*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }

 private:
  Path path_;
  std::vector<std::set<std::string>> keys_;
};

inline Json parse_json(Path const& path, std::string_view text) {
  // The JSON library would take this for the end, and pass over what follows.
  if (auto const at = text.find('\0'); at != std::string_view::npos)
    refuse(quote(path), " is not valid JSON in UTF-8: it has a zero byte at offset ", at);
  JsonCheck check(path);
  Json::sax_parse(text, &check);
  return from_text(text);
}

/// A value in a parsed file, which says where it is when it is not what was asked for.
class JsonView {
 public:
  JsonView(Json const& value, Path const& file, std::string place = {})
      : value_(&value), file_(&file), place_(std::move(place)) {}

  [[nodiscard]] JsonView operator[](std::string const& key) const {
    require(value_->is_object(), "an object");
    auto const found = value_->find(key);
    if (found == value_->end()) refuse(where(), " has no ", excerpt(key));
    return {*found, *file_, concat(place_, "/", key)};
  }

  [[nodiscard]] bool has(std::string const& key) const { return value_->contains(key); }

  [[nodiscard]] std::vector<std::string> keys() const {
    require(value_->is_object(), "an object");
    std::vector<std::string> keys;
    for (auto at = value_->begin(); at != value_->end(); ++at) keys.push_back(at.key());
    return keys;
  }

  [[nodiscard]] std::size_t size() const {
    require(value_->is_array(), "a list");
    return value_->size();
  }

  /// @pre `index < size()`.
  [[nodiscard]] JsonView item(std::size_t index) const {
    return {(*value_)[index], *file_, concat(place_, "/", index)};
  }

  [[nodiscard]] std::string const& text() const {
    require(value_->is_string(), "a string");
    return value_->get_ref<std::string const&>();
  }

  [[nodiscard]] std::string const& file_name() const {
    require(stays_inside(text()), "the name of a file inside the same folder");
    return text();
  }

  [[nodiscard]] bool boolean() const {
    require(value_->is_boolean(), "true or false");
    return value_->get<bool>();
  }

  [[nodiscard]] std::int64_t count(
      std::int64_t most = (std::numeric_limits<std::int64_t>::max)()) const {
    if (!value_->is_number_unsigned() || std::cmp_greater(value_->get<std::uint64_t>(), most))
      require(false, concat("a whole number from 0 to ", most));
    return value_->get<std::int64_t>();
  }

  void require(bool holds, std::string_view wanted) const {
    if (holds) return;
    refuse(where(), " must be ", wanted, ", but is ",
           value_->is_structured() ? concat("an ", value_->type_name(), " of ", value_->size())
                                   : excerpt(value_->is_string() ? text() : to_text(*value_)));
  }

 private:
  [[nodiscard]] std::string where() const {
    return place_.empty() ? quote(*file_) : concat(excerpt(place_), " in ", quote(*file_));
  }

  Json const* value_;
  Path const* file_;
  std::string place_;
};

}  // namespace keel::detail::disk

#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/file/loose_text.hpp>

namespace keel::detail {

inline constexpr std::size_t max_settings_bytes = std::size_t{1} << 20;
inline constexpr std::size_t max_settings_depth = 32;
inline constexpr std::size_t max_settings_values = 20'000;

/// Parses a settings file into a tree. The first value that is past a limit ends the parse.
class LooseJson {
 public:
  JsonNode root;
  std::vector<std::string> repeated;  ///< Keys that appear twice. The last counts, as in Python.

  explicit LooseJson(std::string_view bytes) {
    if (bytes.size() > max_settings_bytes) refuse("the file is over the size limit of 1 MiB");
    text_ = to_utf8(std::string(bytes));
    StrictJson const strict(text_);
    if (strict.text().find_first_not_of(' ') == std::string::npos) refuse("the file is empty");
    nlohmann::json::sax_parse(strict.text().begin(), strict.text().end(), this);
  }

  // The events of nlohmann's SAX interface.

  bool null() { return add(Kind::null, {}); }
  bool boolean(bool value) { return add(Kind::literal, value ? "true" : "false"); }
  bool number_integer(std::int64_t value) { return add(Kind::literal, std::to_string(value)); }
  bool number_unsigned(std::uint64_t value) { return add(Kind::literal, std::to_string(value)); }
  // The library's own spelling has the locale's decimal point.
  bool number_float(double value, std::string const& /*spelling*/) {
    return add(Kind::literal, concat(value));
  }
  bool string(std::string& text) { return add(Kind::string, text); }
  static bool binary(nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool start_object(std::size_t /*size*/) { return add(Kind::object, {}); }
  bool start_array(std::size_t /*size*/) { return add(Kind::list, {}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& text) {
    key_ = text;
    return true;
  }

  [[noreturn]] bool parse_error(std::size_t consumed, std::string const& /*token*/,
                                nlohmann::json::exception const& error) const {
    // The library's message has a place of its own, and quotes the rewritten text.
    std::string_view cause = error.what();
    std::size_t const dash = cause.find(" - ");
    cause.remove_prefix(dash != std::string_view::npos ? dash + 3 : cause.find("] ") + 2);
    cause = cause.substr(0, cause.find("; last read"));
    if (consumed > text_.size()) {
      refuse(place_in(text_, text_.size()), ": syntax error (", one_line(cause), ") at the end");
    }
    std::size_t const offset = consumed - 1;
    refuse(place_in(text_, offset), ": syntax error (", one_line(cause), ") in: ", around(offset));
  }

 private:
  using Kind = JsonNode::Kind;

  struct Open {
    JsonNode* node;
    std::map<std::string, std::size_t> places = {};
  };

  bool add(Kind kind, std::string text) {
    if (++values_ > max_settings_values) {
      refuse("the file is over the limit of ", max_settings_values, " values");
    }
    JsonNode& node = open_.empty() ? root : next_member(open_.back());
    node = {kind, key_, std::move(text), {}};
    if (kind != Kind::object && kind != Kind::list) return true;
    if (open_.size() == max_settings_depth) {
      refuse("the nesting is deeper than the limit of ", max_settings_depth, " levels");
    }
    open_.push_back({&node});
    return true;
  }

  JsonNode& next_member(Open& parent) {
    std::vector<JsonNode>& members = parent.node->members;
    if (parent.node->kind == Kind::list) key_ = concat("[", members.size(), "]");
    auto const [place, fresh] = parent.places.try_emplace(key_, members.size());
    if (fresh) return members.emplace_back();
    std::string path;
    for (std::size_t i = 1; i < open_.size(); ++i) path += one_line(open_[i].node->key) + '.';
    repeated.push_back(path + one_line(key_));
    return members[place->second];
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  /// The part of a line that holds a byte.
  [[nodiscard]] std::string around(std::size_t offset) const {
    std::size_t first = offset;
    while (first > 0 && text_[first - 1] != '\n' && text_[first - 1] != '\r' &&
           (offset - first < 50 || continues_character(text_[first]))) {
      --first;
    }
    std::string_view line = std::string_view(text_).substr(first);
    line = line.substr(0, line.find_first_of("\r\n"));
    return one_line(line.substr(least(line.find_first_not_of(" \t"), line.size())));
  }

  std::string text_;
  std::string key_;
  std::vector<Open> open_;
  std::size_t values_ = 0;
};

}  // namespace keel::detail

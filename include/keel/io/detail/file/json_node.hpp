#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <keel/core/detail/error.hpp>

namespace keel::detail {

constexpr bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

/// UTF-8 text, fit for one line of a message: no control characters, and cut between characters.
inline std::string one_line(std::string_view text) {
  std::string line;
  for (char const c : text) {
    if (line.size() >= 80 && !continues_character(c)) return line + "...";
    line += static_cast<unsigned char>(c) < ' ' || c == '\x7f' ? '?' : c;
  }
  return line;
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

/// A value in a settings file. Scalars are kept as text, so that quotes around them do not matter.
struct JsonNode {
  enum class Kind : std::uint8_t { null, literal, string, list, object };

  Kind kind = Kind::null;
  std::string key;  ///< In its object; "[0]", "[1]" and so on in a list.
  std::string text;
  std::vector<JsonNode> members;

  [[nodiscard]] JsonNode const* member(std::string_view name) const {
    for (JsonNode const& node : members) {
      if (node.key == name) return &node;
    }
    return nullptr;
  }

  /// In lower case, and without the spaces around it.
  [[nodiscard]] std::string word() const {
    std::size_t const first = text.find_first_not_of(' ');
    if (first == std::string::npos) return {};
    return lower_case(text.substr(first, text.find_last_not_of(' ') + 1 - first));
  }

  [[nodiscard]] std::optional<double> number() const {
    std::string const digits = word();
    char const* const last = digits.data() + digits.size();
    double value = 0;
    auto const [end, error] = std::from_chars(digits.data(), last, value);
    if (error != std::errc{} || end != last || !is_finite(value)) return std::nullopt;
    return value;
  }

  [[nodiscard]] std::optional<bool> flag() const {
    std::string const said = word();
    if (said == "true" || said == "yes" || said == "on" || said == "1") return true;
    if (said == "false" || said == "no" || said == "off" || said == "0") return false;
    return std::nullopt;
  }

  /// For a message.
  [[nodiscard]] std::string shown() const {
    if (kind == Kind::null) return "null";
    if (kind == Kind::object) return "an object";
    if (kind == Kind::list) return concat("a list of ", members.size());
    return kind == Kind::string ? concat("\"", one_line(text), "\"") : one_line(text);
  }
};

}  // namespace keel::detail

#pragma once

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>

#include <keel/io/detail/file/json_node.hpp>

// From a settings file as people save it to strict JSON.
namespace keel::detail {

/// Takes UTF-8, or UTF-16 with a byte-order mark. What is not a character becomes U+FFFD.
inline std::string to_utf8(std::string bytes) {
  bool const wide = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  auto* const converter = ::iconv_open("UTF-8", wide ? "UTF-16" : "UTF-8");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw std::system_error(errno, std::generic_category(), "keel: cannot decode text");
  }
  struct Closer {
    iconv_t converter;
    ~Closer() { ::iconv_close(converter); }
  } const closer{converter};

  std::string text(3 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t left = bytes.size();
  std::size_t room = text.size();
  while (::iconv(converter, &in, &left, &out, &room) == SIZE_MAX) {
    std::size_t const skipped = std::min<std::size_t>(wide ? 2 : 1, left);
    in += skipped;
    left -= skipped;
    out = std::copy_n("\xef\xbf\xbd", 3, out);
    room -= 3;
  }
  text.resize(text.size() - room);
  return text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

/// "line L, column C" of a byte, counted from 1 and in characters.
inline std::string place_in(std::string_view text, std::size_t offset) {
  std::size_t line = 1;
  std::size_t column = 1;
  for (std::size_t i = 0; i < offset && i < text.size(); ++i) {
    bool const ends = text[i] == '\n' || (text[i] == '\r' && text.substr(i + 1, 1) != "\n");
    line += ends ? 1 : 0;
    column = ends ? 1 : column + (continues_character(text[i]) ? 0 : 1);
  }
  return concat("line ", line, ", column ", column);
}

/// Rewrites comments, trailing commas, no-break spaces, and Python's quotes and constants. Every
/// byte keeps its place, so a position in the result is one in the file.
class StrictJson {
 public:
  explicit StrictJson(std::string_view loose) : loose_(loose), text_(loose) {
    for (std::size_t at = 0; at < loose_.size();) {
      std::size_t const blank = blank_length(at);
      text_.replace(at, blank, blank, ' ');
      at += blank > 0 ? blank : rewrite_token(at);
    }
  }

  [[nodiscard]] std::string const& text() const { return text_; }

 private:
  [[nodiscard]] std::size_t blank_length(std::size_t at) const {
    std::string_view const rest = loose_.substr(at);
    char const c = rest[0];
    if (c == ' ' || c == '\t' || c == '\n' || c == '\r') return 1;
    if (rest.starts_with("\xc2\xa0")) return 2;
    if (c == '#' || rest.starts_with("//"))
      return (std::min)(rest.find_first_of("\r\n"), rest.size());
    if (!rest.starts_with("/*")) return 0;
    std::size_t const end = rest.find("*/", 2);
    if (end == std::string_view::npos) refuse(place_in(loose_, at), ": this comment never ends");
    return end + 2;
  }

  /// Returns the bytes that it has dealt with.
  std::size_t rewrite_token(std::size_t at) {
    char const c = loose_[at];
    // The JSON library would take this for the end, and pass over what follows.
    if (c == '\0') refuse(place_in(loose_, at), ": a zero byte; save the file as UTF-8");
    if ((c == '}' || c == ']') && comma_ != 0) text_[comma_] = ' ';
    comma_ = c == ',' && last_ != '{' && last_ != '[' && last_ != ',' ? at : 0;
    last_ = c;
    if (c == '"' || c == '\'') return rewrite_string(at);
    std::string_view const rest = loose_.substr(at);
    if (rest.starts_with("True")) text_[at] = 't';
    if (rest.starts_with("False")) text_[at] = 'f';
    if (rest.starts_with("None")) text_.replace(at, 4, "null");
    return 1;
  }

  std::size_t rewrite_string(std::size_t first) {
    char const quote = loose_[first];
    text_[first] = '"';
    for (std::size_t at = first + 1; at < loose_.size(); ++at) {
      if (loose_[at] == quote) {
        text_[at] = '"';
        return at + 1 - first;
      }
      if (loose_[at] == '"') text_[at] = '\'';  // There is no room to escape it.
      if (loose_[at] == '\\') ++at;
    }
    return loose_.size() - first;
  }

  std::string_view loose_;
  std::string text_;
  std::size_t comma_ = 0;  ///< Where the last token is, if it is a comma that may be dropped.
  char last_ = '{';
};

}  // namespace keel::detail

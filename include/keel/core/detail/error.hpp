#pragma once

#include <charconv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include <keel/core/detail/bits.hpp>

namespace keel::detail {

/// One piece of a message. It is a view, and formatting is compiled once, so a check costs its
/// caller little to run or to build.
class Part {
 public:
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is kept too.
  Part(std::string_view text) : value_{.text = text.data()}, size_(std::ssize(text)) {}
  Part(std::string const& text) : Part(std::string_view(text)) {}
  Part(char const* text) : value_{.text = text}, size_(terminated) {}
  template <std::integral Integer>
  Part(Integer value) : value_{.whole = static_cast<std::int64_t>(value)}, size_(integer) {}
  Part(float value) : value_{.real = value}, size_(single) {}
  Part(double value) : value_{.real = value}, size_(real) {}
  Part(void const* value)
      : value_{.whole = reinterpret_cast<std::intptr_t>(value)}, size_(address) {}

  /// Numbers get the shortest digits that identify them, whatever the locale.
  void append_to(std::string& text) const {
    if (size_ >= terminated) {
      text += size_ == terminated ? value_.text
                                  : std::string_view(value_.text, static_cast<std::size_t>(size_));
      return;
    }
    char digits[32];
    char* const last = digits + sizeof digits;
    if (size_ == integer || size_ == address) {
      if (size_ == address) text += "0x";
      text.append(digits,
                  std::to_chars(digits, last, value_.whole, size_ == address ? 16 : 10).ptr);
    } else if (is_nan(value_.real)) {
      text += "nan";  // Its sign means nothing.
    } else if (size_ == single) {
      text.append(digits, std::to_chars(digits, last, static_cast<float>(value_.real)).ptr);
    } else {
      text.append(digits, std::to_chars(digits, last, value_.real).ptr);
    }
  }

 private:
  enum : std::int8_t { terminated = -1, integer = -2, single = -3, real = -4, address = -5 };

  union {
    char const* text;
    std::int64_t whole;
    double real;
  } value_;
  std::ptrdiff_t size_;  ///< Of a text, or below 0 the kind of value.
};

template <class T>
concept Printable = std::convertible_to<T const&, Part>;

[[gnu::cold, gnu::noinline]] inline std::string join(std::initializer_list<Part> parts) {
  std::string text;
  for (Part const& part : parts) part.append_to(text);
  return text;
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_invalid(
    std::initializer_list<Part> parts) {
  throw std::invalid_argument("keel: " + join(parts));
}

template <Printable... Parts>
std::string concat(Parts const&... parts) {
  return join({parts...});
}

/// Refuses bad input. The message names what is at fault and its value.
template <Printable... Parts>
[[noreturn, gnu::cold]] void refuse(Parts const&... parts) {
  throw_invalid({parts...});
}

/// Refuses a setting that is not finite or for which `holds` is false.
inline void check_setting(std::string_view name, double value, bool holds, std::string_view rule) {
  if (!is_finite(value) || !holds) refuse(name, " must be ", rule, ", but is ", value);
}

constexpr void check_at_least(std::string_view name, std::int64_t value, std::int64_t minimum) {
  if (value < minimum) refuse(name, " must be at least ", minimum, ", but is ", value);
}

}  // namespace keel::detail

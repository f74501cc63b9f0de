#pragma once

#include <array>
#include <charconv>
#include <concepts>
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
  Part(std::string_view text) : text_(text) {}
  Part(std::string const& text) : text_(text) {}
  Part(char const* text) : text_(text) {}
  template <std::integral Integer>
  Part(Integer value) : kind_(Kind::integer), integer_(static_cast<std::int64_t>(value)) {}
  Part(float value) : kind_(Kind::single), real_(value) {}
  Part(double value) : kind_(Kind::real), real_(value) {}
  Part(void const* value)
      : kind_(Kind::address), integer_(reinterpret_cast<std::intptr_t>(value)) {}

  /// Numbers get the shortest digits that identify them, whatever the locale.
  void append_to(std::string& text) const {
    std::array<char, 32> digits{};
    char* const first = digits.data();
    char* const last = first + digits.size();
    if (is_nan(real_)) {
      text += "nan";  // Its sign means nothing.
      return;
    }
    switch (kind_) {
      case Kind::text:
        text += text_;
        break;
      case Kind::integer:
        text.append(first, std::to_chars(first, last, integer_).ptr);
        break;
      case Kind::single:
        text.append(first, std::to_chars(first, last, static_cast<float>(real_)).ptr);
        break;
      case Kind::real:
        text.append(first, std::to_chars(first, last, real_).ptr);
        break;
      case Kind::address:
        text.append("0x").append(first, std::to_chars(first, last, integer_, 16).ptr);
        break;
    }
  }

 private:
  enum class Kind : std::uint8_t { text, integer, single, real, address };

  Kind kind_ = Kind::text;
  std::string_view text_;
  std::int64_t integer_ = 0;
  double real_ = 0;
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

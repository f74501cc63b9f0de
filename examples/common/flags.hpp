#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <keel/policy/sharding.hpp>

#include "input.hpp"

namespace examples {

/// Command-line flags, as `--name value` or `--name=value`. Each is taken once, and `finish`
/// refuses the rest.
class Flags {
 public:
  Flags(int argc, char** argv) {
    for (int i = 1; i < argc; ++i) {
      std::string const word = argv[i];
      std::size_t const equals = word.starts_with("--") ? word.find('=') : std::string::npos;
      words_.push_back(word.substr(0, equals));
      if (equals != std::string::npos) words_.push_back(word.substr(equals + 1));
    }
  }

  /// Looks without taking.
  [[nodiscard]] bool has(std::string const& name) const {
    return std::ranges::find(words_, name) != words_.end();
  }

  bool present(std::string const& name) { return std::erase(words_, name) > 0; }

  /// The last value given, if any.
  std::optional<std::string> text(std::string const& name) {
    std::optional<std::string> value;
    for (auto at = std::ranges::find(words_, name); at != words_.end();
         at = std::ranges::find(words_, name)) {
      if (at + 1 == words_.end() || at[1].starts_with("--"))
        throw std::runtime_error(name + " needs a value");
      value = at[1];
      words_.erase(at, at + 2);
    }
    return value;
  }

  int integer(std::string const& name, int usual, int lowest, int highest = 1 << 30) {
    auto const value = text(name);
    return value ? parse_int(name, *value, lowest, highest) : usual;
  }

  double real(std::string const& name, double usual) {
    auto const value = text(name);
    if (!value) return usual;
    char const* const last = value->data() + value->size();
    auto const [end, error] = std::from_chars(value->data(), last, usual);
    if (error != std::errc{} || end != last)
      throw std::runtime_error(name + " must be a number, but is '" + *value + "'");
    return usual;
  }

  /// The first choice is the default.
  std::string choice(std::string const& name, std::initializer_list<std::string_view> choices) {
    std::string value = text(name).value_or(std::string(*choices.begin()));
    if (std::ranges::find(choices, value) != choices.end()) return value;
    std::string list;
    for (std::string_view const option : choices)
      list.append(list.empty() ? "" : "|").append(option);
    throw std::runtime_error(name + " must be " + list + ", but is '" + value + "'");
  }

  void finish() const {
    if (!words_.empty())
      throw std::runtime_error("unknown argument '" + words_[0] + "'; see --help");
  }

 private:
  std::vector<std::string> words_;
};

/// Takes --zero, --reduction and --offload.
inline keel::Sharding sharding_options(Flags& flags) {
  bool const ordered = flags.choice("--reduction", {"ordered", "plain"}) == "ordered";
  return {.stage = flags.integer("--zero", 0, 0, 3),
          .reduction = ordered ? keel::Reduction::ordered : keel::Reduction::plain,
          .offload = flags.present("--offload")};
}

}  // namespace examples

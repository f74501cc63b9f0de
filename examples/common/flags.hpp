#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>

#include <keel/policy/sharding.hpp>

namespace examples {

struct Flag {
  char const* name;
  char const* value;  ///< What --help calls it, or the choices as "a|b". Empty for a switch.
  char const* help;
};

/// A parsed command line. The last of a repeated flag counts. CLI11 is slow to compile, so only
/// flags.cpp sees it.
class Flags {
 public:
  std::optional<std::string> help;  ///< Set by --help, and then nothing else is read.

  Flags(int argc, char** argv, char const* summary,
        std::initializer_list<std::span<Flag const>> tables);

  [[nodiscard]] bool has(std::string const& name) const { return text(name).has_value(); }
  [[nodiscard]] std::optional<std::string> text(std::string const& name) const;
  [[nodiscard]] int integer(std::string const& name, int usual, int lowest,
                            int highest = 1 << 30) const;
  [[nodiscard]] double real(std::string const& name, double usual) const;
  /// The first choice is the default.
  [[nodiscard]] std::string choice(std::string const& name) const;

 private:
  std::map<std::string, std::string> choices_;
  std::map<std::string, std::optional<std::string>> values_;
};

inline constexpr Flag sharding_flags[] = {
    {"--zero", "0|1|2|3", "ZeRO stage (0)"},
    {"--reduction", "ordered|plain", "with ordered, the digest depends on neither ranks nor stage"},
    {"--offload", "", "keep optimizer state on the host (CUDA)"}};

inline keel::Sharding sharding_options(Flags const& flags) {
  bool const ordered = flags.choice("--reduction") == "ordered";
  return {.stage = flags.integer("--zero", 0, 0, 3),
          .reduction = ordered ? keel::Reduction::ordered : keel::Reduction::plain,
          .offload = flags.has("--offload")};
}

}  // namespace examples

#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include <keel/core/detail/error.hpp>

namespace keel {

/// One of a policy's settings, as in `{"window", window}`.
struct NamedSetting {
  char const* name;
  detail::Part value;  ///< A number or text. Text is borrowed.
};

/// The text for a policy's `describe()`: a line `type.name = value` for each setting, with digits
/// that tell any two numbers apart. Ranks and checkpoints name the line that differs.
inline std::string describe_settings(std::string_view type,
                                     std::initializer_list<NamedSetting> settings) {
  std::string text;
  for (auto const& [name, value] : settings)
    text += detail::join({type, ".", name, " = ", value, "\n"});
  return text;
}

}  // namespace keel

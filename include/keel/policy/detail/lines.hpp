#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include <keel/core/detail/error.hpp>

// Settings as lines of text, so that ranks and checkpoints can name the one that differs.
namespace keel::detail {

inline std::string lines(std::string_view type,
                         std::initializer_list<std::pair<char const*, Part>> settings) {
  std::string text;
  for (auto const& [name, value] : settings) text += join({type, ".", name, " = ", value, "\n"});
  return text;
}

/// What a policy's kind is called: its optional `name()`, or else the compiler's name for its type.
template <std::copyable P>
std::string kind_name(P const& policy) {
  if constexpr (requires { policy.name(); }) {
    return std::string(policy.name());
  } else {
    return typeid(P).name();
  }
}

/// A policy may say what it holds in `describe()`. Otherwise only its kind is compared.
template <std::copyable P>
std::string describe(P const& policy) {
  if constexpr (requires { policy.describe(); }) {
    std::string const text(policy.describe());
    return text.ends_with('\n') ? text : text + '\n';
  } else {
    return concat("the policy ", kind_name(policy), "\n");
  }
}

}  // namespace keel::detail

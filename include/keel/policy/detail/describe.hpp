#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <typeinfo>

#include <keel/policy/settings.hpp>

// The optional members that any policy may have. One that is not const is called on a copy.
namespace keel::detail {

template <std::destructible P>
constexpr void validate(P const& policy) {
  if constexpr (requires { policy.validate(); }) {
    policy.validate();
  } else if constexpr (requires(P copy) { copy.validate(); }) {
    P copy = policy;
    copy.validate();
  }
}

/// What a policy's kind is called: its `name()`, or else the compiler's name for its type.
template <std::copy_constructible P>
std::string kind_name([[maybe_unused]] P policy) {
  if constexpr (requires { std::string(policy.name()); }) {
    return std::string(policy.name());
  } else {
    return typeid(P).name();
  }
}

/// A policy may say what it holds in `describe()`. Otherwise only its kind is compared.
template <std::copy_constructible P>
std::string describe(P policy) {
  if constexpr (requires { std::string(policy.describe()); }) {
    std::string const text(policy.describe());
    return text.ends_with('\n') ? text : text + '\n';
  } else {
    return concat("the policy ", kind_name(policy), "\n");
  }
}

}  // namespace keel::detail

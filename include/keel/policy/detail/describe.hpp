#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>

#include <keel/policy/detail/settings_digest.hpp>
#include <keel/policy/settings.hpp>

// The optional members that any policy may have. One that is not const is called on a copy.
namespace keel::detail {

template <class>
inline constexpr bool never = false;

/// Whether `&P::member` names a function. One that cannot be called as documented is an error.
template <class Pointer>
concept NamesFunction = std::is_member_function_pointer_v<Pointer> ||
                        std::is_function_v<std::remove_pointer_t<Pointer>>;

template <std::destructible P>
constexpr void validate(P const& policy) {
  constexpr bool is_const = requires { policy.validate(); };
  if constexpr (is_const || requires(P copy) { copy.validate(); }) {
    std::conditional_t<is_const, P const&, P> own = policy;
    if constexpr (std::same_as<decltype(own.validate()), bool>) {
      if (!own.validate()) refuse("validate() returned false for ", typeid(P).name());
    } else {
      own.validate();
    }
  } else {
    static_assert(
        !requires {
          { &P::validate } -> NamesFunction;
        }, "keel: a policy's `validate` must take no argument.");
  }
}

// NOLINTBEGIN(performance-unnecessary-value-param): a copy lets members that are not const run.

/// What a policy's kind is called: its `name()`, or else the compiler's name for its type.
template <std::copy_constructible P>
std::string kind_name([[maybe_unused]] P policy) {
  if constexpr (requires { std::string(policy.name()); }) {
    return std::string(policy.name());
  } else {
    static_assert(
        !requires {
          { &P::name } -> NamesFunction;
        }, "keel: a policy's `name` must take no argument and return text.");
    return typeid(P).name();
  }
}

/// A policy may say what it holds in `describe()`. Otherwise it has its kind and a digest.
template <std::copy_constructible P>
std::string describe(P policy) {
  if constexpr (requires { std::string(policy.describe()); }) {
    std::string const text(policy.describe());
    return text.ends_with('\n') ? text : text + '\n';
  } else {
    static_assert(
        !requires {
          { &P::describe } -> NamesFunction;
        }, "keel: a policy's `describe` must take no argument and return text.");
    std::string text = concat("the policy ", kind_name(policy), "\n");
    if constexpr (!std::is_empty_v<P>)
      text +=
          concat(digest_words, kind_name(policy), "'s settings = ", settings_digest(policy), "\n");
    return text;
  }
}

// NOLINTEND(performance-unnecessary-value-param)

/// Calls `visit` with each line of a description.
template <std::invocable<std::string_view> Visit>
void for_each_line(std::string_view text, Visit visit) {
  while (!text.empty()) {
    std::string_view const line = text.substr(0, text.find('\n'));
    text.remove_prefix(least(line.size() + 1, text.size()));
    visit(line);
  }
}

inline std::string with_prefix(std::string_view prefix, std::string_view text) {
  std::string lines;
  for_each_line(text, [&](std::string_view line) { lines += concat(prefix, line, "\n"); });
  return lines;
}

inline bool is_digest(std::string_view line) {
  return line.find(digest_words) != std::string_view::npos;
}

/// Ranks may differ in what a policy does not describe, such as a number of their own.
inline std::string without_digests(std::string_view text) {
  std::string lines;
  for_each_line(text, [&](std::string_view line) {
    if (!is_digest(line)) lines += concat(line, "\n");
  });
  return lines;
}

}  // namespace keel::detail

#pragma once

#include <charconv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <keel/policy/detail/describe.hpp>
#include <keel/policy/facts.hpp>

namespace keel::detail {

/// A run's small state as text, by name: "scale.clean_steps" is "17". Checkpoints store it, so a
/// name keeps its meaning for good.
using Counters = std::map<std::string, std::string, std::less<>>;

template <class T>
concept Counter = std::same_as<T, double> || std::same_as<T, std::int64_t>;

/// Refuses a saved count that further steps could overflow.
inline void check_counter(std::string_view what, std::int64_t count) {
  if (count < 0 || count > std::int64_t{1} << 62)
    refuse(what, " was saved as ", count, ", which is not between 0 and 2^62");
}

/// The `FieldVisitor` that writes fields under a prefix, with digits that read back exactly.
struct WriteFields {
  Counters& counters;
  std::string prefix;

  template <Counter T>
  void operator()(std::string_view name, T const& value) const {
    counters[concat(prefix, name)] = concat(value);
  }
};

/// The one that reads them back. A field that is absent keeps its value.
struct ReadFields {
  Counters const& counters;
  std::string prefix;

  template <Counter T>
  void operator()(std::string_view name, T& value) const {
    auto const found = counters.find(concat(prefix, name));
    if (found == counters.end()) return;
    std::string const& text = found->second;
    auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size()) {
      refuse("the counter '", found->first, "' is '", text.substr(0, 40), "', which is not ",
             std::same_as<T, double> ? "a number" : "a whole number");
    }
  }
};

/// Passes a visitor on with a longer prefix, for a state inside another.
template <FieldVisitor F>
auto within(std::string prefix, F& field) {
  return [prefix = std::move(prefix), &field]<Counter T>(std::string_view name, T& value) {
    field(concat(prefix, name), value);
  };
}

/// Visits a state's fields, or if it names none, its bytes as words.
template <class State, FieldVisitor F>
  requires std::is_trivially_copyable_v<State>
void visit_fields(State& state, F&& field) {
  if constexpr (requires { state.fields(field); }) {
    state.fields(field);
  } else if constexpr (!std::is_empty_v<State>) {
    static_assert(
        !requires {
          { &State::fields } -> NamesFunction;
        }, "keel: a State's `fields` must take any keel::FieldVisitor.");
    auto const bytes = std::as_writable_bytes(std::span(&state, 1));
    for (std::size_t at = 0; at < bytes.size(); at += 8) {
      auto const size = least<std::size_t>(8, bytes.size() - at);
      std::int64_t word = 0;
      __builtin_memcpy(&word, &bytes[at], size);
      field(concat("word", at / 8, "of", bytes.size()), word);
      __builtin_memcpy(&bytes[at], &word, size);
    }
  }
}

}  // namespace keel::detail

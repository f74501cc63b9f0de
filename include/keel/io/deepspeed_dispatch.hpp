#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <type_traits>
#include <variant>

#include <keel/io/deepspeed_config.hpp>
#include <keel/train/engine.hpp>

// From a config's precision and rule, which are run-time values, to the engine's type.
namespace keel {

/// An update rule that a config can name.
template <class R>
concept DeepSpeedRule = std::same_as<R, AdamW> || std::same_as<R, Adam> || std::same_as<R, Sgd> ||
                        std::same_as<R, Lion>;

/// A config whose precision and rule have become types. It borrows the config.
template <Element T, DeepSpeedRule Rule>
struct DeepSpeedChoice {
  using element_type = T;
  using rule_type = Rule;
  /// What `engine` returns.
  template <Backend B, class... More>
  using engine_type = Engine<B, T, Rule, AnyScale, AnySchedule, AnyClip, More...>;

  DeepSpeedConfig const& config;
  Rule rule;

  /// Collective. Builds the engine, and throws as its constructor does. `more` is what a config
  /// does not give: a communicator, a detector, `Options`, groups.
  template <Backend B, std::copyable... More>
  [[nodiscard]] engine_type<B, More...> engine(B backend, Parameters<T> const& params,
                                               More const&... more) const {
    return {backend,     params,          rule,         config.scale, config.schedule,
            config.clip, config.sharding, config.batch, more...};
  }

  /// What that engine would allocate on one rank; see `engine_memory`.
  template <std::copyable... More>
  [[nodiscard]] EngineMemory memory(Parameters<T> const& params, int world, int rank,
                                    More const&... more) const {
    return engine_memory(params, world, rank, rule, config.scale, config.schedule, config.clip,
                         config.sharding, more...);
  }
};

namespace detail::deepspeed {

template <class C>
concept Choice = Element<C> || DeepSpeedRule<C>;

inline char const* rule_name(decltype(DeepSpeedConfig::rule) const& rule) {
  constexpr char const* names[] = {"AdamW", "Adam with L2 decay", "SGD", "Lion"};
  return names[rule.index()];
}

template <Choice C>
std::string choice_name() {
  if constexpr (Element<C>) {
    return name_of(dtype_of<C>);
  } else {
    return rule_name(C{});
  }
}

/// Calls `run` if `T` and `Rule` are an element type and a rule, and the config's.
template <Choice T, Choice Rule, std::move_constructible Run>
bool try_pair(DeepSpeedConfig const& config, Run& run) {
  if constexpr (Element<T> && DeepSpeedRule<Rule>) {
    static_assert(std::invocable<Run&, DeepSpeedChoice<T, Rule>>,
                  "keel: the function must take a DeepSpeedChoice for each listed pair. Give it an "
                  "auto parameter.");
    Rule const* const rule = std::get_if<Rule>(&config.rule);
    if (rule != nullptr && config.precision == dtype_of<T>) {
      run(DeepSpeedChoice<T, Rule>{config, *rule});
      return true;
    }
  }
  return false;
}

template <Choice T, Choice... Rules, std::move_constructible Run>
bool try_rules(DeepSpeedConfig const& config, Run& run) {
  return (try_pair<T, Rules>(config, run) || ...);
}

}  // namespace detail::deepspeed

/// Calls `run` with the `DeepSpeedChoice` for a config. `Choices` are the element types and rules
/// that the program is built for, in any order, and `run` is compiled for each pair of them.
/// @throws std::invalid_argument if the config asks for one that is not among them.
template <detail::deepspeed::Choice... Choices, std::move_constructible Run>
void dispatch_deepspeed(DeepSpeedConfig const& config, Run run) {
  using namespace detail::deepspeed;
  static_assert((Element<Choices> || ...) && (DeepSpeedRule<Choices> || ...),
                "keel: list at least one element type and one update rule, as in "
                "dispatch_deepspeed<keel::half, keel::AdamW>.");
  if ((try_rules<Choices, Choices...>(config, run) || ...)) return;
  std::string const list = ((", " + choice_name<Choices>()) + ...);
  detail::refuse("the config asks for ", rule_name(config.rule), " in ", name_of(config.precision),
                 ", but this program is built only for ", list.substr(2));
}

}  // namespace keel

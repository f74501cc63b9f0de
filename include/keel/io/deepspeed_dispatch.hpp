#pragma once

#include <concepts>
#include <cstddef>
#include <iterator>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include <keel/io/deepspeed_config.hpp>
#include <keel/train/engine.hpp>

// From a config's precision and rule, which are run-time values, to the engine's type.
namespace keel {

/// An update rule that a config can name.
template <class R>
concept DeepSpeedRule = std::same_as<R, AdamW> || std::same_as<R, Adam> || std::same_as<R, Sgd> ||
                        std::same_as<R, Lion> || std::same_as<R, Lamb> ||
                        std::same_as<R, MuonWith<AdamW>> || std::same_as<R, MuonWith<Adam>>;

/// Either type that a config is read into.
template <class C>
concept DeepSpeedConfigType =
    std::same_as<C, DeepSpeedConfig> || std::same_as<C, AnyDeepSpeedConfig>;

/// A config whose precision and rule have become types. It borrows the config.
template <Element T, DeepSpeedRule Rule, DeepSpeedConfigType Config = DeepSpeedConfig>
struct DeepSpeedChoice {
  using element_type = T;
  using rule_type = Rule;
  /// What `engine` returns.
  template <Backend B, class... More>
  using engine_type = Engine<B, T, Rule, AnyScale, AnySchedule, AnyClip, More...>;

  Config const& config;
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

/// The same for Muon. Both functions put its tensors into groups, as `MuonWith::assign` does.
template <Element T, UpdateRule Others, DeepSpeedConfigType Config>
struct DeepSpeedChoice<T, MuonWith<Others>, Config> {
  using element_type = T;
  using rule_type = MuonWith<Others>;
  /// What `engine` returns.
  template <Backend B, class... More>
  using engine_type =
      Engine<B, T, Others, AnyScale, AnySchedule, AnyClip, std::vector<Group<Muon>>, More...>;

  Config const& config;
  MuonWith<Others> rule;

  /// Collective. To `rebind` this engine, pass the new list through `rule.assign` too.
  template <Backend B, std::copyable... More>
  [[nodiscard]] engine_type<B, More...> engine(B backend, Parameters<T> const& params,
                                               More const&... more) const {
    Parameters<T> const assigned = rule.assign(params);
    return for_others().engine(backend, assigned, rule.groups(assigned), more...);
  }

  /// What that engine would allocate on one rank, Muon's scratch included.
  template <std::copyable... More>
  [[nodiscard]] EngineMemory memory(Parameters<T> const& params, int world, int rank,
                                    More const&... more) const {
    Parameters<T> const assigned = rule.assign(params);
    return for_others().memory(assigned, world, rank, rule.groups(assigned), more...);
  }

 private:
  [[nodiscard]] DeepSpeedChoice<T, Others, Config> for_others() const {
    return {config, rule.others};
  }
};

namespace detail::deepspeed {

template <class C>
concept Choice = Element<C> || DeepSpeedRule<C> || std::same_as<C, Muon>;  // Refused by name.

/// A `DeepSpeedConfig`'s rules are the first of these.
inline char const* rule_name(std::size_t index) {
  constexpr char const* names[] = {
      "AdamW",           "Adam with L2 decay",       "SGD", "Lion", "LAMB",
      "Muon with AdamW", "Muon with Adam's L2 decay"};
  static_assert(std::size(names) == std::variant_size_v<decltype(AnyDeepSpeedConfig::rule)>);
  return names[index];
}

template <Choice C>
std::string choice_name() {
  if constexpr (Element<C>) {
    return name_of(dtype_of<C>);
  } else {
    return rule_name(decltype(AnyDeepSpeedConfig::rule)(C{}).index());
  }
}

/// Calls `run` if `T` and `Rule` are an element type and a rule, and the config's.
template <Choice T, Choice Rule, DeepSpeedConfigType Config, std::move_constructible Run>
bool try_pair(Config const& config, Run& run) {
  if constexpr (Element<T> && DeepSpeedRule<Rule>) {
    static_assert(std::convertible_to<Rule, decltype(Config::rule)>,
                  "keel: a DeepSpeedConfig holds neither LAMB nor Muon. Read the config with "
                  "read_any_deepspeed.");
    static_assert(std::invocable<Run&, DeepSpeedChoice<T, Rule, Config>>,
                  "keel: the function must take a DeepSpeedChoice for each listed pair. Give it an "
                  "auto parameter.");
    Rule const* const rule = std::get_if<Rule>(&config.rule);
    if (rule != nullptr && config.precision == dtype_of<T>) {
      run(DeepSpeedChoice<T, Rule, Config>{config, *rule});
      return true;
    }
  }
  return false;
}

template <Choice T, Choice... Rules, DeepSpeedConfigType Config, std::move_constructible Run>
bool try_rules(Config const& config, Run& run) {
  return (try_pair<T, Rules>(config, run) || ...);
}

template <Choice... Choices, DeepSpeedConfigType Config, std::move_constructible Run>
void dispatch(Config const& config, Run& run) {
  static_assert(!(std::same_as<Choices, Muon> || ...),
                "keel: a config's Muon comes with a rule for the other tensors. List "
                "keel::MuonWith<keel::AdamW> in place of keel::Muon.");
  static_assert((Element<Choices> || ...) && (DeepSpeedRule<Choices> || ...),
                "keel: list at least one element type and one update rule, as in "
                "dispatch_deepspeed<keel::half, keel::AdamW>.");
  if ((try_rules<Choices, Choices...>(config, run) || ...)) return;
  std::string const list = ((", " + choice_name<Choices>()) + ...);
  refuse("the config asks for ", rule_name(config.rule.index()), " in ", name_of(config.precision),
         ", but this program is built only for ", list.substr(2));
}

}  // namespace detail::deepspeed

/// Calls `run` with the `DeepSpeedChoice` for a config. `Choices` are the element types and rules
/// that the program is built for, in any order, and `run` is compiled for each pair of them.
/// @throws std::invalid_argument if the config asks for one that is not among them.
template <detail::deepspeed::Choice... Choices, std::move_constructible Run>
void dispatch_deepspeed(DeepSpeedConfig const& config, Run run) {
  detail::deepspeed::dispatch<Choices...>(config, run);
}

/// The same, and `Choices` may have `Lamb`, `MuonWith<AdamW>` and `MuonWith<Adam>`.
template <detail::deepspeed::Choice... Choices, std::same_as<AnyDeepSpeedConfig> Config,
          std::move_constructible Run>
void dispatch_deepspeed(Config const& config, Run run) {
  detail::deepspeed::dispatch<Choices...>(config, run);
}

}  // namespace keel

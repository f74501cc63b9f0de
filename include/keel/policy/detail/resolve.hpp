#pragma once

#include <concepts>
#include <type_traits>
#include <vector>

#include <keel/policy/detail/kinds.hpp>
#include <keel/policy/detail/progress.hpp>
#include <keel/policy/detail/step_settings.hpp>

// From a user's arguments, in any order, to one policy of each kind.
namespace keel::detail {

/// The distinct types of rule, with the optimizer's own first.
template <UpdateRule... Rules>
struct RuleList {
  static constexpr int size = sizeof...(Rules);

  template <class R>
  static constexpr bool contains = (std::same_as<R, Rules> || ...);

  template <UpdateRule R>
  static constexpr int index_of = [] {
    int index = 0;
    static_cast<void>(((!std::same_as<R, Rules> && ++index > 0) && ...));
    return index;
  }();

  /// What the most delicate of them can take.
  KEEL_HD static constexpr double gradient_limit() {
    double limit = 0;
    ((limit = limit == 0 ? max_gradient<Rules>() : least(limit, max_gradient<Rules>())), ...);
    return limit;
  }

  template <UpdateRule R>
  using With = std::conditional_t<contains<R>, RuleList, RuleList<Rules..., R>>;
};

template <class L>
concept RuleTypes = requires { L::gradient_limit(); };

template <class R, class List>
concept RuleAmong = List::template contains<R>;

/// `List` with the rules of the groups among `Ps`.
template <RuleTypes List, class... Ps>
struct AddGroups : std::type_identity<List> {};
template <RuleTypes List, class P, class... Ps>
struct AddGroups<List, P, Ps...> : AddGroups<List, Ps...> {};
template <RuleTypes List, UpdateRule R, class... Ps>
struct AddGroups<List, Group<R>, Ps...> : AddGroups<typename List::template With<R>, Ps...> {};
template <RuleTypes List, UpdateRule R, class... Ps>
struct AddGroups<List, std::vector<Group<R>>, Ps...> : AddGroups<List, Group<R>, Ps...> {};

/// What an update writes besides weights, masters and slots.
struct Outputs {
  bool fp8;
  bool average;
};

/// The policies that kernels are compiled for, and their settings as data.
template <Element W, UpdateRule R, RuleTypes List, StatePolicy St, DecisionSet D, Outputs Writes>
struct StepPolicies {
  using Rule = R;
  using Rules = List;
  using State = St;
  using Decisions = D;

  D decisions{};
  State state{};
  StepSettings settings;

  template <class... Args>
  [[gnu::cold]] explicit StepPolicies(Args const&... args) {
    static_assert(CheckPack<Args...>::value);
    settings.groups.push_back({});
    if (Writes.fp8) settings.fp8.emplace();
    if (Writes.average) settings.average.emplace();
    (take(args), ...);
    if constexpr (count_kind<Kind::rule, Args...> == 0) take(R{});
    complete();
  }

  template <UpdateRule Other>
  static GroupSettings group(std::string_view name, Other const& rule) {
    static_assert(Rules::template contains<Other>,
                  "keel: this Group's rule is not one that the optimizer's type names. Add its "
                  "Group to the template arguments, or let them be deduced.");
    return GroupSettings::of(name, Rules::template index_of<Other>, rule);
  }

 private:
  void take(R const& rule) { settings.groups[0] = group({}, rule); }
  void take(St const& policy) { state = policy; }
  void take(typename D::Detector const& policy) { decisions.detector = policy; }
  void take(Options const& options) { settings.options = options; }

  template <UpdateRule Other>
  void take(Group<Other> const& given) {
    if (given.name.empty()) refuse("a Group has an empty name");
    settings.groups.push_back(group(given.name, given.rule));
  }
  template <UpdateRule Other>
  void take(std::vector<Group<Other>> const& list) {
    for (Group<Other> const& given : list) take(given);
  }

  /// A policy may convert to the one named, as any schedule does to `AnySchedule`. The kinds that
  /// are not a step's are left to its owner.
  template <class P>
  void take(P const& policy) {
    constexpr Kind kind = kind_of<P>();
    if constexpr (kind == Kind::scale && std::convertible_to<P, decltype(D::scale)>) {
      decisions.scale = policy;
    } else if constexpr (kind == Kind::clip && std::convertible_to<P, decltype(D::clip)>) {
      decisions.clip = policy;
    } else if constexpr (kind == Kind::schedule && std::convertible_to<P, decltype(D::schedule)>) {
      decisions.schedule = policy;
    } else if constexpr (kind == Kind::fp8 && Writes.fp8) {
      settings.fp8 = policy;
    } else if constexpr (kind == Kind::average && Writes.average) {
      settings.average = policy;
    } else {
      static_assert(kind == Kind::none || kind > Kind::fp8,
                    "keel: this policy is not one that the optimizer's type names. Add it to the "
                    "template arguments, or let them be deduced.");
    }
  }

  [[gnu::cold]] void complete() {
    auto const check = [&](auto const& policy) {
      validate(policy);
      settings.description += describe(policy);
    };
    check(decisions.scale);
    check(decisions.detector);
    check(decisions.clip);
    check(decisions.schedule);
    check(state);
    if (settings.fp8) check(*settings.fp8);
    if (settings.average) check(*settings.average);
    std::int64_t const budget = settings.options.skip_budget;
    check_at_least("Options.skip_budget", budget, 1);
    settings.description += describe_settings("Options", {{"skip_budget", budget}});
    std::int64_t const forwards = settings.options.forward_passes;
    if (forwards < 1 || forwards > 64)
      refuse("Options.forward_passes must be between 1 and 64, but is ", forwards);
    if (forwards > 1)
      settings.description += describe_settings("Options", {{"forward_passes", forwards}});
    settings.schedule_unit = schedule_unit(decisions.schedule);
    settings.can_start_decay = can_start_decay(decisions.schedule);
    settings.rule_types = Rules::size;
    settings.format = StateFormat::of<State, W, std::same_as<State, Fp32State>>();
    settings.format.has_average = Writes.average;
    settings.first_progress = object_bytes(PolicyProgress<D>::start(decisions));
  }
};

template <Element T, class... Ps>
struct Resolve {
  static_assert(CheckPack<Ps...>::value);

  template <Kind K, class Default>
  using OfKind = typename Find<K, Ps..., Default>::type;

  using Rule = OfKind<Kind::rule, AdamW>;
  using type = StepPolicies<
      Native<T>, Rule, typename AddGroups<RuleList<Rule>, Ps...>::type,
      OfKind<Kind::state, Fp32State>,
      DecisionPolicies<OfKind<Kind::scale, NoScale>, OfKind<Kind::detector, NonFinite>,
                       OfKind<Kind::clip, NoClip>, OfKind<Kind::schedule, ConstantRate>>,
      Outputs{(count_kind<Kind::fp8, Ps...> > 0), (count_kind<Kind::average, Ps...> > 0)}>;

  // These two stay outside `type`, so that they multiply no kernel.
  using Recovery = OfKind<Kind::recovery, NoRecovery>;
  static constexpr bool probing = count_kind<Kind::probing, Ps...> > 0;
};

}  // namespace keel::detail

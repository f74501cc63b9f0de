#pragma once

#include <concepts>
#include <vector>

#include <keel/policy/detail/kinds.hpp>

namespace keel::detail {

/// The policies that `decide` consults for the step as a whole.
template <ScalePolicy S, OverflowDetector D, ClipPolicy C, Schedule L>
struct DecisionPolicies {
  S scale;
  D detector;
  C clip;
  L schedule;
};

/// One policy of each kind: all that internals know of the user's arguments.
template <UpdateRule R, StatePolicy St, ScalePolicy S, OverflowDetector D, ClipPolicy C, Schedule L>
struct Policies {
  using Rule = R;
  using State = St;
  using Scale = S;
  using Detector = D;
  using DecisionSet = DecisionPolicies<S, D, C, L>;

  Rule rule{};
  DecisionSet judges{};
  Options options;
  std::vector<Group<Rule>> groups;
  State state{};

  template <class... Args>
  static Policies from(Args const&... args) {
    static_assert(CheckPack<Args...>::value);
    Policies policies;
    (policies.take(args), ...);
    validate(policies.rule);
    validate(policies.judges.scale);
    validate(policies.judges.detector);
    validate(policies.judges.clip);
    validate(policies.judges.schedule);
    validate(policies.state);
    check_at_least("Options.skip_budget", policies.options.skip_budget, 1);
    return policies;
  }

 private:
  void take(R const& policy) { rule = policy; }
  void take(St const& policy) { state = policy; }
  void take(S const& policy) { judges.scale = policy; }
  void take(D const& policy) { judges.detector = policy; }
  void take(C const& policy) { judges.clip = policy; }
  void take(L const& policy) { judges.schedule = policy; }
  void take(Options const& settings) { options = settings; }
  void take(Group<R> const& group) { groups.push_back(group); }
  void take(std::vector<Group<R>> const& list) {
    groups.insert(groups.end(), list.begin(), list.end());
  }

  /// A policy that converts to the one named, as any schedule does to `AnySchedule`. The kinds that
  /// are not a step's are left to the engine.
  template <class P>
  void take(P const& policy) {
    constexpr Kind kind = kind_of<P>();
    if constexpr (kind == Kind::scale && std::convertible_to<P, S>) {
      judges.scale = policy;
    } else if constexpr (kind == Kind::clip && std::convertible_to<P, C>) {
      judges.clip = policy;
    } else if constexpr (kind == Kind::schedule && std::convertible_to<P, L>) {
      judges.schedule = policy;
    } else {
      static_assert(kind != Kind::group,
                    "keel: a Group must hold settings of the optimizer's own update rule.");
      static_assert(kind == Kind::none || kind > Kind::schedule,
                    "keel: this policy is not one that the optimizer's type names. Add it to the "
                    "template arguments, or let them be deduced.");
    }
  }
};

template <class P>
concept PolicySet = requires(P policies) {
  typename P::Rule;
  typename P::DecisionSet;
  policies.groups;
};

template <class... Ps>
struct Resolve {
  static_assert(CheckPack<Ps...>::value);
  using type = Policies<typename Find<Kind::rule, Ps..., AdamW>::type,
                        typename Find<Kind::state, Ps..., Fp32State>::type,
                        typename Find<Kind::scale, Ps..., NoScale>::type,
                        typename Find<Kind::detector, Ps..., NonFinite>::type,
                        typename Find<Kind::clip, Ps..., NoClip>::type,
                        typename Find<Kind::schedule, Ps..., ConstantRate>::type>;

  // These two stay outside `type`, so that they multiply no kernel.
  using Recovery = typename Find<Kind::recovery, Ps..., NoRecovery>::type;
  static constexpr bool probing = count_kind<Kind::probing, Ps...> > 0;

  template <class... Args>
  static Recovery recovery_from(Args const&... args) {
    auto const given = pick<Kind::recovery>(args..., Recovery{});
    static_assert(std::same_as<decltype(given), Recovery const> &&
                      (probing || count_kind<Kind::probing, Args...> == 0),
                  "keel: a recovery policy or keel::Probing is not one that the type names. Add it "
                  "to the template arguments, or let them be deduced.");
    validate(given);
    return given;
  }
};

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include <keel/policy/headroom_scale.hpp>
#include <keel/policy/peer_scales.hpp>

namespace keel {
namespace detail {

template <class P>
concept Stepped = ScalePolicy<P> && std::same_as<typename P::State, SteppedScale::State> &&
                  requires(P const policy) { policy.rule(); };

}  // namespace detail

/// Any of keel's scale policies, chosen at run time.
class AnyScale {
 public:
  /// Only the held kind's part is used.
  struct State {
    detail::SteppedScale::State stepped;
    HeadroomScale::State headroom;
    bool measures;

    void fields(FieldVisitor auto&& field) {
      measures ? headroom.fields(field) : stepped.fields(field);
    }
  };

  AnyScale(NoScale policy = {}) : AnyScale(policy, {.floor = 1, .cap = 1}, 1) {}
  AnyScale(StaticScale const& policy)
      : AnyScale(policy, {.floor = policy.value, .cap = policy.value}, policy.value) {}
  template <detail::Stepped P>
  AnyScale(P const& policy) : AnyScale(policy, policy.rule(), policy.initial) {}
  AnyScale(HeadroomScale const& policy) : AnyScale(policy, {}, policy.initial) {
    headroom_ = policy;
    measures_ = true;
  }

  /// The held policy's name.
  [[nodiscard]] char const* name() const { return name_; }
  [[nodiscard]] std::string describe() const { return describe_(settings_); }
  void validate() const { validate_(settings_); }

  [[nodiscard]] State start() const {
    return {stepped_.start(initial_), headroom_.start(), measures_};
  }

  [[nodiscard]] KEEL_HD double scale(State const& state) const {
    return measures_ ? headroom_.scale(state.headroom) : stepped_.scale(state.stepped);
  }

  [[nodiscard]] KEEL_HD static bool exhausted(State const& state) {
    return state.stepped.exhausted != 0;
  }

  KEEL_HD void observe(State& state, StepFacts const& facts, Cause cause) const {
    measures_ ? headroom_.observe(state.headroom, facts, cause)
              : stepped_.observe(state.stepped, cause);
  }

 private:
  /// The policy's own bytes, for the host to describe and check.
  struct Settings {
    unsigned char bytes[64];

    template <ScalePolicy P>
    [[nodiscard]] P as() const {
      P policy;
      __builtin_memcpy(static_cast<void*>(&policy), bytes, sizeof policy);
      return policy;
    }
  };

  template <ScalePolicy P>
    requires(sizeof(P) <= sizeof(Settings))
  AnyScale(P const& policy, detail::SteppedScale const& rule, double initial)
      : stepped_(rule),
        initial_(initial),
        name_(P::name()),
        describe_([](Settings const& held) { return detail::describe(held.as<P>()); }),
        validate_([](Settings const& held) { detail::validate(held.as<P>()); }) {
    __builtin_memcpy(settings_.bytes, &policy, sizeof policy);
  }

  detail::SteppedScale stepped_;
  double initial_;
  HeadroomScale headroom_;
  bool measures_ = false;
  Settings settings_{};
  char const* name_;
  std::string (*describe_)(Settings const&);
  void (*validate_)(Settings const&);
};

static_assert(ScalePolicy<AnyScale>);

}  // namespace keel

#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/policy/batch_size.hpp>
#include <keel/policy/detector.hpp>
#include <keel/policy/recovery.hpp>
#include <keel/policy/rules.hpp>
#include <keel/policy/sharding.hpp>

// The one error for a type that is no policy. The text of a static_assert must be a literal, so
// these are macros. Each ends in `else`, so that only the first fault is reported.

#define KEEL_DETAIL_NEEDS(kind, fault, ...)                                        \
  if constexpr (!(__VA_ARGS__)) {                                                  \
    static_assert(never<P>, "keel: this type is nearly " kind ", but " fault "."); \
  } else

#define KEEL_DETAIL_NEEDS_DATA(kind, type, member)                         \
  KEEL_DETAIL_NEEDS(                                                       \
      kind, "it lacks `" #type " " #member "`", requires(P const policy) { \
        { policy.member } -> std::convertible_to<type>;                    \
      })

#define KEEL_DETAIL_NEEDS_CALL(kind, result, member, parameters, ...)                   \
  KEEL_DETAIL_NEEDS(                                                                    \
      kind, "it lacks `" #result " " #member parameters " const`", requires(P policy) { \
        { policy.member(__VA_ARGS__) } -> Gives<result>;                                \
      })                                                                                \
  KEEL_DETAIL_NEEDS(                                                                    \
      kind, "`" #member "` is not const",                                               \
      requires(P const policy) { policy.member(__VA_ARGS__); })

#define KEEL_DETAIL_NEEDS_PLAIN(kind) \
  KEEL_DETAIL_NEEDS(kind, "it is not trivially copyable", std::is_trivially_copyable_v<P>)

#define KEEL_DETAIL_NEEDS_STATE(kind)                                                   \
  KEEL_DETAIL_NEEDS_PLAIN(kind)                                                         \
  KEEL_DETAIL_NEEDS(kind, "it lacks the type `State`", requires { typename P::State; }) \
  KEEL_DETAIL_NEEDS(kind, "`State` is not trivially copyable",                          \
                    std::is_trivially_copyable_v<typename P::State>)                    \
  KEEL_DETAIL_NEEDS_CALL(kind, typename P::State, start, "()")

namespace keel::detail {

template <class From, class To>
concept Gives = std::is_void_v<To> || std::convertible_to<From, To>;

/// Stands for an argument in an expression that is never evaluated.
template <std::destructible T>
T& some();

/// Guesses the concept from the names that `P` has, and says what keeps it from that one. Its
/// result is deduced, so that naming it is enough to raise the error.
template <std::destructible P>
auto explain_near_miss() {
  using std::int64_t;
  // clang-format off
  if constexpr (requires { typename P::Coefficients; } || requires { &P::prepare; }) {
    KEEL_DETAIL_NEEDS_PLAIN("an UpdateRule")
    KEEL_DETAIL_NEEDS_DATA("an UpdateRule", double, lr)
    KEEL_DETAIL_NEEDS("an UpdateRule", "it lacks a `static constexpr int slots` from 0 to 4",
                      requires { typename std::enable_if_t<(P::slots >= 0 && P::slots <= max_slots)>; })
    KEEL_DETAIL_NEEDS("an UpdateRule", "it lacks a trivially copyable type `Coefficients`",
                      requires { requires std::is_trivially_copyable_v<typename P::Coefficients>; })
    KEEL_DETAIL_NEEDS_CALL("an UpdateRule", typename P::Coefficients, prepare, "(RuleStep)", some<RuleStep>())
    KEEL_DETAIL_NEEDS("an UpdateRule", "`prepare` does not return exactly `Coefficients`",
                      requires(P policy) { { policy.prepare({}) } -> std::same_as<typename P::Coefficients>; })
    KEEL_DETAIL_NEEDS("an UpdateRule", "it lacks `template <math::Value V> static void "
                      "apply(Coefficients const&, V& weight, V grad, V* slot)`", false) {}
  } else if constexpr (requires { typename P::Slot; } || NamesMaster<P, float>) {
    KEEL_DETAIL_NEEDS_PLAIN("a StatePolicy")
    KEEL_DETAIL_NEEDS("a StatePolicy", "it lacks an element type `Slot`",
                      requires { requires Element<typename P::Slot>; })
    KEEL_DETAIL_NEEDS("a StatePolicy", "it lacks `Master<W>`, an element type or void",
                      NamesMaster<P, float> && NamesMaster<P, bfloat16>)
    KEEL_DETAIL_NEEDS("a StatePolicy", "it lacks a static `load_slot(io, slot)`",
                      requires { P::load_slot(some<Access<Scalar>>(), some<typename P::Slot*>())(); })
    KEEL_DETAIL_NEEDS("a StatePolicy", "it lacks a static `store_slot(io, slot, value, rng)`", MovesSlots<P>)
    KEEL_DETAIL_NEEDS("a StatePolicy", "it lacks a static `load_weight(io, weights, master)` for bfloat16 and float",
                      LoadsWeights<P, float> && LoadsWeights<P, bfloat16>)
    KEEL_DETAIL_NEEDS("a StatePolicy", "it lacks a static `store_weight(io, weights, master, value, "
                      "in_range, rng)` for bfloat16 and float", false) {}
  } else if constexpr (requires { &P::observe; } || (requires { &P::scale; typename P::State; } && !requires { &P::inspect; })) {
    KEEL_DETAIL_NEEDS_STATE("a ScalePolicy")
    KEEL_DETAIL_NEEDS_CALL("a ScalePolicy", double, scale, "(State const&)", some<typename P::State>())
    KEEL_DETAIL_NEEDS_CALL("a ScalePolicy", void, observe, "(State&, StepFacts const&, Cause)",
                           some<typename P::State>(), some<StepFacts const>(), Cause::none)
    KEEL_DETAIL_NEEDS("a ScalePolicy", "`start` does not return exactly `State`", false) {}
  } else if constexpr (requires { &P::clip_factor; typename P::State; }) {
    KEEL_DETAIL_NEEDS_STATE("a ClipPolicy")
    KEEL_DETAIL_NEEDS_CALL("a ClipPolicy", double, clip_factor, "(State&, StepFacts const&)",
                           some<typename P::State>(), some<StepFacts const>())
    KEEL_DETAIL_NEEDS("a ClipPolicy", "`start` does not return exactly `State`", false) {}
  } else if constexpr (requires { &P::inspect; } || requires { &P::start; typename P::State; }) {
    KEEL_DETAIL_NEEDS_STATE("an OverflowDetector")
    KEEL_DETAIL_NEEDS_CALL("an OverflowDetector", Finding, inspect, "(State&, StepFacts const&)",
                           some<typename P::State>(), some<StepFacts const>())
    KEEL_DETAIL_NEEDS("an OverflowDetector", "`start` does not return exactly `State`", false) {}
  } else if constexpr (requires { &P::clip_factor; }) {
    KEEL_DETAIL_NEEDS_CALL("a ClipPolicy", double, clip_factor, "(StepFacts const&)", some<StepFacts const>())
    KEEL_DETAIL_NEEDS_PLAIN("a ClipPolicy") {}
  } else if constexpr (requires { &P::rate_factor; }) {
    KEEL_DETAIL_NEEDS_CALL("a Schedule", double, rate_factor, "(int64_t)", some<int64_t>())
    KEEL_DETAIL_NEEDS_PLAIN("a Schedule") {}
  } else if constexpr (requires { &P::window_size; } || requires { &P::micro_size; }) {
    KEEL_DETAIL_NEEDS_DATA("a BatchSizePolicy", Dataset, data)
    KEEL_DETAIL_NEEDS_CALL("a BatchSizePolicy", int64_t, window_size, "(int64_t, int64_t, int)", some<int64_t>(), some<int64_t>(), 1)
    KEEL_DETAIL_NEEDS_CALL("a BatchSizePolicy", int64_t, micro_size, "(int64_t, int64_t)", some<int64_t>(), some<int64_t>())
    KEEL_DETAIL_NEEDS("a BatchSizePolicy", "it is not copyable", false) {}
  } else if constexpr (requires { &P::stage; } || requires { &P::bucket_elements; }) {
    KEEL_DETAIL_NEEDS_DATA("a ShardingStrategy", int, stage)
    KEEL_DETAIL_NEEDS_DATA("a ShardingStrategy", Reduction, reduction)
    KEEL_DETAIL_NEEDS_DATA("a ShardingStrategy", bool, offload)
    KEEL_DETAIL_NEEDS_DATA("a ShardingStrategy", int64_t, bucket_elements)
    KEEL_DETAIL_NEEDS_DATA("a ShardingStrategy", int64_t, digest_every) {}
  } else if constexpr (requires { &P::respond; }) {
    KEEL_DETAIL_NEEDS_CALL("a RecoveryPolicy", Action, respond, "(StepReport const&)", some<StepReport const>())
    KEEL_DETAIL_NEEDS("a RecoveryPolicy", "it is not copyable", false) {}
  } else {
    static_assert(never<P>,
                  "keel: this type is no policy. Pass an UpdateRule, ScalePolicy, OverflowDetector, "
                  "ClipPolicy, Schedule, StatePolicy, ShardingStrategy, BatchSizePolicy, "
                  "RecoveryPolicy, communicator, Probing, Options or Group.");
  }
  // clang-format on
}

}  // namespace keel::detail

#undef KEEL_DETAIL_NEEDS
#undef KEEL_DETAIL_NEEDS_DATA
#undef KEEL_DETAIL_NEEDS_CALL
#undef KEEL_DETAIL_NEEDS_PLAIN
#undef KEEL_DETAIL_NEEDS_STATE

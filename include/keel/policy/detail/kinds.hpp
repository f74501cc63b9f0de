#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include <keel/core/communicator.hpp>
#include <keel/policy/batch_size.hpp>
#include <keel/policy/clip.hpp>
#include <keel/policy/detail/near_miss.hpp>
#include <keel/policy/detector.hpp>
#include <keel/policy/fp8.hpp>
#include <keel/policy/lamb.hpp>
#include <keel/policy/options.hpp>
#include <keel/policy/recovery.hpp>
#include <keel/policy/rules.hpp>
#include <keel/policy/scale.hpp>
#include <keel/policy/schedule.hpp>
#include <keel/policy/sharding.hpp>
#include <keel/policy/state.hpp>
#include <keel/policy/weight_average.hpp>

namespace keel::detail {

enum class Kind : std::uint8_t {
  none,
  rule,
  state,
  scale,
  detector,
  clip,
  schedule,
  average,
  fp8,
  sharding,
  batch_size,
  communicator,
  recovery,
  probing,
  options,
  group
};

template <class>
inline constexpr bool is_group = false;
template <UpdateRule Rule>
inline constexpr bool is_group<Group<Rule>> = true;
template <UpdateRule Rule>
inline constexpr bool is_group<std::vector<Group<Rule>>> = true;

template <class P>
consteval Kind kind_of() {
  if (UpdateRule<P>) return Kind::rule;
  if (StatePolicy<P>) return Kind::state;
  if (ScalePolicy<P>) return Kind::scale;
  if (OverflowDetector<P>) return Kind::detector;
  if (ClipPolicy<P>) return Kind::clip;
  if (Schedule<P>) return Kind::schedule;
  if (ShardingStrategy<P>) return Kind::sharding;
  if (BatchSizePolicy<P>) return Kind::batch_size;
  if (RankGroup<P>) return Kind::communicator;
  if (RecoveryPolicy<P>) return Kind::recovery;
  if (std::same_as<P, WeightAverage>) return Kind::average;
  if (std::same_as<P, Fp8>) return Kind::fp8;
  if (std::same_as<P, Probing>) return Kind::probing;
  if (std::same_as<P, Options>) return Kind::options;
  return is_group<P> ? Kind::group : Kind::none;
}

template <Kind K, class... Ps>
inline constexpr int count_kind = ((kind_of<Ps>() == K ? 1 : 0) + ... + 0);

/// The first of `Ps` that is of kind `K`, or else the last.
template <Kind K, class P, class... Rest>
struct Find : std::type_identity<P> {};
template <Kind K, class P, class Next, class... Rest>
  requires(kind_of<P>() != K)
struct Find<K, P, Next, Rest...> : Find<K, Next, Rest...> {};

/// The first argument that is of kind `K`, or else the last.
template <Kind K, class First, class... Rest>
auto pick(First const& first, Rest const&... rest) {
  if constexpr (kind_of<First>() == K || sizeof...(Rest) == 0) {
    return first;
  } else {
    return pick<K>(rest...);
  }
}

template <Backend B, class... Args>
auto communicator_for(Args const&... args) {
  auto comm = pick<Kind::communicator>(args...);
  static_assert(Communicator<decltype(comm), B>,
                "keel: this communicator does not serve this back end. Use keel::Mpi with "
                "keel::Cpu, and keel::Nccl with keel::Cuda.");
  return comm;
}

// A class of its own, so that the compiler's message shows the type at fault.
template <class P>
struct CheckKind : std::true_type {
  static_assert(UpdateRule<P> + ScalePolicy<P> + OverflowDetector<P> + ClipPolicy<P> +
                        Schedule<P> <=
                    1,
                "keel: this type is a policy of two kinds. Split it into one type for each.");
};

template <class P>
  requires(kind_of<P>() == Kind::none)
struct CheckKind<P> : std::bool_constant<std::is_void_v<decltype(explain_near_miss<P>())>> {};

// Packs are checked by static_assert, not by constraint, to fail with a sentence.
template <class... Ps>
struct CheckPack : std::bool_constant<(CheckKind<Ps>::value && ...)> {
  static_assert(
      count_kind<Kind::rule, Ps...> <= 1,
      "keel: two update rules. Keep one, and give the other to some tensors with keel::Group.");
  static_assert(count_kind<Kind::state, Ps...> <= 1, "keel: two state policies. Keep one.");
  static_assert(count_kind<Kind::scale, Ps...> <= 1, "keel: two scale policies. Keep one.");
  static_assert(count_kind<Kind::detector, Ps...> <= 1,
                "keel: two overflow detectors. Join them with keel::AnyOf.");
  static_assert(count_kind<Kind::clip, Ps...> <= 1, "keel: two clip policies. Keep one.");
  static_assert(count_kind<Kind::schedule, Ps...> <= 1,
                "keel: two schedules. Keep one: each has its own warm-up setting.");
  static_assert(count_kind<Kind::sharding, Ps...> <= 1, "keel: two sharding strategies. Keep one.");
  static_assert(count_kind<Kind::batch_size, Ps...> <= 1,
                "keel: two batch size policies. Keep one.");
  static_assert(count_kind<Kind::communicator, Ps...> <= 1, "keel: two communicators. Keep one.");
  static_assert(count_kind<Kind::recovery, Ps...> <= 1,
                "keel: two recovery policies. keel::Recovery holds both a Retry and a Rollback.");
  static_assert(count_kind<Kind::average, Ps...> <= 1, "keel: two keel::WeightAverage. Keep one.");
  static_assert(count_kind<Kind::fp8, Ps...> <= 1, "keel: two keel::Fp8. Keep one.");
  static_assert(count_kind<Kind::probing, Ps...> <= 1, "keel: two keel::Probing. Keep one.");
  static_assert(count_kind<Kind::options, Ps...> <= 1,
                "keel: two keel::Options. Put the settings in one.");
};

template <class P>
concept NoPolicy = kind_of<P>() == Kind::none;

/// Takes the place of a type that has had its one error, so that no others follow.
template <NoPolicy P, std::default_initializable Like>
struct StandIn : Like {
  static_assert(CheckKind<P>::value);
  StandIn() = default;
  StandIn(P const& /*refused*/) {}
};

template <class P>
struct AsDetector : std::type_identity<P> {};
template <NoPolicy P>
struct AsDetector<P> : std::type_identity<StandIn<P, NonFinite>> {};

}  // namespace keel::detail

/// @cond
namespace keel {

template <detail::NoPolicy P>
Group(std::string, P) -> Group<detail::StandIn<P, Sgd>>;

template <class... Ps>
  requires(detail::NoPolicy<Ps> || ...)
AnyOf(Ps...) -> AnyOf<typename detail::AsDetector<Ps>::type...>;

}  // namespace keel
/// @endcond

#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include <keel/policy/detail/describe.hpp>

namespace keel {

/// How an engine adds the ranks' gradients.
enum class Reduction : std::uint8_t {
  plain,    ///< The communicator's own sum, in fp32. Equal across world sizes within rounding.
  ordered,  ///< Owners add the micro-batches in order. The same bits on any number of ranks.
};

/// Chooses among the engine's own layouts, with the five values of `Sharding`. They are read once,
/// after an optional `validate()`. A strategy cannot place a tensor or change a collective, and
/// only `LocalSteps` changes when ranks meet.
template <class P>
concept ShardingStrategy = requires(P const strategy) {
  { strategy.stage } -> std::convertible_to<int>;
  { strategy.reduction } -> std::convertible_to<Reduction>;
  { strategy.offload } -> std::convertible_to<bool>;
  { strategy.bucket_elements } -> std::convertible_to<std::int64_t>;
  { strategy.digest_every } -> std::convertible_to<std::int64_t>;
};

struct LocalSteps;

namespace detail {

inline constexpr std::int64_t default_bucket = std::int64_t{1} << 24;

template <int Stage>
struct FixedStage {
  static constexpr int stage = Stage;

  Reduction reduction = Reduction::plain;
  bool offload = false;
  std::int64_t bucket_elements = default_bucket;
  std::int64_t digest_every = 0;
};

}  // namespace detail

using Replicated = detail::FixedStage<0>;  ///< Every rank holds everything.
using Zero1 = detail::FixedStage<1>;       ///< Shards masters and slots.
using Zero2 = detail::FixedStage<2>;       ///< Also shards the gradient accumulator.
using Zero3 = detail::FixedStage<3>;       ///< Also shards the weights.

/// The strategy whose stage is chosen at run time.
struct Sharding {
  int stage = 0;  ///< 0 for `Replicated`, or 1 to 3 for `Zero1` to `Zero3`.
  Reduction reduction = Reduction::plain;
  /// Keeps optimizer state and accumulator in host memory. On the CPU they are there already.
  bool offload = false;
  /// The most elements in one collective, but at least 4,096 for each rank.
  std::int64_t bucket_elements = detail::default_bucket;
  /// Compares the ranks' copies of the weights every so many steps; 0 for never.
  std::int64_t digest_every = 0;

  [[nodiscard]] std::string describe() const {
    return describe_settings("Sharding",
                             {{"stage", stage},
                              {"reduction", reduction == Reduction::plain ? "plain" : "ordered"},
                              {"offload", offload},
                              {"bucket_elements", bucket_elements},
                              {"digest_every", digest_every}});
  }

  /// The settings of any strategy but `LocalSteps`, checked.
  template <ShardingStrategy S>
  static Sharding from(S const& s) {
    static_assert(!std::derived_from<S, LocalSteps>,
                  "keel: a Sharding cannot hold LocalSteps. Give that to the engine itself.");
    detail::validate(s);
    Sharding const sharding{static_cast<int>(s.stage), s.reduction, static_cast<bool>(s.offload),
                            static_cast<std::int64_t>(s.bucket_elements),
                            static_cast<std::int64_t>(s.digest_every)};
    if (sharding.stage < 0 || sharding.stage > 3) {
      detail::refuse("Sharding.stage must be 0, 1, 2 or 3, but is ", sharding.stage);
    }
    detail::check_at_least("bucket_elements", sharding.bucket_elements, 1);
    detail::check_at_least("digest_every", sharding.digest_every, 0);
    return sharding;
  }
};

static_assert(ShardingStrategy<Zero3> && ShardingStrategy<Sharding>);

}  // namespace keel

#pragma once

#include <optional>
#include <string>

#include <keel/policy/any.hpp>
#include <keel/policy/detail/kinds.hpp>
#include <keel/policy/local_steps.hpp>

namespace keel::detail {

/// The arguments that only an engine has, checked.
struct EngineSettings {
  Sharding sharding;
  AnyBatchSize batch_size;
  std::optional<LocalSteps> local_steps = {};  ///< With these, `sharding` is of one rank alone.

  template <class... Settings>
  static EngineSettings from(Settings const&... settings) {
    EngineSettings checked{{}, pick<Kind::batch_size>(settings..., FixedAccumulation{})};
    auto const strategy = pick<Kind::sharding>(settings..., Replicated{});
    if constexpr (TakesLocalSteps<Settings...>) {
      static_assert(decltype(strategy)::stage == 0 && !decltype(strategy)::offload,
                    "keel: LocalSteps keeps all state on each rank's back end, so it can neither "
                    "shard nor offload.");
      checked.local_steps.emplace(strategy).validate();
      checked.sharding = Sharding::from(Replicated{.bucket_elements = strategy.bucket_elements});
    } else {
      checked.sharding = Sharding::from(strategy);
    }
    checked.batch_size.validate();
    return checked;
  }

  [[nodiscard]] std::string describe_local_steps() const {
    return local_steps ? local_steps->describe() : "";
  }
};

}  // namespace keel::detail

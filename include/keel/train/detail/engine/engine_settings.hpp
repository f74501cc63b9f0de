#pragma once

#include <keel/policy/any.hpp>
#include <keel/policy/detail/kinds.hpp>

namespace keel::detail {

/// The arguments that only an engine has, checked.
struct EngineSettings {
  Sharding sharding;
  AnyBatchSize batch_size;

  template <class... Settings>
  static EngineSettings from(Settings const&... settings) {
    EngineSettings checked{Sharding::from(pick<Kind::sharding>(settings..., Replicated{})),
                           pick<Kind::batch_size>(settings..., FixedAccumulation{})};
    checked.batch_size.validate();
    return checked;
  }
};

}  // namespace keel::detail

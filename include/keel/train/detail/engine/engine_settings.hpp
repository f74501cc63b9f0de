#pragma once

#include <keel/core/parameters.hpp>
#include <keel/policy/any.hpp>
#include <keel/policy/detail/resolve.hpp>

namespace keel::detail {

/// An engine's arguments, checked.
template <PolicySet P>
struct EngineSettings {
  P policies;
  Sharding sharding;
  AnyBatchSize batch_size;

  template <class... Settings>
  static EngineSettings from(TensorList const& tensors, Settings const&... settings) {
    EngineSettings checked{P::from(settings...),
                           Sharding::from(pick<Kind::sharding>(settings..., Replicated{})),
                           pick<Kind::batch_size>(settings..., FixedAccumulation{})};
    checked.batch_size.validate();
    checked.policies.options.zero_grads = false;  // The first round overwrites the sums.
    for (Tensor const& tensor : tensors.all()) {
      if (tensor.declared || checked.sharding.stage < 2) continue;
      refuse("'", tensor.name, "' is borrowed, but stage ", checked.sharding.stage,
             " has to hold every tensor itself: use Parameters::declare, or Replicated or Zero1");
    }
    return checked;
  }
};

}  // namespace keel::detail

#pragma once

#include "../common/flags.hpp"
#include "options.hpp"

namespace gpt {

/// Reads the flags that choose policies, and --config, which they override. `options.model` is set
/// already.
void read_policies(examples::Flags const& flags, TrainOptions& options);

}  // namespace gpt

#pragma once

#include "../common/flags.hpp"
#include "options.hpp"

namespace gpt {

/// Takes the flags that choose policies, and --config, which they override. `options.model` is set
/// already.
void read_policies(examples::Flags& flags, bool precision_given, TrainOptions& options);

}  // namespace gpt

#pragma once

// Scaled casts on the CPU. keel.hpp leaves them out, so that only their users compile them.

#include <keel/cpu/detail/casts/loops.hpp>
#include <keel/ops/amax_history.hpp>
#include <keel/ops/format_audit.hpp>
#include <keel/ops/quantize.hpp>

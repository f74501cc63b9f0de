#pragma once

// The layer kernels on the CPU. keel.hpp leaves them out, so that only their users compile them.

#include <keel/cpu/detail/layers/rows.hpp>
#include <keel/ops/cross_entropy.hpp>
#include <keel/ops/log_softmax.hpp>
#include <keel/ops/norm.hpp>
#include <keel/ops/position_ids.hpp>
#include <keel/ops/softmax.hpp>

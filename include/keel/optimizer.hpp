#pragma once

// `Optimizer` on the CPU and its policies. It compiles sooner than keel.hpp, which adds `Engine`
// and the free functions.

#include <keel/policy/any_scale.hpp>
#include <keel/policy/guards.hpp>
#include <keel/train/optimizer.hpp>

#pragma once

// `Optimizer`, and the CPU back end.

#include <keel/cpu/backend.hpp>
#include <keel/train/basic_optimizer.hpp>
#include <keel/train/cross_check.hpp>

#pragma once

// keel on the CPU. It needs only the standard library, and OpenMP for threads.

#include <keel/comm/launcher.hpp>
#include <keel/cpu/detail/streams.hpp>
#include <keel/ops/grad_stats.hpp>
#include <keel/ops/transfer.hpp>
#include <keel/ops/update.hpp>
#include <keel/optimizer.hpp>
#include <keel/policy/muon.hpp>
#include <keel/train/engine.hpp>
#include <keel/train/share_scale.hpp>

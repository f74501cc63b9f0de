#pragma once

// keel for LibTorch modules on the CPU; libtorch.cuh adds CUDA. Link keel::libtorch.

#include <keel/interop/torch_engine.hpp>
#include <keel/interop/torch_optimizer.hpp>
#include <keel/keel.hpp>

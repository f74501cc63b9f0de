#pragma once

// `Optimizer` on CUDA and its policies. Without the CPU back end and its intrinsics, it compiles
// sooner than optimizer.cuh. It needs nvcc.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <keel/cuda/backend.cuh>
#include <keel/policy/any_scale.hpp>
#include <keel/policy/guards.hpp>
#include <keel/train/basic_optimizer.hpp>

#pragma once

// All of optimizer.hpp, and the CUDA back end. It needs nvcc.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <keel/cuda/backend.cuh>
#include <keel/optimizer.hpp>

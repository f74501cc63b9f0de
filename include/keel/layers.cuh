#pragma once

// All of layers.hpp, and the layer kernels on CUDA. It needs nvcc.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <keel/cuda/detail/layers/rows.cuh>
#include <keel/layers.hpp>

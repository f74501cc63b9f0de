#pragma once

// All of keel.hpp, and the CUDA back end. It needs nvcc.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <keel/cuda/streams.cuh>
#include <keel/keel.hpp>

#pragma once

// All of optimizer.hpp, and the CUDA back end. It needs nvcc.

#include <keel/cuda_optimizer.cuh>
#include <keel/optimizer.hpp>

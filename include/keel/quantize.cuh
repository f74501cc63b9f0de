#pragma once

// All of quantize.hpp, and scaled casts on CUDA. It needs nvcc.

#include <keel/cuda/detail/casts/loops.cuh>
#include <keel/quantize.hpp>

#pragma once

// All of keel.hpp, and the CUDA back end. It needs nvcc.

#include <keel/cuda/detail/streams.cuh>
#include <keel/keel.hpp>
#include <keel/optimizer.cuh>

#pragma once

// `Muon` on CUDA. It needs cuBLAS: link keel::cuda_muon.

#include <keel/cuda/detail/cublas_products.cuh>
#include <keel/policy/muon.hpp>

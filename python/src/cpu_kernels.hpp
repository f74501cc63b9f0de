#pragma once

#include <cstddef>
#include <memory>

#include "kernels.hpp"

namespace keel::python {

std::unique_ptr<Kernels> cpu_kernels();

/// For state that PyTorch has allocated and nothing has touched yet.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace keel::python

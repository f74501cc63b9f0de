#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <vector>

#include "../common/machine.hpp"
#include "kernels.hpp"

namespace gpt {

/// A machine that also multiplies matrices. In fp8 it gives c = a b', where the rows of both run
/// along the sum: the one layout that every GPU with fp8 takes.
template <class M>
concept Machine = examples::Machine<M> &&
                  requires(M machine, float* matrix, Fp8Matrix<keel::e4m3> fp8, keel::bfloat16* c) {
                    machine.multiply(Product{}, matrix, matrix, matrix);
                    machine.multiply(fp8, fp8, c);
                  };

/// Zeroed memory for as many values as the product of `sizes`, which kernels index with `int`.
template <std::copyable T, Machine M>
T* zeros(M& machine, std::initializer_list<int> sizes) {
  std::int64_t count = 1;
  for (int const size : sizes) {
    count *= size;
    if (count > INT32_MAX)
      throw std::runtime_error("an activation has over 2^31 values; use a smaller batch");
  }
  return machine.hold(std::vector<T>(static_cast<std::size_t>(count)));
}

}  // namespace gpt

#pragma once

#include <thrust/device_vector.h>

#include <concepts>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <vector>

#include <keel/keel.cuh>

namespace examples {

template <std::invocable<int> Pass>
__global__ void for_each_kernel(unsigned count, Pass pass) {
  unsigned const i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) pass(static_cast<int>(i));
}

/// Memory and loops for a model on the current CUDA device.
class CudaMachine {
 public:
  /// A blocking stream, so that Thrust's copies on the default stream are in order with it.
  static keel::Cuda backend() { return {cudaStreamPerThread}; }

  /// A copy of `values` that lasts as long as the machine.
  template <std::copyable T>
  T* hold(std::vector<T> const& values) {
    auto const* const bytes = reinterpret_cast<char const*>(values.data());
    return reinterpret_cast<T*>(
        held_.emplace_back(bytes, bytes + values.size() * sizeof(T)).data().get());
  }

  /// Does not wait for the device.
  template <std::copyable T>
  static void write(T* to, std::vector<T> const& values) {
    check(cudaMemcpyAsync(to, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice,
                          backend().stream));
  }

  template <std::copyable T>
  static std::vector<T> read(T const* from, int count) {
    std::vector<T> values(static_cast<std::size_t>(count));
    check(cudaMemcpy(values.data(), from, values.size() * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

  template <std::invocable<int> Pass>
  static void for_each(int count, Pass pass, double /*cost*/ = 1) {
    auto const threads = static_cast<unsigned>(count);
    for_each_kernel<<<(threads + 255) / 256, 256, 0, backend().stream>>>(threads, pass);
    check(cudaGetLastError());
  }

 private:
  static void check(cudaError_t code) {
    if (code != cudaSuccess) throw keel::CudaError(code, "the model's copy or launch");
  }

  std::deque<thrust::device_vector<char>> held_;
};

/// Makes a rank's device current and returns 0. If there is none such, it says so and gives an exit
/// status: 77, which test runners take as skipped, or 1 if there is no device at all and
/// KEEL_REQUIRE_GPU is set. With KEEL_SAME_DEVICES, all ranks are known to see the same devices.
inline int use_device(keel::Launch const& launch = {}) {
  int visible = 0;
  cudaGetDeviceCount(&visible);
  bool const wraps = visible > 0 && std::getenv("KEEL_SAME_DEVICES") == nullptr;
  if (cudaSetDevice(wraps ? launch.device(visible) : launch.local_rank) == cudaSuccess) return 0;
  std::cerr << "there is no CUDA device " + std::to_string(launch.local_rank) + '\n';
  return std::getenv("KEEL_REQUIRE_GPU") != nullptr && launch.local_rank == 0 ? 1 : 77;
}

}  // namespace examples

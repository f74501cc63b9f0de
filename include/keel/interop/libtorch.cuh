#pragma once

// libtorch.hpp, and its CUDA back end. It needs nvcc and a CUDA build of LibTorch.

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <keel/cuda/detail/streams.cuh>
#include <keel/interop/libtorch.hpp>

namespace keel::detail {

/// keel stays on its own stream. Where LibTorch's current one differs, events order the two.
template <>
class TorchDevice<Cuda> {
 public:
  explicit TorchDevice(Cuda backend) : own_(backend.stream) {}

  [[nodiscard]] c10::Device device() const { return {c10::kCUDA, index_}; }
  void follow() const { order(current(), own_); }
  void lead() const { order(own_, current()); }

 private:
  [[nodiscard]] cudaStream_t current() const { return c10::cuda::getCurrentCUDAStream(index_); }

  void order(cudaStream_t first, cudaStream_t second) const {
    if (first != second) order_streams(first, second, event_);
  }

  cudaStream_t own_;
  c10::DeviceIndex index_ = c10::cuda::current_device();
  Event event_ = make_event();
};

}  // namespace keel::detail

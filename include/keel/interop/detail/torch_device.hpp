#pragma once

#include <c10/core/Device.h>

#include <keel/cpu/backend.hpp>

namespace keel::detail {

/// A back end as LibTorch sees it. `follow` puts keel's later work after LibTorch's so far, and
/// `lead` does the reverse.
template <Backend B>
class TorchDevice {
  static_assert(sizeof(B) == 0, "keel: for keel::Cuda, include <keel/interop/libtorch.cuh>.");
};

template <>
class TorchDevice<Cpu> {
 public:
  explicit TorchDevice(Cpu /*backend*/) {}

  [[nodiscard]] static c10::Device device() { return c10::kCPU; }
  static void follow() {}
  static void lead() {}
};

}  // namespace keel::detail

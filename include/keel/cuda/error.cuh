#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string_view>

#include <keel/core/detail/error.hpp>

namespace keel {

/// A CUDA call failed.
class CudaError : public std::runtime_error {
 public:
  /// `action` is what failed and `remedy` what to do, in words for the message.
  CudaError(cudaError_t code, std::string_view action, std::string_view remedy = {})
      : std::runtime_error(detail::concat("keel: ", action, " failed: ", cudaGetErrorName(code),
                                          " (", cudaGetErrorString(code), ")",
                                          remedy.empty() ? "" : "; ", remedy)),
        code_(code) {}

  /// What the call returned.
  [[nodiscard]] cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

namespace detail {

template <Printable... Parts>
void check_cuda(cudaError_t code, Parts const&... action) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Or the user's next check would report this error again.
  throw CudaError(code, concat(action...));
}

}  // namespace detail
}  // namespace keel

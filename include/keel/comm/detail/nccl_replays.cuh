#pragma once

#include <chrono>
#include <concepts>
#include <optional>

#include <keel/cuda/detail/launch.cuh>

namespace keel::detail {

template <std::unsigned_integral Word>
__global__ void count_kernel(Word* count) {
  atomicAdd(count, 1U);  // Branches of a graph may run at once.
}

/// Follows collectives that a CUDA graph replays, of which the host otherwise sees nothing: the
/// graph counts each start and each end in host memory.
class ReplayWatch {
 public:
  using Clock = std::chrono::steady_clock;
  using Count = unsigned;

  /// For a stream that is being captured.
  void count_start(cudaStream_t stream) {
    if (counts_ == nullptr) allocate();
    launch("count", count_kernel<Count>, {1, 1}, stream, &counts_->started);
  }
  void count_end(cudaStream_t stream) const {
    launch("count", count_kernel<Count>, {1, 1}, stream, &counts_->ended);
  }

  /// When the collective that is under way was first seen by this call, if there is one.
  [[nodiscard]] std::optional<Clock::time_point> running_since() {
    if (counts_ == nullptr) return {};
    Counts const volatile& now = *counts_;
    Count const ended = now.ended;
    if (now.started == ended) return {};
    if (ended + 1 != running_) since_ = Clock::now();
    running_ = ended + 1;
    return since_;
  }

 private:
  struct Counts {
    Count started;
    Count ended;
  };

  /// Never freed: a graph may outlive this, and freeing waits for the whole device.
  void allocate() {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    void* data = nullptr;
    cudaError_t const code = cudaMallocHost(&data, sizeof(Counts));
    cudaThreadExchangeStreamCaptureMode(&mode);
    check_cuda(code, "allocating ", sizeof(Counts), " bytes of pinned host memory");
    counts_ = static_cast<Counts*>(data);
    *counts_ = {};
  }

  Counts* counts_ = nullptr;
  Count running_ = 0;
  Clock::time_point since_;
};

}  // namespace keel::detail

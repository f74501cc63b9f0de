#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include <keel/cuda/backend.cuh>

namespace keel::detail {

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

inline Event make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return {event, cudaEventDestroy};
}

/// Puts later work on `second` after the work on `first` so far.
inline void order_streams(cudaStream_t first, cudaStream_t second, Event const& event) {
  check_cuda(cudaEventRecord(event.get(), first), "recording an event");
  check_cuda(cudaStreamWaitEvent(second, event.get()), "ordering two streams");
}

template <>
class Streams<Cuda> {
 public:
  static constexpr bool asynchronous = true;

  Streams(Cuda backend, int marks, std::function<bool()> ready)
      : main_(backend), side_(make_stream()), ready_(std::move(ready)), followed_(make_event()) {
    for (int i = 0; i < marks; ++i) marks_.push_back(make_event());
  }

  [[nodiscard]] Cuda side() const {
    return merged_ ? main_ : Cuda{side_.get(), main_.memory, main_.max_blocks};
  }

  /// Whether the main stream's work now goes into a graph.
  [[nodiscard]] bool capturing() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(main_.stream, &status), "querying the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  /// While the two are merged, side work goes on the main stream and no event is used. A capture
  /// could wait for none from before it, and nothing after it for one of its own.
  void merge(bool merged) { merged_ = merged; }

  void follow() const {
    if (!merged_) order_streams(main_.stream, side_.get(), followed_);
  }

  void enqueue(std::function<void()> const& work) const {
    work();
    settle();
  }

  void mark(int id) const {
    if (!merged_) check_cuda(cudaEventRecord(event(id), side_.get()), "recording an event");
  }
  void await(int id) const {
    if (!merged_) check_cuda(cudaStreamWaitEvent(main_.stream, event(id)), "ordering two streams");
  }

  void stamp(int id) const {
    check_cuda(cudaEventRecord(event(id), main_.stream), "recording an event");
  }
  void wait(int id) const {
    check_cuda(cudaEventSynchronize(event(id)), "waiting for a step");
    settle();  // An aborted collective ends the wait too.
  }

  void abandon() const noexcept { cudaStreamSynchronize(side_.get()); }

 private:
  using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

  /// At the highest priority, so that a collective does not queue behind the model's blocks.
  static Stream make_stream() {
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "querying stream priorities");
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
               "creating a stream");
    return {stream, cudaStreamDestroy};
  }

  [[nodiscard]] cudaEvent_t event(int id) const {
    return marks_[static_cast<std::size_t>(id)].get();
  }

  void settle() const {
    while (!ready_()) {
    }
  }

  Cuda main_;
  Stream side_;
  std::function<bool()> ready_;
  Event followed_;
  std::vector<Event> marks_;
  bool merged_ = false;
};

}  // namespace keel::detail

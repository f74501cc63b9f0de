#pragma once

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <keel/core/communicator.hpp>
#include <keel/cuda/detail/streams.cuh>

namespace keel::detail {

/// Makes a communicator's calls, and aborts it when one of them makes no progress.
///
/// That takes a thread: a stuck collective stalls its stream, and the program may then be blocked
/// in any CUDA call at all, a launch included.
class NcclGuard {
 public:
  NcclGuard(ncclComm_t comm, bool owned, int rank, double timeout_seconds)
      : comm_(comm), owned_(owned), rank_(rank), timeout_(timeout_seconds) {
    int device = 0;
    check_cuda(cudaGetDevice(&device), "finding the current device");
    watcher_ = std::thread([this, device] { watch(device); });
  }
  NcclGuard(NcclGuard const&) = delete;
  NcclGuard& operator=(NcclGuard const&) = delete;

  ~NcclGuard() {
    if (owned_) {
      try {
        call("shutdown", std::nullopt, [this] { return ncclCommFinalize(comm_); });
      } catch (...) {  // NOLINT(bugprone-empty-catch): a failed communicator is aborted instead.
      }
    }
    {
      std::lock_guard const lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    watcher_.join();
    if (owned_ && !failed_) ncclCommDestroy(comm_);
  }

  [[nodiscard]] ncclComm_t get() const { return comm_; }

  void check() const {
    if (failed_) throw CommError(failure_);
  }

  /// Makes NCCL calls, and returns once their work is on `stream`.
  template <std::invocable Calls>
  void call(char const* operation, std::optional<cudaStream_t> stream, Calls calls) {
    std::lock_guard const inside(inside_);
    check();
    {
      std::lock_guard const lock(mutex_);
      calling_ = {operation, Clock::now()};
    }
    ncclResult_t result = calls();
    while (result == ncclInProgress && !failed_ && !late(calling_->since)) {
      std::this_thread::yield();
      ncclCommGetAsyncError(comm_, &result);
    }
    // Recording blocks when the launch queue is full, so the watcher must be free to abort.
    if (result == ncclSuccess && !failed_ && stream) track(operation, *stream);
    std::lock_guard const lock(mutex_);
    calling_.reset();
    if (result != ncclSuccess)
      abort(operation, result == ncclInProgress ? silence() : ncclGetErrorString(result));
    check();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Call {
    char const* operation;
    Clock::time_point since;
  };

  struct Queued {
    Call call;
    Clock::time_point queued_at;
    Event done;
  };

  [[nodiscard]] bool late(Clock::time_point since, double grace = 0) const {
    return std::chrono::duration<double>(Clock::now() - since).count() > timeout_ + grace;
  }

  [[nodiscard]] std::string silence() const {
    return concat("no answer within ", timeout_,
                  " s: a peer is dead or stuck, or is not making the same calls");
  }

  /// Needs `inside_`, which guards the events.
  void track(char const* operation, cudaStream_t stream) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(stream, &capture), "querying the stream");
    if (capture != cudaStreamCaptureStatusNone) return;
    if (spare_.empty()) spare_.push_back(make_event());
    check_cuda(cudaEventRecord(spare_.back().get(), stream), "recording an event");
    queued_.push_back({{operation, Clock::now()}, Clock::now(), std::move(spare_.back())});
    spare_.pop_back();
  }

  // The members below need `mutex_`.

  void abort(char const* operation, std::string const& reason) {
    if (failed_) return;
    failure_ = concat("keel: NCCL ", operation, " failed on rank ", rank_, ": ", reason);
    failed_ = true;
    ncclCommAbort(comm_);
  }

  void inspect() {
    // Only one thread may be inside NCCL. The exception is a blocking communicator's call that
    // never returns, which nothing but an abort can end.
    std::unique_lock const inside(inside_, std::try_to_lock);
    if (!inside) {
      if (calling_ && late(calling_->since, 1)) abort(calling_->operation, silence());
      return;
    }
    // Young collectives are left alone, so that the watcher stays out of the current step's way.
    auto const old = Clock::now() - std::chrono::duration<double>(least(timeout_ / 8, 20.0));
    while (!queued_.empty() && queued_.front().queued_at < old &&
           cudaEventQuery(queued_.front().done.get()) == cudaSuccess) {
      spare_.push_back(std::move(queued_.front().done));
      queued_.pop_front();
      if (!queued_.empty()) queued_.front().call.since = Clock::now();
    }
    if (queued_.empty()) return;
    Call const oldest = queued_.front().call;
    ncclResult_t result = ncclSuccess;
    ncclCommGetAsyncError(comm_, &result);
    if (result != ncclSuccess && result != ncclInProgress)
      abort(oldest.operation, ncclGetErrorString(result));
    if (late(oldest.since)) abort(oldest.operation, silence());
  }

  void watch(int device) {
    cudaSetDevice(device);
    // Or a query here would spoil a capture that the program has begun.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    std::chrono::duration<double> const tick(least(timeout_ / 8, 1.0));
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, tick, [this] { return closing_ || failed_; })) inspect();
  }

  ncclComm_t comm_;
  bool owned_;
  int rank_;
  double timeout_;
  std::mutex inside_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool closing_ = false;
  std::optional<Call> calling_;
  std::deque<Queued> queued_;
  std::vector<Event> spare_;
  std::string failure_;
  std::atomic<bool> failed_ = false;
  std::thread watcher_;
};

}  // namespace keel::detail

#pragma once

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <keel/comm/detail/nccl_lifetime.cuh>
#include <keel/comm/detail/nccl_replays.cuh>
#include <keel/core/communicator.hpp>
#include <keel/cuda/detail/streams.cuh>

namespace keel::detail {

inline std::string nccl_failure(char const* operation, int rank, ncclResult_t result,
                                double timeout) {
  return concat("keel: NCCL ", operation, " failed on rank ", rank, ": ",
                result != nccl_in_progress
                    ? ncclGetErrorString(result)
                    : concat("no answer within ", timeout,
                             " s: a peer is dead or stuck, or is not making the same calls"));
}

/// Makes a communicator's calls, and aborts it when one of them makes no progress.
///
/// That takes a thread: a stuck collective stalls its stream, and the program may then be blocked
/// in any CUDA call at all, a launch included.
class NcclGuard {
 public:
  NcclGuard(ncclComm_t comm, bool owned, int rank, double timeout_seconds)
      : comm_(comm),
        owned_(owned),
        rank_(rank),
        timeout_(timeout_seconds),
        device_(current_device()) {
    watcher_ = std::thread([this] { watch(); });
  }
  NcclGuard(NcclGuard const&) = delete;
  NcclGuard& operator=(NcclGuard const&) = delete;

  ~NcclGuard() {
    // Peers may need what is still queued, and the watcher puts a limit on that.
    while (owned_ && !failed_ && is_busy())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    {
      std::lock_guard const lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    watcher_.join();
    Seconds const grace(least(timeout_ / 8, 15.0));
    try {
      if (aborted_.valid()) aborted_.wait_for(grace);
      if (owned_ && !failed_) end_nccl(comm_, device_, grace);
    } catch (...) {  // NOLINT(bugprone-empty-catch): with no thread to be had, it is left as it is.
    }
  }

  [[nodiscard]] ncclComm_t get() const { return comm_; }

  [[nodiscard]] bool failed() const { return failed_; }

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
    bool const captured = stream && is_captured(*stream);
    if (captured) replays_.count_start(*stream);
    ncclResult_t result = ncclSuccess;
    std::exception_ptr thrown;  // By the program's own calls.
    try {
      result = calls();
    } catch (...) {
      thrown = std::current_exception();
    }
    while (result == nccl_in_progress && !failed_ && !late(calling_->since)) {
      std::this_thread::yield();
      ncclCommGetAsyncError(comm_, &result);
    }
    // Recording blocks when the launch queue is full, so the watcher must be free to abort.
    if (result == ncclSuccess && !failed_ && stream)
      captured ? replays_.count_end(*stream) : track(operation, *stream);
    std::lock_guard const lock(mutex_);
    calling_.reset();
    if (result != ncclSuccess) abort(operation, result);
    check();
    if (thrown) std::rethrow_exception(thrown);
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

  static bool is_captured(cudaStream_t stream) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(stream, &capture), "querying the stream");
    return capture != cudaStreamCaptureStatusNone;
  }

  [[nodiscard]] bool is_busy() {
    std::lock_guard const inside(inside_);
    return (!queued_.empty() && cudaEventQuery(queued_.back().done.get()) == cudaErrorNotReady) ||
           replays_.running_since();
  }

  /// Needs `inside_`, which guards the events.
  void track(char const* operation, cudaStream_t stream) {
    if (spare_.empty()) spare_.push_back(make_event());
    check_cuda(cudaEventRecord(spare_.back().get(), stream), "recording an event");
    queued_.push_back({{operation, Clock::now()}, Clock::now(), std::move(spare_.back())});
    spare_.pop_back();
  }

  // The members below need `mutex_`.

  /// The abort frees the streams at once, but may never return, so no lock waits for it.
  void abort(char const* operation, ncclResult_t result) {
    if (failed_) return;
    failure_ = nccl_failure(operation, rank_, result, timeout_);
    failed_ = true;
    aborted_ = abort_nccl(comm_, device_);
  }

  void inspect() {
    // Only one thread may be inside NCCL. The exception is a blocking communicator's call that
    // never returns, which nothing but an abort can end.
    std::unique_lock const inside(inside_, std::try_to_lock);
    if (!inside) {
      if (calling_ && late(calling_->since, least(timeout_ / 16, 1.0)))
        abort(calling_->operation, nccl_in_progress);
      return;
    }
    if (auto const since = replays_.running_since(); since && late(*since))
      return abort("collective of a graph", nccl_in_progress);
    // Young collectives are left alone, so that the watcher stays out of the current step's way.
    auto const old = Clock::now() - Seconds(least(timeout_ / 32, 20.0));
    while (!queued_.empty() && queued_.front().queued_at < old &&
           cudaEventQuery(queued_.front().done.get()) == cudaSuccess) {
      spare_.push_back(std::move(queued_.front().done));
      queued_.pop_front();
      if (!queued_.empty()) queued_.front().call.since = Clock::now();
    }
    if (queued_.empty()) return;
    Call const oldest = queued_.front().call;
    ncclResult_t result = ncclSuccess;
    // The owner of a borrowed communicator may be inside NCCL.
    if (owned_) ncclCommGetAsyncError(comm_, &result);
    if (result != ncclSuccess && result != nccl_in_progress) abort(oldest.operation, result);
    if (late(oldest.since)) abort(oldest.operation, nccl_in_progress);
  }

  void watch() {
    cudaSetDevice(device_);
    // Or a query here would spoil a capture that the program has begun.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    Seconds const tick(least(timeout_ / 32, 1.0));
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, tick, [this] { return closing_ || failed_; })) inspect();
  }

  ncclComm_t comm_;
  bool owned_;
  int rank_;
  double timeout_;
  int device_;
  std::mutex inside_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool closing_ = false;
  std::optional<Call> calling_;
  std::deque<Queued> queued_;
  std::vector<Event> spare_;
  ReplayWatch replays_;  ///< Needs `inside_`.
  std::future<ncclResult_t> aborted_;
  std::string failure_;
  std::atomic<bool> failed_ = false;
  std::thread watcher_;
};

}  // namespace keel::detail

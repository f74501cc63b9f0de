#pragma once

#include <nccl.h>

#include <chrono>
#include <concepts>
#include <future>
#include <optional>
#include <thread>
#include <type_traits>
#include <utility>

#include <keel/cuda/error.cuh>

// Making and ending a communicator. Any of these calls can block for good: on a dead peer, or on a
// CUDA graph that holds a collective. So they run on threads that can be left behind.
namespace keel::detail {

using Seconds = std::chrono::duration<double>;

/// `ncclInProgress`, which headers before 2.14 lack.
inline constexpr auto nccl_in_progress = static_cast<ncclResult_t>(7);

/// That of the library, which may not be the header's.
inline int nccl_version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

/// Its future, unlike that of `std::async`, does not wait when it is destroyed.
template <std::invocable Work>
std::future<std::invoke_result_t<Work>> run_detached(int device, Work work) {
  std::packaged_task<std::invoke_result_t<Work>()> task([device, work] {
    cudaSetDevice(device);
    return work();
  });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  return device;
}

struct NcclStart {
  ncclResult_t result;  ///< In progress if it is to be polled, or with no `comm` if time ran out.
  ncclComm_t comm = nullptr;
};

/// Non-blocking communicators came with 2.14, and up to 2.26 can hang in a healthy job.
inline NcclStart start_nccl(ncclUniqueId id, int rank, int size, Seconds limit) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 14, 0)
  if (nccl_version() >= NCCL_VERSION(2, 27, 0)) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    ncclResult_t const result = ncclCommInitRankConfig(&comm, size, id, rank, &config);
    return {result, comm};
  }
#endif
  auto started = run_detached(current_device(), [=] {
    ncclComm_t comm = nullptr;
    ncclResult_t const result = ncclCommInitRank(&comm, size, id, rank);
    return NcclStart{result, comm};
  });
  if (started.wait_for(limit) != std::future_status::ready) return {nccl_in_progress};
  return started.get();
}

inline std::future<ncclResult_t> abort_nccl(ncclComm_t comm, int device) {
  return run_detached(device, [comm] { return ncclCommAbort(comm); });
}

/// Ends a communicator that has no work left, within about twice `grace`.
inline void end_nccl(ncclComm_t comm, int device, Seconds grace) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 14, 0)
  if (nccl_version() >= NCCL_VERSION(2, 14, 0)) {
    // It stops polling before the abort below, which frees the communicator.
    auto const end = std::chrono::steady_clock::now() + grace / 2;
    auto finalized = run_detached(device, [comm, end] {
      ncclResult_t result = ncclCommFinalize(comm);
      while (result == nccl_in_progress && std::chrono::steady_clock::now() < end) {
        ncclCommGetAsyncError(comm, &result);
        std::this_thread::yield();
      }
      return result;
    });
    if (finalized.wait_for(grace) != std::future_status::ready || finalized.get() != ncclSuccess) {
      abort_nccl(comm, device).wait_for(grace);
      return;
    }
  }
#endif
  run_detached(device, [comm] { return ncclCommDestroy(comm); }).wait_for(grace);
}

}  // namespace keel::detail

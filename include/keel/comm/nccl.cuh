#pragma once

#include <nccl.h>

#include <concepts>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <memory>
#include <string>
#include <thread>

#include <keel/comm/detail/nccl_guard.cuh>
#include <keel/comm/detail/rendezvous.hpp>
#include <keel/cpu/backend.hpp>

namespace keel {

/// Settings of an `Nccl`.
struct NcclOptions {
  /// The longest that one collective may take, counted from the end of the one before.
  double timeout_seconds = 600;
};

/// The CUDA back end's communicator, on the current device. Use one device for each process.
///
/// When a collective fails or passes the time limit, keel aborts the communicator, even a borrowed
/// one, and throws `CommError` from its next call. Apart from that abort, it touches a borrowed
/// one only inside its own calls. Make yours through `call`, which knows of an abort.
class Nccl {
 public:
  /// Borrows a communicator, blocking or not. Borrow it once, and copy this handle.
  /// @throws std::invalid_argument for a null `comm` or a bad time limit; CommError if NCCL fails.
  explicit Nccl(ncclComm_t comm, NcclOptions options = {}) {
    detail::check_timeout(options.timeout_seconds);
    if (comm == nullptr) detail::refuse("keel::Nccl was given a null communicator");
    check_start(ncclCommUserRank(comm, &rank_));
    check_start(ncclCommCount(comm, &size_));
    guard_ = std::make_shared<detail::NcclGuard>(comm, false, rank_, options.timeout_seconds);
  }

  /// Creates a communicator of the same ranks as `host`, usually a `keel::Mpi`. Collective.
  /// @throws CommError if NCCL fails, or a peer does not join in time.
  template <Communicator<Cpu> Host>
  static Nccl create(Host host, NcclOptions options = {}) {
    ncclUniqueId id = new_id(host.rank());
    host.broadcast(Cpu{}, &id, sizeof id, 0);
    while (!host.ready()) std::this_thread::yield();
    return {id, host.rank(), host.size(), options};
  }

  /// Creates a communicator through files whose names start with `path`, in a folder that all ranks
  /// see. Files that an earlier run left are ignored; two jobs at once need different paths.
  /// Collective.
  /// @throws std::invalid_argument for a rank outside the world; CommError if NCCL fails, or a peer
  /// does not join in time.
  static Nccl create(std::filesystem::path const& path, Launch launch = detect_launch(),
                     NcclOptions options = {}) {
    if (launch.rank < 0 || launch.rank >= launch.world) {
      detail::refuse("rank ", launch.rank, " is outside a world of ", launch.world);
    }
    ncclUniqueId id = new_id(launch.rank);
    std::string const shared = detail::Rendezvous(path, launch, options.timeout_seconds)
                                   .broadcast(std::string(id.internal, sizeof id.internal));
    std::memcpy(id.internal, shared.data(), sizeof id.internal);
    return {id, launch.rank, launch.world, options};
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// True at once, since collectives are in stream order. Throws `CommError` after a failure.
  [[nodiscard]] bool ready() const {
    guard_->check();
    return true;
  }

  /// Whether keel has aborted the communicator, which must then be neither used nor destroyed.
  [[nodiscard]] bool aborted() const { return guard_->failed(); }

  /// Makes NCCL calls of your own, one thread at a time and under the time limit. `calls` queues
  /// work on `stream`, and returns NCCL's result.
  /// @throws CommError if that is a failure, or the communicator has been aborted.
  template <std::invocable<ncclComm_t> Calls>
  void call(cudaStream_t stream, Calls calls) const {
    guard_->call("call of the program's", stream, [&] { return calls(comm()); });
  }

  void broadcast(Cuda on, void* data, std::size_t bytes, int root) const {
    guard_->call("broadcast", on.stream, [&] {
      return ncclBroadcast(data, data, bytes, ncclInt8, root, comm(), on.stream);
    });
  }

  void all_gather(Cuda on, void const* mine, void* all, std::size_t bytes) const {
    guard_->call("all-gather", on.stream,
                 [&] { return ncclAllGather(mine, all, bytes, ncclInt8, comm(), on.stream); });
  }

  /// Grouped sends and receives, which is what `ncclAlltoAll` does in the versions that have it.
  void all_to_all(Cuda on, void const* from, void* to, std::size_t bytes) const {
    guard_->call("all-to-all", on.stream, [&] {
      ncclGroupStart();
      for (int peer = 0; peer < size_; ++peer) {
        std::size_t const at = static_cast<std::size_t>(peer) * bytes;
        ncclSend(static_cast<char const*>(from) + at, bytes, ncclInt8, peer, comm(), on.stream);
        ncclRecv(static_cast<char*>(to) + at, bytes, ncclInt8, peer, comm(), on.stream);
      }
      return ncclGroupEnd();  // It returns the group's first error.
    });
  }

  void reduce_scatter(Cuda on, float* values, std::size_t count) const {
    guard_->call("reduce-scatter", on.stream, [&] {
      float* const own = values + static_cast<std::size_t>(rank_) * count;
      return ncclReduceScatter(values, own, count, ncclFloat, ncclSum, comm(), on.stream);
    });
  }

  void all_reduce(Cuda on, float* values, std::size_t count) const {
    guard_->call("all-reduce", on.stream, [&] {
      return ncclAllReduce(values, values, count, ncclFloat, ncclSum, comm(), on.stream);
    });
  }

 private:
  Nccl(ncclUniqueId id, int rank, int size, NcclOptions options) : rank_(rank), size_(size) {
    detail::check_timeout(options.timeout_seconds);
    auto const [result, created] =
        detail::start_nccl(id, rank, size, detail::Seconds(options.timeout_seconds));
    if (created == nullptr || (result != ncclSuccess && result != detail::nccl_in_progress))
      throw CommError(detail::nccl_failure("start-up", rank, result, options.timeout_seconds));
    guard_ = std::make_shared<detail::NcclGuard>(created, true, rank, options.timeout_seconds);
    guard_->call("start-up", std::nullopt, [] { return detail::nccl_in_progress; });
  }

  static ncclUniqueId new_id(int rank) {
    ncclUniqueId id{};
    if (rank == 0) check_start(ncclGetUniqueId(&id));
    return id;
  }

  static void check_start(ncclResult_t result) {
    if (result == ncclSuccess) return;
    throw CommError(detail::concat("keel: NCCL start-up failed: ", ncclGetErrorString(result)));
  }

  [[nodiscard]] ncclComm_t comm() const { return guard_->get(); }

  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<detail::NcclGuard> guard_;
};

static_assert(Communicator<Nccl, Cuda>);

}  // namespace keel

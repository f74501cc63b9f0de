#pragma once

#include <concepts>
#include <cstddef>
#include <stdexcept>

#include <keel/core/backend.hpp>

namespace keel {

/// A peer died or is stuck, or the network failed. The training state may be torn, and the
/// communicator cannot be used again: end the process.
class CommError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A copyable handle to a group of ranks, whatever back end it serves.
template <class C>
concept RankGroup = std::copyable<C> && requires(C group) {
  { group.rank() } -> std::convertible_to<int>;
  { group.size() } -> std::convertible_to<int>;
  { group.ready() } -> std::same_as<bool>;
};

/// Collectives on the memory of back end `B`. Sizes are of one rank's part: bytes, or floats for
/// the two sums. The last argument of `broadcast` is the sending rank.
///
/// Each call starts an operation, in order with the back end's other work. keel then calls
/// `ready()` until it is true before it touches the buffers or starts another; on a stream that may
/// be at once. `ready()` throws `CommError` after a failure. In `all_gather`, `mine` may be the
/// rank's own part of `all`. `reduce_scatter` leaves each rank's sums in its own part, and the
/// other parts undefined.
template <class C, class B>
concept Communicator = RankGroup<C> && requires(C comm, B backend, void const* mine, void* all,
                                                float* values, std::size_t size) {
  comm.broadcast(backend, all, size, 0);
  comm.all_gather(backend, mine, all, size);
  comm.all_to_all(backend, mine, all, size);
  comm.reduce_scatter(backend, values, size);
  comm.all_reduce(backend, values, size);
};

namespace detail {

inline void check_timeout(double seconds) {
  check_setting("the communicator's time limit", seconds, seconds > 0 && seconds <= 1e9,
                "above 0 and at most 1e9 seconds");
}

}  // namespace detail
}  // namespace keel

#pragma once

#include <mpi.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <keel/core/communicator.hpp>
#include <keel/cpu/detail/streams.hpp>

namespace keel {

/// Settings of an `Mpi`.
struct MpiOptions {
  double timeout_seconds = 600;  ///< The longest that a rank waits for one collective.
  /// Larger transfers are split, because MPI counts are `int`. From 4 to 2^30.
  std::size_t max_message_bytes = std::size_t{1} << 30;
};

/// The CPU back end's communicator. The program initialises MPI, with `MPI_THREAD_FUNNELED` if it
/// has threads, and finalises it. After a `CommError`, call `MPI_Abort` or exit without finalising.
class Mpi {
 public:
  /// Collective. keel talks on a duplicate of `comm`, so the program's own messages cannot mix in.
  /// @throws std::invalid_argument for a null `comm`, an option out of range, or if MPI is not
  /// initialised; CommError if a peer does not join in time.
  explicit Mpi(MPI_Comm comm = MPI_COMM_WORLD, MpiOptions options = {})
      : state_(std::make_shared<State>()) {
    detail::check_timeout(options.timeout_seconds);
    if (options.max_message_bytes < 4 || options.max_message_bytes > std::size_t{1} << 30) {
      detail::refuse("max_message_bytes must be between 4 and 2^30, but is ",
                     options.max_message_bytes);
    }
    int initialised = 0;
    MPI_Initialized(&initialised);
    if (initialised == 0) detail::refuse("keel::Mpi needs MPI_Init_thread to have been called");
    if (comm == MPI_COMM_NULL) detail::refuse("keel::Mpi was given MPI_COMM_NULL");
    state_->options = options;
    check(MPI_Comm_rank(comm, &state_->rank));
    check(MPI_Comm_size(comm, &state_->size));
    check(MPI_Comm_idup(comm, &state_->comm, start("start-up")));
    while (!ready()) std::this_thread::yield();
    check(MPI_Comm_set_errhandler(state_->comm, MPI_ERRORS_RETURN));
  }

  [[nodiscard]] int rank() const { return state_->rank; }
  [[nodiscard]] int size() const { return state_->size; }

  /// Advances the last collective, and says whether it is over. Throws `CommError` after a failure.
  [[nodiscard]] bool ready() const {
    State& s = *state_;
    if (!s.failure.empty()) throw CommError(s.failure);
    if (s.requests.empty()) return true;
    int done = 0;
    check(MPI_Testall(static_cast<int>(s.requests.size()), s.requests.data(), &done,
                      MPI_STATUSES_IGNORE));
    if (done == 0) {
      // A long gap between polls is this rank's own work, during which MPI may not have advanced.
      Clock::time_point const now = Clock::now();
      std::chrono::duration<double> const gap = now - std::exchange(s.polled, now);
      s.waited += detail::least(gap.count(), s.options.timeout_seconds / 16);
      if (s.waited > s.options.timeout_seconds) {
        fail(detail::concat("no answer within ", s.options.timeout_seconds,
                            " s: a peer is dead or stuck, or is not making the same calls"));
      }
      return false;
    }
    s.requests.clear();
    if (s.afterwards) std::exchange(s.afterwards, nullptr)();
    return true;
  }

  // The collectives of `Communicator`. Each throws `CommError` after a failure.
  void broadcast(Cpu /*backend*/, void* data, std::size_t bytes, int root) const {
    split(bytes, 1, [&](std::size_t at, int count) {
      check(MPI_Ibcast(static_cast<char*>(data) + at, count, MPI_BYTE, root, state_->comm,
                       start("broadcast")));
    });
  }

  void all_gather(Cpu /*backend*/, void const* mine, void* all, std::size_t bytes) const {
    bool const in_place =
        mine == static_cast<char*>(all) + static_cast<std::size_t>(rank()) * bytes;
    split_strided(bytes, [&](std::size_t at, MPI_Datatype part) {
      return MPI_Iallgather(in_place ? MPI_IN_PLACE : static_cast<char const*>(mine) + at, 1, part,
                            static_cast<char*>(all) + at, 1, part, state_->comm,
                            start("all-gather"));
    });
  }

  void all_to_all(Cpu /*backend*/, void const* from, void* to, std::size_t bytes) const {
    split_strided(bytes, [&](std::size_t at, MPI_Datatype part) {
      return MPI_Ialltoall(static_cast<char const*>(from) + at, 1, part,
                           static_cast<char*>(to) + at, 1, part, state_->comm, start("all-to-all"));
    });
  }

  void reduce_scatter(Cpu /*backend*/, float* values, std::size_t count) const {
    if (count == 0) return;
    auto const part = [=](int owner) { return values + static_cast<std::size_t>(owner) * count; };
    if (static_cast<std::size_t>(size()) * count * sizeof(float) <=
        state_->options.max_message_bytes) {
      check(MPI_Ireduce_scatter_block(MPI_IN_PLACE, values, static_cast<int>(count), MPI_FLOAT,
                                      MPI_SUM, state_->comm, start("reduce-scatter")));
      // MPI leaves the sums at the start of the buffer.
      state_->afterwards = [=, own = part(rank())] {
        std::memmove(own, values, count * sizeof(float));
      };
      return;
    }
    for (int owner = 0; owner < size(); ++owner) {
      split(count, sizeof(float), [&](std::size_t at, int length) {
        float* const data = part(owner) + at;
        check(MPI_Ireduce(owner == rank() ? MPI_IN_PLACE : data, owner == rank() ? data : nullptr,
                          length, MPI_FLOAT, MPI_SUM, owner, state_->comm,
                          start("reduce-scatter")));
      });
    }
  }

  void all_reduce(Cpu /*backend*/, float* values, std::size_t count) const {
    split(count, sizeof(float), [&](std::size_t at, int length) {
      check(MPI_Iallreduce(MPI_IN_PLACE, values + at, length, MPI_FLOAT, MPI_SUM, state_->comm,
                           start("all-reduce")));
    });
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct State {
    MPI_Comm comm = MPI_COMM_NULL;
    int rank = 0;
    int size = 1;
    MpiOptions options;
    std::vector<MPI_Request> requests;
    std::function<void()> afterwards;
    char const* operation = "start-up";
    Clock::time_point polled;
    double waited = 0;
    std::string failure;

    State() = default;
    State(State const&) = delete;
    State& operator=(State const&) = delete;
    ~State() {
      int finalised = 0;
      MPI_Finalized(&finalised);
      if (finalised == 0 && failure.empty() && comm != MPI_COMM_NULL) MPI_Comm_free(&comm);
    }
  };

  [[nodiscard]] MPI_Request* start(char const* operation) const {
    if (!state_->failure.empty()) throw CommError(state_->failure);
    state_->operation = operation;
    state_->polled = Clock::now();
    state_->waited = 0;
    return &state_->requests.emplace_back(MPI_REQUEST_NULL);
  }

  template <std::invocable<std::size_t, int> Send>
  void split(std::size_t count, std::size_t element_bytes, Send send) const {
    std::size_t const most = state_->options.max_message_bytes / element_bytes;
    for (std::size_t at = 0; at < count; at += most)
      send(at, static_cast<int>(detail::least(most, count - at)));
  }

  /// Each piece is one element of a type whose extent is a rank's whole part.
  template <std::invocable<std::size_t, MPI_Datatype> Send>
  void split_strided(std::size_t bytes, Send send) const {
    split(bytes, 1, [&](std::size_t at, int count) {
      MPI_Datatype run = MPI_DATATYPE_NULL;
      MPI_Datatype part = MPI_DATATYPE_NULL;
      check(MPI_Type_contiguous(count, MPI_BYTE, &run));
      check(MPI_Type_create_resized(run, 0, static_cast<MPI_Aint>(bytes), &part));
      check(MPI_Type_commit(&part));
      int const code = send(at, part);
      MPI_Type_free(&part);
      MPI_Type_free(&run);
      check(code);
    });
  }

  void check(int code) const {
    if (code == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    fail(text.data());
  }

  [[noreturn]] void fail(std::string const& reason) const {
    state_->failure =
        detail::concat("keel: MPI ", state_->operation, " failed on rank ", rank(), ": ", reason);
    throw CommError(state_->failure);
  }

  std::shared_ptr<State> state_;
};

static_assert(Communicator<Mpi, Cpu>);

}  // namespace keel

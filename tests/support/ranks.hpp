#pragma once

// Runs ranks as threads: over NCCL, with a device for each, or over a `ThreadComm`. Catch2's
// assertions are not thread-safe, so ranks return what they saw.

#if defined(__CUDACC__)
#include <keel/comm/nccl.cuh>
#endif

#include <chrono>
#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "support/array.hpp"
#include "support/thread_comm.hpp"

namespace test {

/// Holds up what is queued next.
inline void stall([[maybe_unused]] Backend on) {
  auto const sleep = [](void* /*unused*/) {
    std::this_thread::sleep_for(std::chrono::microseconds(300));
  };
#if defined(__CUDACC__)
  cudaLaunchHostFunc(on.stream, sleep, nullptr);
#else
  sleep(nullptr);
#endif
}

#if defined(__CUDACC__)
using RealComm = keel::Nccl;
#else
using RealComm = ThreadComm;
#endif

/// Notes each collective, and can be told to be slow.
struct SpyComm {
  struct Notes {
    std::string calls;
    bool slow = false;
    int polls = 0;
  };

  RealComm real;
  std::shared_ptr<Notes> notes = std::make_shared<Notes>();

  [[nodiscard]] int rank() const { return real.rank(); }
  [[nodiscard]] int size() const { return real.size(); }
  [[nodiscard]] bool ready() const { return (!notes->slow || ++notes->polls > 20) && real.ready(); }

  void broadcast(Backend on, void* data, std::size_t bytes, int root) const {
    real.broadcast(note(on, "broadcast", bytes), data, bytes, root);
  }
  void all_gather(Backend on, void const* mine, void* all, std::size_t bytes) const {
    real.all_gather(note(on, "all_gather", bytes), mine, all, bytes);
  }
  void all_to_all(Backend on, void const* from, void* to, std::size_t bytes) const {
    real.all_to_all(note(on, "all_to_all", bytes), from, to, bytes);
  }
  void reduce_scatter(Backend on, float* values, std::size_t count) const {
    real.reduce_scatter(note(on, "reduce_scatter", count), values, count);
  }
  void all_reduce(Backend on, float* values, std::size_t count) const {
    real.all_reduce(note(on, "all_reduce", count), values, count);
  }

 private:
  Backend note(Backend on, char const* name, std::size_t size) const {
    notes->calls += keel::detail::concat(name, ":", size, " ");
    notes->polls = 0;
    if (notes->slow) stall(on);
    return on;
  }
};

struct Rank {
  int number;
  Backend backend;
  SpyComm comm;

  [[nodiscard]] keel::detail::Device<Backend> device() const {
    return keel::detail::Device<Backend>(backend);
  }

  /// A copy in the back end's memory, which lasts as long as the rank.
  template <keel::Element T>
  T* hold(std::vector<T> const& values) {
    void* const data =
        held.emplace_back(device(), values.size() * sizeof(T), keel::detail::Lifetime::state)
            .data();
    write(static_cast<T*>(data), values);
    return static_cast<T*>(data);
  }
  template <keel::Element T>
  void write(T* to, std::vector<T> const& values) const {
    device().upload(to, values.data(), values.size() * sizeof(T));
  }
  template <keel::Element T>
  std::vector<float> read(T const* from, std::int64_t count) const {
    std::vector<T> const values = keel::detail::fetch(device(), from, count);
    return {values.begin(), values.end()};
  }

  std::vector<keel::detail::Buffer<Backend>> held = {};
};

inline void run_rank(ThreadComm const& host, std::function<void(Rank&)> const& work) {
#if defined(__CUDACC__)
  cudaStream_t stream = nullptr;
  cudaSetDevice(host.rank());
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> const owner(stream, cudaStreamDestroy);
  Rank rank{host.rank(), {stream}, {keel::Nccl::create(host, {.timeout_seconds = 60})}};
#else
  Rank rank{host.rank(), {.threads = 1}, {host}};
#endif
  work(rank);
}

/// The message of what each rank threw, or an empty one.
inline std::vector<std::string> errors_on_ranks(int world, std::function<void(Rank&)> const& work) {
  static_cast<void>(backend());
#if defined(__CUDACC__)
  int devices = 0;
  cudaGetDeviceCount(&devices);
  if (devices < world) skip("this test needs " + std::to_string(world) + " devices");
#endif
  std::vector<std::string> errors(static_cast<std::size_t>(world));
  std::vector<std::thread> threads;
  for (ThreadComm const& host : ThreadComm::group(world)) {
    threads.emplace_back([&, host] {
      try {
        run_rank(host, work);
      } catch (std::exception const& error) {
        errors[static_cast<std::size_t>(host.rank())] = error.what();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

/// What `work` returned on each rank. None may throw.
template <std::invocable<Rank&> Work>
auto on_ranks(int world, Work work) {
  std::vector<std::invoke_result_t<Work, Rank&>> results(static_cast<std::size_t>(world));
  auto const errors = errors_on_ranks(
      world, [&](Rank& rank) { results[static_cast<std::size_t>(rank.number)] = work(rank); });
  for (std::string const& error : errors) {
    INFO(error);
    REQUIRE(error.empty());
  }
  return results;
}

}  // namespace test

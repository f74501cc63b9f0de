#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include <keel/cpu/backend.hpp>

namespace keel::detail {

/// The CPU's side queue runs on the caller's thread. Work waits in it only while a collective is
/// under way, which is how a collective overlaps the model.
template <>
class Streams<Cpu> {
 public:
  static constexpr bool asynchronous = false;

  Streams(Cpu backend, int marks, std::function<bool()> ready)
      : backend_(backend), ready_(std::move(ready)), marks_(static_cast<std::size_t>(marks)) {}
  Streams(Streams const&) = delete;
  Streams& operator=(Streams const&) = delete;

  [[nodiscard]] Cpu side() const { return backend_; }

  void follow() { advance(); }

  void enqueue(std::function<void()> work) {
    queue_.push_back(std::move(work));
    advance();
  }

  void mark(int id) {
    Mark& mark = marks_[static_cast<std::size_t>(id)];
    ++mark.queued;
    enqueue([&mark] { ++mark.reached; });
  }

  void await(int id) {
    Mark const& mark = marks_[static_cast<std::size_t>(id)];
    spin([&] {
      advance();
      return mark.reached == mark.queued;
    });
  }

  static void stamp(int /*id*/) {}
  static void wait(int /*id*/) {}

  /// Lets the collective that is under way finish with its buffers, and drops the rest.
  void abandon() noexcept {
    queue_.clear();
    try {
      spin(ready_);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the run is already over.
    }
  }

 private:
  struct Mark {
    std::int64_t queued = 0;
    std::int64_t reached = 0;
  };

  /// Yields at first, for latency, and then sleeps, so that a long wait leaves the core to others.
  template <std::predicate Done>
  static void spin(Done const& done) {
    for (std::int64_t tries = 0; !done(); ++tries) {
      if (tries < 20000) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  void advance() {
    while (ready_() && !queue_.empty()) {
      std::function<void()> const work = std::move(queue_.front());
      queue_.pop_front();
      work();
    }
  }

  Cpu backend_;
  std::function<bool()> ready_;
  std::vector<Mark> marks_;
  std::deque<std::function<void()>> queue_;
};

}  // namespace keel::detail

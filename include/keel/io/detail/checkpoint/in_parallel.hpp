#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace keel::detail::disk {

/// Runs tasks [0, count) on up to `threads` threads, the caller's among them. If any throw, it
/// throws what a plain loop would have.
inline void in_parallel(std::size_t count, int threads,
                        std::function<void(std::size_t)> const& task) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next = 0;
  auto const work = [&] {
    for (std::size_t i = next++; i < count; i = next++) {
      try {
        task(i);
      } catch (...) {
        errors[i] = std::current_exception();
        next = count;
      }
    }
  };
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < (std::min)(count, static_cast<std::size_t>(threads)))
      helpers.emplace_back(work);
  } catch (std::exception const&) {  // NOLINT(bugprone-empty-catch): fewer threads do it all.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  for (std::exception_ptr const& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace keel::detail::disk

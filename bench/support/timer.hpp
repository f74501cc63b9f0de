#pragma once

#include <chrono>
#include <functional>

namespace bench {

using Work = std::function<void()>;

/// Runs some work to its end and returns the seconds that it took.
using Timer = double (*)(Work const&);

inline double wall_seconds(Work const& work) {
  auto const start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace bench

#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <string>
#include <utility>

#include "support/timer.hpp"

namespace bench {

/// Reports a `race` of as many rounds as the run has iterations.
inline void measure(benchmark::State& state, Timer timer, Pair const& pair) {
  Race const result = race(timer, pair, static_cast<int>(state.max_iterations));
  for ([[maybe_unused]] auto const iteration : state) state.SetIterationTime(result.keel);
  state.counters["keel_GB/s"] = pair.bytes / result.keel / 1e9;
  state.counters["baseline_GB/s"] = pair.bytes / result.baseline / 1e9;
  state.counters["ratio"] = result.ratio;
}

/// Registers a run that allocates its own arrays, so that a filter saves their time and memory.
inline void add(std::string const& name, std::function<void(benchmark::State&)> const& run,
                int rounds = 21) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns it.
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Iterations(rounds)
      ->Unit(benchmark::kMillisecond);
}

inline void compare(std::string const& name, double bytes, Timer timer, Work keel, Work baseline) {
  add(name, [timer, pair = Pair{bytes, std::move(keel), std::move(baseline)}](
                benchmark::State& state) { measure(state, timer, pair); });
}

}  // namespace bench

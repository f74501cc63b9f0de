#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "support/timer.hpp"

namespace bench {

/// The model's size: $KEEL_BENCH_PARAMETERS, or else `usual`.
inline std::int64_t parameter_count(std::int64_t usual) {
  char const* const chosen = std::getenv("KEEL_BENCH_PARAMETERS");
  return chosen != nullptr ? static_cast<std::int64_t>(std::stod(chosen)) : usual;
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// keel and a baseline, which do the same work unless the baseline does `baseline_share` of it.
struct Pair {
  double bytes;
  Work keel;
  Work baseline;
  double baseline_share = 1;
};

/// Times keel and a baseline in turn, so that both meet the same machine, and reports the medians.
/// `ratio` is keel's speed as a share of the baseline's: the median over the pairs of runs.
inline void measure(benchmark::State& state, Timer timer, Pair const& pair) {
  timer(pair.keel);
  timer(pair.baseline);
  std::vector<double> ours;
  std::vector<double> theirs;
  std::vector<double> ratios;
  for ([[maybe_unused]] auto const iteration : state) {
    theirs.push_back(timer(pair.baseline) / pair.baseline_share);
    ours.push_back(timer(pair.keel));
    ratios.push_back(theirs.back() / ours.back());
    state.SetIterationTime(ours.back());
  }
  state.counters["keel_GB/s"] = pair.bytes / median(ours) / 1e9;
  state.counters["baseline_GB/s"] = pair.bytes / median(theirs) / 1e9;
  state.counters["ratio"] = median(ratios);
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

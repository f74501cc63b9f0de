#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

namespace bench {

using Work = std::function<void()>;

/// Runs some work to its end and returns the seconds that it took.
using Timer = double (*)(Work const&);

inline double wall_seconds(Work const& work) {
  auto const start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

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

/// Median seconds, and keel's speed as a share of the baseline's: the median over pairs of runs.
struct Race {
  double keel;
  double baseline;
  double ratio;
};

/// Times keel and a baseline in turn, so that both meet the same machine.
inline Race race(Timer timer, Pair const& pair, int rounds) {
  timer(pair.keel);
  timer(pair.baseline);
  std::vector<double> ours;
  std::vector<double> theirs;
  std::vector<double> ratios;
  for (int round = 0; round < rounds; ++round) {
    theirs.push_back(timer(pair.baseline) / pair.baseline_share);
    ours.push_back(timer(pair.keel));
    ratios.push_back(theirs.back() / ours.back());
  }
  return {median(ours), median(theirs), median(ratios)};
}

}  // namespace bench

// tune ROUNDS SIZE...: sweeps the step's launch shapes, work for each thread and cache hints, and
// prints this device's row for cuda/detail/tuning.cuh.
//
// A candidate's score is the geometric mean, over the sizes, of its bandwidth beside a copy's.

#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/step_kernels.cuh"

namespace {

using bench::cuda;
using bench::ElementwiseTuning;
using bench::StatsTuning;
using keel::detail::CacheHint;
using keel::detail::concat;
using Kernels = bench::StepKernels<keel::Fp32State>;
using Subject = bench::Subject<keel::Cuda>;

char const* text(CacheHint hint) {
  return std::array{"normal", "l2_only", "streaming"}[static_cast<std::size_t>(hint)];
}
std::string text(StatsTuning const& t) {
  return concat("{", t.threads, ", ", t.warps_per_sm, ", ", t.loads_in_flight, ", ", text(t.loads),
                ", ", t.most_waves, ", ", t.share_chunks ? "true" : "false", "}");
}
std::string text(ElementwiseTuning const& t) {
  return concat("{", t.threads, ", ", t.warps_per_sm, ", ", text(t.loads), ", ", text(t.stores),
                ", ", t.most_tiles, ", ", t.tail_ratio, "}");
}

struct Candidate {
  std::string tuning;
  std::function<void(Kernels const&)> launch;
  std::vector<double> ratios = {};  ///< By size.

  [[nodiscard]] double score() const {
    double logarithms = 0;
    for (double const ratio : ratios) logarithms += std::log(ratio);
    return std::exp(logarithms / static_cast<double>(ratios.size()));
  }
};
using Candidates = std::vector<Candidate>;

template <int Warps, int Loads, CacheHint Hint>
struct StatsKernel {
  KEEL_HD static constexpr StatsTuning on(int /*architecture*/) {
    return {0, Warps, Loads, Hint, 0, false};
  }

  static void add_to(Candidates& all) {
    for (int const threads : {64, 128, 256}) {
      for (int const waves : {1, 2, 6, 16}) {
        for (bool const share : {false, true}) {
          StatsTuning const tuning{threads, Warps, Loads, Hint, waves, share};
          all.push_back(
              {text(tuning), [=](auto& on) { on.template statistics<StatsKernel>(tuning); }});
        }
      }
    }
  }
};

template <int Warps, CacheHint Loads, CacheHint Stores>
struct UpdateKernel {
  KEEL_HD static constexpr ElementwiseTuning on(int /*architecture*/) {
    return {0, Warps, Loads, Stores, 0, 0};
  }

  static void add_to(Candidates& all) {
    for (int const threads : {64, 128, 256}) {
      for (int const tiles : {1, 4, 16}) {
        for (int const tail : {1, 10, 30}) {
          ElementwiseTuning const tuning{threads, Warps, Loads, Stores, tiles, tail};
          all.push_back(
              {text(tuning), [=](auto& on) { on.template update<UpdateKernel>(tuning); }});
        }
      }
    }
  }
};

// The first of each list is the table's present entry.

Candidates statistics_candidates() {
  using enum CacheHint;
  Candidates all{{text(bench::TunedStatistics::on(Kernels::architecture())),
                  [](auto& on) { on.statistics(); }}};
  StatsKernel<40, 4, normal>::add_to(all);
  StatsKernel<40, 4, l2_only>::add_to(all);
  StatsKernel<40, 4, streaming>::add_to(all);
  StatsKernel<48, 2, normal>::add_to(all);
  StatsKernel<32, 8, normal>::add_to(all);
  return all;
}

Candidates update_candidates() {
  using enum CacheHint;
  Candidates all{
      {text(bench::TunedUpdate::on(Kernels::architecture())), [](auto& on) { on.update(); }}};
  UpdateKernel<20, streaming, streaming>::add_to(all);
  UpdateKernel<20, normal, normal>::add_to(all);
  UpdateKernel<20, l2_only, l2_only>::add_to(all);
  UpdateKernel<20, normal, streaming>::add_to(all);
  UpdateKernel<16, streaming, streaming>::add_to(all);
  return all;
}

/// No tuning may change a bit.
void check_bits(Candidates const& all) {
  constexpr std::int64_t count = 45001;
  Subject subject(cuda, count);
  Kernels kernels(subject.arrays());
  kernels.target.sm_count = 1;  // So that this small a model makes several waves.
  auto const start = subject.bits();
  auto const result_of = [&](Candidate const& candidate) {
    subject.restore(start);
    candidate.launch(kernels);
    return std::pair(subject.bits(), kernels.take_record());
  };
  auto const expected = result_of(all.front());
  if (expected == std::pair(start, kernels.take_record()))
    throw std::runtime_error("a kernel did nothing");
  for (Candidate const& candidate : all) {
    if (result_of(candidate) != expected)
      throw std::runtime_error(candidate.tuning + " gives other bits than " + all.front().tuning);
  }
}

/// Rounds go over all candidates in turn, so that a drifting clock favours none.
void time_all(Candidates& all, Kernels const& kernels, bench::Work const& after, double bytes,
              bench::Copy const& copy, int rounds) {
  std::vector<std::vector<double>> seconds(all.size());
  std::vector<double> copies;
  for (Candidate const& candidate : all) candidate.launch(kernels);
  for (int round = 0; round < rounds; ++round) {
    copies.push_back(bench::device_seconds([&] { copy(); }));
    for (std::size_t i = 0; i < all.size(); ++i) {
      seconds[i].push_back(bench::device_seconds([&] {
        all[i].launch(kernels);
        after();
      }));
    }
  }
  double const at_copy_speed = bench::median(copies) * bytes / bench::Copy::bytes;
  for (std::size_t i = 0; i < all.size(); ++i)
    all[i].ratios.push_back(at_copy_speed / bench::median(seconds[i]));
}

void print(char const* label, Candidate const& candidate) {
  std::printf("  %-10s %-44s", label, candidate.tuning.c_str());
  for (double const ratio : candidate.ratios) std::printf(" %5.2f", ratio);
  std::printf("  score %.3f\n", candidate.score());
}

/// The present entry stays unless another is clearly better.
std::string choose(char const* kernel, Candidates all) {
  std::printf("%s:\n", kernel);
  Candidate const present = all.front();
  print("present", present);
  std::ranges::sort(all, std::greater{}, &Candidate::score);
  for (std::size_t i = 0; i < 5; ++i) print(i == 0 ? "best" : "", all[i]);
  print("worst", all.back());
  return (all.front().score() > 1.01 * present.score() ? all.front() : present).tuning;
}

}  // namespace

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (argc < 3) {
    std::fputs("usage: tune ROUNDS SIZE...\n", stderr);
    return 2;
  }
  int const rounds = std::stoi(argv[1]);
  Candidates statistics = statistics_candidates();
  Candidates updates = update_candidates();
  check_bits(statistics);
  check_bits(updates);
  std::printf("%s: %zu tunings give the same bits\n", bench::device_properties().name,
              statistics.size() + updates.size());

  std::string row;
  for (std::int64_t const count : bench::sizes_that_fit({argv + 2, argv + argc})) {
    std::printf("\nBandwidth beside a copy's, with a column added for %ld parameters\n", count);
    Subject const subject(cuda, count);
    Kernels const kernels(subject.arrays());
    bench::Copy const copy(count);
    double const update_bytes = bench::update_bytes<keel::Fp32State>;
    if (2 * count <= bench::device_properties().l2CacheSize) {
      // What statistics leave in the cache shows in the update's time.
      time_all(statistics, kernels, [&] { kernels.update(); }, 2 + update_bytes, copy, rounds);
    } else {
      time_all(statistics, kernels, [] {}, 2, copy, rounds);
    }
    time_all(updates, kernels, [] {}, update_bytes, copy, rounds);
    row = choose("statistics", statistics) + ", ";
    row += choose("update", updates);
  }
  if (row.empty()) return 1;
  std::printf("\nThe row for include/keel/cuda/detail/tuning.cuh:\n      {%d, %s},\n",
              Kernels::architecture(), row.c_str());
} catch (std::exception const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

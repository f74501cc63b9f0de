#include <deque>
#include <string>

#include "cpu/same_bytes.hpp"
#include "support/subject.hpp"

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  std::int64_t const count = bench::parameter_count(std::int64_t{64} << 20);
  benchmark::AddCustomContext(
      "keel", std::to_string(count) + " bf16 parameters, " + name_of(keel::select_isa()));
  std::deque<bench::Subject<keel::Cpu>> subjects;
  for (int const threads : {1, 2}) {
    auto& subject = subjects.emplace_back(keel::Cpu{.threads = threads}, count);
    subject.compare_all(
        "/threads:" + std::to_string(threads), bench::wall_seconds,
        [&subject, threads] { bench::move_same_bytes(subject.arrays(), threads, false); },
        [&subject, threads] { bench::move_same_bytes(subject.arrays(), threads, true); });
  }
  subjects.front().compare_verdict("verdict/default", bench::wall_seconds);
  bench::Subject<keel::Cpu, keel::AnyOf<keel::SpikeGuard, keel::DivergenceGuard>> guarded(
      keel::Cpu{.threads = 1}, count);
  guarded.compare_verdict("verdict/guards", bench::wall_seconds);
  benchmark::RunSpecifiedBenchmarks();
  if (!guarded.never_skipped()) return 1;
  return std::ranges::all_of(subjects, &bench::Subject<keel::Cpu>::never_skipped) ? 0 : 1;
}

#include <string>

#include "cpu/same_bytes.hpp"
#include "support/compare.hpp"
#include "support/subject.hpp"

namespace {

using bench::Subject;
using keel::Cpu;

template <class S>
concept Stepping = requires(S const subject) { subject.never_skipped(); };

void measure_steps(benchmark::State& state, bench::Pair const& pair,
                   Stepping auto const&... subjects) {
  bench::measure(state, bench::wall_seconds, pair);
  if (!(subjects.never_skipped() && ...)) state.SkipWithError("a step was skipped");
}

/// Each pass beside a loop that only moves its bytes.
template <keel::StatePolicy State>
void add_passes(std::string const& storage, State policy, std::string const& suffix, int threads,
                std::int64_t count) {
  auto const size = static_cast<double>(count);
  auto const add = [=](std::string const& name, bool reads, bool updates) {
    bench::add(name + suffix, [=](benchmark::State& state) {
      Subject<Cpu, State> subject({.threads = threads}, count, 1, policy);
      auto const ours = [&] {
        if (reads && updates) return subject.step();
        reads ? subject.statistics() : subject.update();
      };
      auto const moved = [&] {
        if (reads) bench::move_same_bytes(subject.arrays(), threads, false);
        if (updates) bench::move_same_bytes(subject.arrays(), threads, true);
      };
      double const bytes = (reads ? 2 : 0) + (updates ? bench::update_bytes<State> : 0);
      measure_steps(state, {bytes * size, ours, moved}, subject);
    });
  };
  if (std::same_as<State, keel::Fp32State>) {
    add("reduction", true, false);
    add("adamw", false, true);
  }
  add("step/" + storage, true, true);
}

/// A step with smaller state beside one with fp32 state.
template <keel::StatePolicy State>
void add_beside_fp32(std::string const& name, State policy, Cpu cpu, std::int64_t count) {
  bench::add("beside_fp32/" + name, [=](benchmark::State& state) {
    Subject<Cpu, State> ours(cpu, count, 1, policy);
    Subject<Cpu> other(cpu, count);
    double const bytes = (2 + bench::update_bytes<State>)*static_cast<double>(count);
    measure_steps(state, {bytes, [&] { ours.step(); }, [&] { other.step(); }}, ours, other);
  });
}

/// A step that also writes an fp8 copy, beside one that does not.
void add_copy(keel::Fp8Copy kind, std::string const& suffix, Cpu cpu, std::int64_t count) {
  bench::add(std::string("beside_no_copy/") + name_of(kind) + suffix, [=](benchmark::State& state) {
    bench::CopyingSubject<Cpu> ours(cpu, count, 1, {}, kind);
    Subject<Cpu> other(cpu, count);
    double const bytes = (3 + bench::update_bytes<keel::Fp32State>)*static_cast<double>(count);
    measure_steps(state, {bytes, [&] { ours.step(); }, [&] { other.step(); }}, ours, other);
  });
}

/// A step with one more policy, which moves `more_bytes` for a parameter, beside AdamW's alone.
template <std::semiregular Policy>
void add_beside_adamw(std::string const& name, int more_bytes, Cpu cpu, std::int64_t count) {
  bench::add("beside_adamw/" + name, [=](benchmark::State& state) {
    Subject<Cpu, keel::Fp32State, keel::NonFinite, Policy> ours(cpu, count);
    Subject<Cpu> other(cpu, count);
    double const bytes = (30 + more_bytes) * static_cast<double>(count);
    measure_steps(state, {bytes, [&] { ours.step(); }, [&] { other.step(); }}, ours, other);
  });
}

struct Model {
  Cpu cpu;
  std::int64_t count;
  std::int64_t tensors = 1;
};

/// One step beside another, for each parameter.
void add_steps(std::string const& name, Model model, Model baseline, int rounds = 21) {
  auto const run = [=](benchmark::State& state) {
    Subject<Cpu> ours(model.cpu, model.count, model.tensors);
    Subject<Cpu> other(baseline.cpu, baseline.count);
    auto const size = static_cast<double>(model.count);
    measure_steps(state,
                  {30 * size, [&] { ours.step(); }, [&] { other.step(); },
                   static_cast<double>(baseline.count) / size},
                  ours, other);
  };
  bench::add(name, run, rounds);
}

/// A pass beside as much work on arrays that stay in cache. At 1, only arithmetic limits it.
template <keel::StatePolicy State>
void add_in_cache(std::string const& name, State policy, Cpu cpu, std::int64_t count,
                  bool updates = true) {
  bench::add("beside_cached/" + name, [=](benchmark::State& state) {
    constexpr std::int64_t small = 1 << 15;
    Subject<Cpu, State> subject(cpu, count, 1, policy);
    Subject<Cpu, State> cached(cpu, small, 1, policy);
    auto const pass = [&](auto& on) { updates ? on.step() : on.statistics(); };
    auto const passes = [&] {
      for (std::int64_t done = 0; done < count; done += small) pass(cached);
    };
    double const bytes =
        (2 + (updates ? bench::update_bytes<State> : 0)) * static_cast<double>(count);
    measure_steps(state, {bytes, [&] { pass(subject); }, passes}, subject, cached);
  });
}

/// What the verdict costs: a step beside its two kernels alone. A time in milliseconds for a
/// thousand `repeats` reads as microseconds a step.
template <keel::OverflowDetector Detector>
void add_verdict(std::string const& name, std::int64_t count, int repeats = 1) {
  bench::add(name, [=](benchmark::State& state) {
    Subject<Cpu, keel::Fp32State, Detector> subject({.threads = 1}, count);
    auto const steps = [&] {
      for (int i = 0; i < repeats; ++i) subject.step();
    };
    auto const kernels = [&] {
      for (int i = 0; i < repeats; ++i) {
        subject.statistics();
        subject.update();
      }
    };
    measure_steps(state, {30 * static_cast<double>(count * repeats), steps, kernels}, subject);
  });
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  std::int64_t const count = bench::parameter_count(std::int64_t{64} << 20);
  benchmark::AddCustomContext(
      "keel", std::to_string(count) + " bf16 parameters, " + name_of(keel::select_isa()));
  for (int const threads : {1, 2}) {
    std::string const suffix = "/threads:" + std::to_string(threads);
    Cpu const cpu{.threads = threads};
    bench::for_each_storage([&]<keel::StatePolicy State>(std::string const& name, State policy) {
      if constexpr (!keel::detail::HasInt8Slots<State>)
        add_passes(name, policy, suffix, threads, count);
      if (!std::same_as<State, keel::Fp32State>) add_beside_fp32(name + suffix, policy, cpu, count);
    });
    for (keel::Fp8Copy const kind : bench::copy_kinds) add_copy(kind, suffix, cpu, count);
    add_beside_adamw<keel::Lamb>("lamb" + suffix, 14, cpu, count);
    add_beside_adamw<keel::WeightAverage>("average" + suffix, 8, cpu, count);
    if (is_supported(keel::Isa::avx512)) {
      add_steps("avx2_beside_avx512" + suffix, {{threads, keel::Isa::avx2}, count},
                {{threads, keel::Isa::avx512}, count});
    }
    for (std::int64_t const each : {std::int64_t{1000}, count / 10'000}) {
      add_steps("10000_tensors_of_" + std::to_string(each) + suffix, {cpu, each * 10'000, 10'000},
                {cpu, each * 10'000});
    }
    add_steps("ten_times_the_size" + suffix, {cpu, 10 * count}, {cpu, count}, 5);
  }
  add_in_cache("reduction", keel::Fp32State{}, {1}, count, false);
  bench::for_each_storage(
      [&](std::string const& name, auto policy) { add_in_cache(name, policy, {1}, count); });
  add_verdict<keel::NonFinite>("1000_steps_of_1000", 1000, 1000);
  add_verdict<keel::NonFinite>("verdict/default", count);
  add_verdict<keel::AnyOf<keel::SpikeGuard, keel::DivergenceGuard>>("verdict/guards", count);
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}

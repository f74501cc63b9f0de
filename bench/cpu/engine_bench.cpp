// Runs under mpirun. Every rank takes part, and rank 0 reports.

#include <array>
#include <cstdio>
#include <deque>
#include <sstream>
#include <string>

#include <keel/comm/mpi.hpp>
#include <keel/keel.hpp>

#include "support/compare.hpp"

namespace {

using Engine = keel::Engine<keel::Cpu, keel::bfloat16>;

keel::Parameters<keel::bfloat16> model(int units, int tensors_each, std::int64_t count) {
  keel::Parameters<keel::bfloat16> params;
  for (int i = 0; i < units * tensors_each; ++i) {
    params.declare(std::to_string(i), count / units / tensors_each,
                   {.unit = std::to_string(i / tensors_each)});
  }
  return params;
}

/// An update with no model and no gradients: the rounds' reductions, and a verdict.
void reduce_only(Engine& engine) {
  for (keel::MicroBatch const& batch : engine.micro_batches()) engine.begin(batch, 1).finish(1);
  engine.step_async();
}

void plan_70b(benchmark::State& state) {
  for ([[maybe_unused]] auto const iteration : state) {
    keel::LockedGlobalBatch const batch{.samples = 16384};
    benchmark::DoNotOptimize(keel::plan_window(batch, 0, 4096, 1234));
    benchmark::DoNotOptimize(keel::engine_memory(model(100, 100, 70'000'000'000), 4096, 1234,
                                                 keel::Sharding{static_cast<int>(state.range())},
                                                 batch));
  }
}

/// Prints the device bytes of 7B parameters in 32 layers, in GB, beside ZeRO's formula.
void print_7b_memory() {
  auto const params = model(32, 8, 7'000'000'000);
  for (int const world : {4, 64}) {
    for (int stage = 0; stage < 4; ++stage) {
      auto const need = [&](keel::Reduction reduction, bool offload) {
        return keel::engine_memory(params, world, 0, keel::Sharding{stage, reduction, offload});
      };
      int const sharded = std::array{0, 12, 14, 16}[static_cast<std::size_t>(stage)];
      auto const giga = [](std::size_t bytes) { return static_cast<double>(bytes) / 1e9; };
      std::printf(
          "%2d ranks, stage %d: ZeRO %5.1f, plain %5.1f, ordered %5.1f, offload %5.1f + %5.1f on "
          "the host\n",
          world, stage, 7 * (16 - sharded + sharded / static_cast<double>(world)),
          giga(need(keel::Reduction::plain, false).device),
          giga(need(keel::Reduction::ordered, false).device),
          giga(need(keel::Reduction::plain, true).device),
          giga(need(keel::Reduction::plain, true).host));
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  benchmark::Initialize(&argc, argv);
  keel::Mpi const mpi;
  std::int64_t const count = bench::parameter_count(std::int64_t{16} << 20);
  constexpr int rounds = 4;
  std::deque<Engine> engines;
  auto const work = [&](int stage, keel::Reduction reduction) {
    Engine& engine = engines.emplace_back(keel::Cpu{.threads = 1}, model(8, 1, count), mpi,
                                          keel::Sharding{stage, reduction},
                                          keel::FixedAccumulation{.steps = rounds});
    engine.initialize([](keel::TensorInit const& /*tensor*/) {});
    return [&engine] { reduce_only(engine); };
  };
  for (int const stage : {1, 2}) {
    auto const ordered = work(stage, keel::Reduction::ordered);
    bench::compare("ordered_beside_plain/stage:" + std::to_string(stage),
                   2.0 * rounds * static_cast<double>(count), bench::wall_seconds, ordered,
                   work(stage, keel::Reduction::plain));
  }
  benchmark::RegisterBenchmark("plan_70B_on_4096_ranks/stage", plan_70b)
      ->Arg(0)
      ->Arg(3)
      ->Iterations(5)
      ->Unit(benchmark::kMillisecond);

  if (mpi.rank() == 0) {
    benchmark::RunSpecifiedBenchmarks();
    print_7b_memory();
  } else {
    std::ostringstream unread;
    benchmark::ConsoleReporter silent;
    silent.SetOutputStream(&unread);
    silent.SetErrorStream(&unread);
    benchmark::RunSpecifiedBenchmarks(&silent);
  }
  engines.clear();
  MPI_Finalize();
  return 0;
}

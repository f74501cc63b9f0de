// The first thing to run on a GPU, in one translation unit that needs only the CUDA toolkit.
//
// - `quick bits SIZE...` holds steps against the CPU's, and the tile arithmetic against IEEE's.
// - `quick time ROUNDS SIZE...` times the step's kernels beside a copy and CUB.
// - `quick profile SIZE` runs a step under each storage, for a profiler.
// - `quick` alone times a billion parameters, or $KEEL_BENCH_PARAMETERS.
//
// As a shared library it gives peers/steps.py the same step.

#include <cub/device/device_reduce.cuh>
#include <cuda_profiler_api.h>
#include <thrust/iterator/transform_iterator.h>

#include <cstdio>
#include <exception>
#include <string>
#include <string_view>

#include "../tests/support/tile_arithmetic.cuh"
#include "cuda/step_kernels.cuh"
#include "peers/managed_memory.cuh"
#include "peers/step_bridge.hpp"

namespace {

using bench::check_cuda;
using bench::cuda;
using bench::Subject;
using keel::bfloat16;

bool check_bits(std::int64_t size) {
  std::int64_t const tried = size < 1'000'000 ? 1 << 8 : 1 << 24;  // The latter takes every root.
  std::uint64_t const wrong = test::wrong_roots_and_quotients(cuda, tried);
  std::printf("%lu wrong of %ld roots and as many quotients\n", wrong, 256 * tried);
  bool all_same = wrong == 0;
  bench::for_each_storage([&]<keel::StatePolicy State>(std::string const& name, State state) {
    for (std::int64_t const tensors : {std::int64_t{1}, size / 2001 / 8 + 2}) {
      std::int64_t const count = tensors == 1 ? size : 2001 * tensors;
      Subject<keel::Cuda, State> on_device(cuda, count, tensors, state);
      Subject<keel::Cpu, State> on_host({}, count, tensors, state);
      for (int step = 0; step < 3; ++step) {
        on_device.step();
        on_host.step();
      }
      bool const same = on_device.never_skipped() && on_device.bits() == on_host.bits();
      std::printf("%-28s %4ld x %-10ld %s\n", name.c_str(), tensors, count / tensors,
                  same ? "the CPU's bits" : "DIFFERS from the CPU");
      all_same &= same;
    }
  });
  return all_same;
}

struct Square {
  __host__ __device__ float operator()(bfloat16 x) const { return float{x} * float{x}; }
};

/// CUB only sums the squares, where keel also finds the peak and what is not finite.
class CubSum {
 public:
  CubSum(bfloat16 const* values, std::int64_t count) : values_(values), count_(count) {}

  void operator()() const { reduce(scratch_.get(), scratch_bytes_); }

 private:
  std::size_t reduce(void* scratch, std::size_t bytes) const {
    check_cuda(
        cub::DeviceReduce::Sum(scratch, bytes, thrust::make_transform_iterator(values_, Square{}),
                               sum_.get(), count_, cuda.stream),
        "reducing");
    return bytes;
  }

  bfloat16 const* values_;
  std::int64_t count_;
  keel::detail::Device<keel::Cuda> device_{cuda};
  keel::detail::Results<keel::Cuda, float> sum_{device_};
  std::size_t scratch_bytes_ = reduce(nullptr, 0);
  keel::detail::Results<keel::Cuda, char> scratch_{device_,
                                                   static_cast<std::int64_t>(scratch_bytes_)};
};

bool time_step(int rounds, std::int64_t count) {
  std::printf("\n%ld parameters\n%-40s %-6s %10s %8s %7s\n", count, "", "beside", "microsec.",
              "GB/s", "ratio");
  auto const report = [&](std::string const& name, char const* rival, bench::Pair const& pair,
                          double target = 0) {
    bench::Race const race = bench::race(bench::device_seconds, pair, rounds);
    std::printf("%-40s %-6s %10.1f %8.0f %7.2f", name.c_str(), rival, race.keel * 1e6,
                pair.bytes / race.keel / 1e9, race.ratio);
    if (target > 0 && count >= 124'000'000)
      std::printf("  %s its target of %.2f", race.ratio >= target ? "meets" : "MISSES", target);
    std::puts("");
  };
  bench::Copy const copy(count);
  auto const beside_copy = [&](double bytes, bench::Work const& work) {
    return bench::Pair{bytes * count, work, [&] { copy(); }, bench::Copy::bytes / bytes};
  };
  bool applied = true;
  bench::for_each_storage([&]<keel::StatePolicy State>(std::string const& name, State state) {
    Subject<keel::Cuda, State> subject(cuda, count, 1, state);
    bench::StepKernels const kernels(subject.arrays(), state);
    if constexpr (std::same_as<State, keel::Fp32State>) {
      bench::Pair const pair = beside_copy(2, [&] { kernels.statistics(); });
      CubSum const sum(subject.arrays().grads, count);
      report("statistics", "copy", pair, 0.9);
      report("statistics", "CUB", {pair.bytes, pair.keel, [&] { sum(); }});
    }
    double const bytes = bench::update_bytes<State>;
    report("update, " + name, "copy", beside_copy(bytes, [&] { kernels.update(); }), 0.9);
    report("step, " + name, "copy", beside_copy(bytes + 2, [&] { subject.step(); }));
    applied &= subject.never_skipped();
  });
  for (keel::Fp8Copy const kind : bench::copy_kinds) {
    bench::CopyingSubject<keel::Cuda> subject(cuda, count / 32 * 32, 1, {}, kind);
    report(std::string("step, Fp32State and ") + name_of(kind), "copy",
           beside_copy(bench::update_bytes<keel::Fp32State> + 3, [&] { subject.step(); }));
    applied &= subject.never_skipped();
  }
  bench::for_each_storage([&]<keel::StatePolicy State>(std::string const& name, State state) {
    constexpr std::int64_t tensors = 64;  // Of an odd size, so that seven in eight are unaligned.
    Subject<keel::Cuda, State> subject(cuda, tensors * (count / tensors | 1), tensors, state);
    report("odd tensors, " + name, "copy",
           beside_copy(bench::update_bytes<State> + 2, [&] { subject.step(); }));
    applied &= subject.never_skipped();
  });
  if (!applied) std::puts("A step was skipped, so its time means nothing.");
  return applied;
}

void profile(std::int64_t count) {
  bench::for_each_storage([&]<keel::StatePolicy State>(std::string const& name, State state) {
    std::puts(name.c_str());
    Subject<keel::Cuda, State> subject(cuda, count, 1, state);
    cudaProfilerStart();
    subject.step();
    check_cuda(cudaStreamSynchronize(cuda.stream), "stepping");
    cudaProfilerStop();
  });
}

}  // namespace

/// On PyTorch's default stream.
extern "C" bench::Stepper* keel_open(char const* state, std::int64_t /*threads*/, bfloat16* weights,
                                     bfloat16* grads, std::int64_t count, double scale) {
  return bench::open_stepper(keel::Cuda{cudaStreamLegacy}, state, weights, grads, count, scale,
                             [](auto const& /*arrays*/) {});
}

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (argc == 1) return time_step(21, bench::parameter_count(1'000'000'000)) ? 0 : 1;
  std::string_view const task = argc > 2 ? argv[1] : "";
  if (task != "bits" && task != "time" && task != "profile") {
    std::fputs("usage: quick bits SIZE... | time ROUNDS SIZE... | profile SIZE\n", stderr);
    return 2;
  }
  std::printf("%s\n", bench::device_properties().name);
  bool passed = true;
  for (std::int64_t const size :
       bench::sizes_that_fit({argv + 2 + (task == "time"), argv + argc})) {
    if (task == "bits") passed &= check_bits(size);
    if (task == "time") passed &= time_step(std::stoi(argv[2]), size);
    if (task == "profile") profile(size);
  }
  return passed ? 0 : 1;
} catch (std::exception const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

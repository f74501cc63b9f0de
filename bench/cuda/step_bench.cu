#include <cub/device/device_reduce.cuh>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/reduce.h>

#include <cstdint>
#include <string>

#include <keel/keel.cuh>

#include "support/device_timer.cuh"
#include "support/subject.hpp"

namespace {

using keel::bfloat16;
using keel::detail::check_cuda;

struct Square {
  __host__ __device__ float operator()(bfloat16 x) const { return float{x} * float{x}; }
};

/// Device-to-device copies, which move each byte twice.
class Copier {
 public:
  explicit Copier(std::int64_t count) : size_(2 * count), memory_(2 * size_) {}

  /// One copy, as the baseline of work that moves `bytes`.
  bench::Pair beside(double bytes, bench::Work work) {
    auto const copy = [this] {
      char* const data = memory_.data().get();
      check_cuda(
          cudaMemcpyAsync(data, data + size_, size_, cudaMemcpyDeviceToDevice, cudaStreamPerThread),
          "copying");
    };
    return {bytes, std::move(work), copy, 2 * static_cast<double>(size_) / bytes};
  }

 private:
  std::size_t size_;
  thrust::device_vector<char> memory_;
};

template <keel::StatePolicy State>
void add_passes(std::int64_t count) {
  auto const add = [=](std::string const& name, bool whole) {
    bench::add(name + "/" + State::name(), [=](benchmark::State& state) {
      bench::Subject<keel::Cuda, State> subject({cudaStreamPerThread}, count);
      Copier copier(count);
      double const bytes = (bench::update_bytes<State> + (whole ? 2 : 0)) * count;
      bench::measure(state, bench::device_seconds,
                     copier.beside(bytes, [&] { whole ? subject.step() : subject.update(); }));
      if (!subject.never_skipped()) state.SkipWithError("a step was skipped");
    });
  };
  add("update_beside_copy", false);
  add("step_beside_copy", true);
}

/// keel's statistics also find the peak and what is not finite; the libraries only sum squares.
void add_reductions(std::int64_t count) {
  for (std::string const rival : {"copy", "cub", "thrust"}) {
    bench::add("statistics_beside_" + rival, [=](benchmark::State& state) {
      thrust::device_vector<bfloat16> const grads(count, bfloat16(0.5));
      auto const squares = thrust::make_transform_iterator(grads.data().get(), Square{});
      thrust::device_vector<float> sum(1);
      std::size_t size = 0;
      auto const reduce = [&](void* scratch) {
        check_cuda(cub::DeviceReduce::Sum(scratch, size, squares, sum.data().get(), count,
                                          cudaStreamPerThread),
                   "reducing");
      };
      reduce(nullptr);
      thrust::device_vector<char> scratch(size);
      Copier copier(count);

      // The pass as a step enqueues it: `grad_stats` would add an allocation and a wait.
      using namespace keel::detail;
      Device<keel::Cuda> const device({cudaStreamPerThread});
      Results<keel::Cuda, GradRecord> const record(device);
      Results<keel::Cuda, ChunkStats> const chunks(device, ceil_div(count, chunk_size));
      Segment segment;
      segment.count = count;
      segment.grads = const_cast<bfloat16*>(grads.data().get());
      segment.grad_type = keel::DType::bf16;
      bench::Pair pair = copier.beside(2.0 * count, [&] {
        device.stats<bfloat16>(table_of(segment), chunks.get(), record.get());
      });
      if (rival == "cub") pair = {pair.bytes, pair.keel, [&] { reduce(scratch.data().get()); }};
      if (rival == "thrust") {
        pair = {pair.bytes, pair.keel, [&] {
                  benchmark::DoNotOptimize(thrust::reduce(thrust::cuda::par.on(cudaStreamPerThread),
                                                          squares, squares + count));
                }};
      }
      bench::measure(state, bench::device_seconds, pair);
    });
  }
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  cudaDeviceProp device{};
  check_cuda(cudaGetDeviceProperties(&device, 0), "finding a device");
  // 20 bytes a parameter with the copy's, in half of the device's memory at most.
  auto const fitting = static_cast<std::int64_t>(device.totalGlobalMem / 40);
  std::int64_t const count = bench::parameter_count(std::min<std::int64_t>(1'000'000'000, fitting));
  benchmark::AddCustomContext("keel", std::to_string(count) + " bf16 parameters, " + device.name);
  add_reductions(count);
  add_passes<keel::Fp32State>(count);
  add_passes<keel::RemainderState>(count);
  add_passes<keel::StochasticState>(count);
  benchmark::RunSpecifiedBenchmarks();
}

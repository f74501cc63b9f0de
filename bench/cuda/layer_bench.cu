#include <cstdint>
#include <string>

#include <keel/layers.cuh>

#include "support/device_timer.cuh"
#include "support/layer_subject.hpp"

namespace {

using keel::bfloat16;
using keel::detail::load_pack;

constexpr int threads = 256;

__global__ void move_kernel(bfloat16* to, bfloat16 const* a, bfloat16 const* b,
                            std::int64_t count) {
  std::int64_t const i = (std::int64_t{blockIdx.x} * threads + threadIdx.x) * 8;
  if (i >= count) return;
  uint4 const x = load_pack(a + i);
  uint4 const y = b != nullptr ? load_pack(b + i) : uint4{};
  keel::detail::store_pack(to + i, {x.x | y.x, x.y | y.y, x.z | y.z, x.w | y.w});
}

void move_bytes(bfloat16* to, bfloat16 const* a, bfloat16 const* b, std::int64_t count) {
  keel::detail::launch("baseline", move_kernel,
                       {keel::detail::ceil_div(count, 8 * threads), threads}, cudaStreamPerThread,
                       to, a, b, count);
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  std::int64_t const count = bench::parameter_count(std::int64_t{1} << 28);
  benchmark::AddCustomContext(
      "keel", std::to_string(count) + " bf16 elements, " + bench::device_properties().name);
  bench::LayerSubject subject(bench::cuda, count);
  subject.compare_all("/cuda", bench::device_seconds, move_bytes);
  benchmark::RunSpecifiedBenchmarks();
}

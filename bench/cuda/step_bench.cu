#include <cstdint>
#include <string>

#include <keel/keel.cuh>

#include "support/device_timer.cuh"
#include "support/subject.hpp"

namespace {

using keel::detail::check_cuda;
using keel::detail::load_pack;
using keel::detail::store_pack;
using Arrays = keel::UpdateTensor<keel::bfloat16>;

constexpr int threads = 256;
constexpr int packs_per_thread = 4;

/// Reads the gradients. Only NaNs would lead to the store, but it keeps the loads alive.
__global__ void read_kernel(uint4 const* grads, std::int64_t packs, uint4* never) {
  std::int64_t const first = std::int64_t{blockIdx.x} * threads * packs_per_thread + threadIdx.x;
  if (first + (packs_per_thread - 1) * threads >= packs) return;
  uint4 values[packs_per_thread];
  for (int i = 0; i < packs_per_thread; ++i) values[i] = load_pack(grads + first + i * threads);
  unsigned all = ~0U;
  for (uint4 const value : values) all &= value.x & value.y & value.z & value.w;
  if (all == ~0U) *never = values[0];
}

/// Moves an update's bytes: a block takes one 16-bit pack and two fp32 packs for each thread.
__global__ void move_kernel(uint4* weights, uint4 const* grads, uint4* master, uint4* first,
                            uint4* second) {
  std::int64_t const narrow = std::int64_t{blockIdx.x} * threads + threadIdx.x;
  std::int64_t const wide = narrow + std::int64_t{blockIdx.x} * threads;
  uint4* const places[] = {master + wide, master + wide + threads,
                           first + wide,  first + wide + threads,
                           second + wide, second + wide + threads};
  uint4 values[6];
  for (int i = 0; i < 6; ++i) values[i] = load_pack(places[i]);
  store_pack(weights + narrow, load_pack(grads + narrow));
  for (int i = 0; i < 6; ++i) store_pack(places[i], values[i]);
}

uint4* packs_of(void* data) { return static_cast<uint4*>(data); }

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  cudaDeviceProp device{};
  check_cuda(cudaGetDeviceProperties(&device, 0), "finding a device");
  // 16 bytes a parameter, in half of the device's memory at most, and in whole blocks.
  constexpr std::int64_t block = 8 * threads * packs_per_thread;
  auto const fitting = static_cast<std::int64_t>(device.totalGlobalMem / 32);
  std::int64_t const blocks =
      bench::parameter_count(std::min<std::int64_t>(1 << 30, fitting)) / block;
  benchmark::AddCustomContext("keel",
                              std::to_string(blocks * block) + " bf16 parameters, " + device.name);

  bench::Subject subject(keel::Cuda{cudaStreamPerThread}, blocks * block);
  Arrays const a = subject.arrays();
  auto const grid = static_cast<unsigned>(blocks);
  subject.compare_all(
      "/cuda", bench::device_seconds,
      [=] {
        read_kernel<<<grid, threads, 0, cudaStreamPerThread>>>(packs_of(a.grads), a.count / 8,
                                                               packs_of(a.weights));
      },
      [=] {
        move_kernel<<<grid * packs_per_thread, threads, 0, cudaStreamPerThread>>>(
            packs_of(a.weights), packs_of(a.grads), packs_of(a.master), packs_of(a.slots[0]),
            packs_of(a.slots[1]));
      });
  benchmark::RunSpecifiedBenchmarks();
  return subject.never_skipped() ? 0 : 1;
}

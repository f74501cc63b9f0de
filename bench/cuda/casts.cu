// Holds every scaled cast against the CPU's bits, and then times it beside a kernel that only moves
// the same bytes. It needs only the CUDA toolkit:
//
//     nvcc -std=c++20 -O2 -arch=native -Iinclude -Ibench bench/cuda/casts.cu -o casts
//     ./casts [ROUNDS ROWS COLS]
//
// The last columns cap the grid at so many blocks an SM. cuda/detail/casts/tuning.cuh has the rest.

#include <cstdio>
#include <exception>
#include <string>

#include <keel/quantize.cuh>

#include "support/cast_subject.hpp"
#include "support/device_timer.cuh"

namespace {

using bench::cuda;
using Subject = bench::CastSubject<keel::Cuda>;

constexpr int move_threads = 256;

/// A thread moves 64 elements in contiguous packs, with all its loads in flight. A pass that only
/// reads goes backwards, as keel's does.
template <int Loads, int Stores>
__global__ void __launch_bounds__(move_threads) move_kernel(uint4* to, uint4 const* from) {
  std::size_t const block = Stores > 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  uint4 all{};
#pragma unroll
  for (int i = 0; i < Loads; ++i) {
    uint4 const pack = from[(block * Loads + i) * move_threads + threadIdx.x];
    all = {all.x ^ pack.x, all.y ^ pack.y, all.z ^ pack.z, all.w ^ pack.w};
  }
#pragma unroll
  for (int i = 0; i < Stores; ++i) to[(block * Stores + i) * move_threads + threadIdx.x] = all;
  if (Stores == 0 && all.x == 1 && all.y == 2 && all.z == 3 && all.w == 4) *to = all;
}

void move_bytes(void* to, void const* from, std::int64_t count, bench::Traffic traffic) {
  auto const move = [&]<int Read, int Written>() {
    if (traffic.read_halves != Read || traffic.written_halves != Written) return false;
    keel::detail::launch("move", move_kernel<2 * Read, 2 * Written>,
                         {count / (64 * move_threads), move_threads}, cuda.stream,
                         static_cast<uint4*>(to), static_cast<uint4 const*>(from));
    return true;
  };
  if (!(move.operator()<4, 0>() || move.operator()<4, 1>() || move.operator()<4, 2>() ||
        move.operator()<4, 4>() || move.operator()<2, 2>() || move.operator()<2, 4>() ||
        move.operator()<1, 4>()))
    throw std::logic_error("no kernel moves these bytes");
}

bool check_bits(keel::MatrixShape shape) {
  Subject const on_device(cuda, shape);
  bench::CastSubject<keel::Cpu> const on_host({}, shape);
  auto const ours = on_device.cases();
  auto const theirs = on_host.cases();
  int wrong = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    ours[i].work();
    theirs[i].work();
    if (on_device.bits() == on_host.bits()) continue;
    std::printf("%s DIFFERS from the CPU\n", ours[i].name.c_str());
    ++wrong;
    on_device.clear();
    on_host.clear();
  }
  std::printf("%ld x %ld: %zu of %zu casts give the CPU's bits\n", shape.rows, shape.cols,
              ours.size() - static_cast<std::size_t>(wrong), ours.size());
  return wrong == 0;
}

void time_casts(int rounds, keel::MatrixShape shape) {
  constexpr int caps[] = {3, 6, 12, 24};
  std::printf("\n%ld x %ld bf16\n%-32s %10s %8s %7s", shape.rows, shape.cols, "", "microsec.",
              "GB/s", "ratio");
  for (int const cap : caps) std::printf(" %4d/SM", cap);
  std::puts("");
  Subject subject(cuda, shape);
  for (bench::CastCase const& cast : subject.cases()) {
    bench::Pair const pair = bench::beside_same_bytes(subject, cast, move_bytes);
    bench::Race const race = bench::race(bench::device_seconds, pair, rounds);
    std::printf("%-32s %10.1f %8.0f %7.2f", cast.name.c_str(), race.keel * 1e6,
                pair.bytes / race.keel / 1e9, race.ratio);
    for (int const cap : caps) {
      subject.use({cuda.stream, nullptr, cap * bench::device_properties().multiProcessorCount});
      std::printf(" %7.2f", bench::race(bench::device_seconds, pair, rounds / 2 + 1).ratio);
    }
    subject.use(cuda);
    std::puts("");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (argc != 1 && argc != 4) {
    std::fputs("usage: casts [ROUNDS ROWS COLS]\n", stderr);
    return 2;
  }
  std::printf("%s\n", bench::device_properties().name);
  bool const aligned = check_bits({272, 2176});
  if (!check_bits({131, 301}) || !aligned) return 1;
  if (argc == 4) {
    time_casts(std::max(std::stoi(argv[1]), 1), {std::stol(argv[2]), std::stol(argv[3])});
  } else {
    time_casts(15, {16384, 8192});
    time_casts(15, {8192, 3072});
  }
  return 0;
} catch (std::exception const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

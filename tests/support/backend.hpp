#pragma once

// The back end under test: CUDA in a file that nvcc compiles, and otherwise the CPU.

#if defined(__CUDACC__)
#include <keel/keel.cuh>
#else
#include <keel/keel.hpp>
#endif

#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <string>
#include <vector>

#include "support/catch.hpp"

namespace test {

#if defined(__CUDACC__)

using Backend = keel::Cuda;

inline Backend backend() {
  static cudaStream_t const stream = [] {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
      if (std::getenv("KEEL_REQUIRE_GPU") != nullptr) FAIL("there is no CUDA device");
      skip("there is no CUDA device");
    }
    cudaStream_t created = nullptr;
    REQUIRE(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking) == cudaSuccess);
    return created;
  }();
  return {stream};
}

/// Every way to run a kernel, which must all give the same bits.
inline std::vector<Backend> paths() {
  return {backend(), {.stream = backend().stream, .max_blocks = 1}};
}

inline std::string describe(Backend const& path) {
  return "max_blocks " + std::to_string(path.max_blocks);
}

#else

using Backend = keel::Cpu;

inline Backend backend() { return {}; }

/// Every way to run a kernel, which must all give the same bits.
inline std::vector<Backend> paths() {
  std::vector<Backend> list;
  for (auto const isa : {keel::Isa::scalar, keel::Isa::avx2, keel::Isa::avx512, keel::Isa::neon}) {
    if (keel::is_supported(isa)) list.push_back({.threads = 1, .isa = isa});
  }
  list.push_back({.threads = 3});
  return list;
}

inline std::string describe(Backend const& path) {
  return std::string(name_of(path.isa)) + ", threads " + std::to_string(path.threads);
}

#endif

inline keel::detail::Device<Backend> device() { return keel::detail::Device<Backend>(backend()); }

/// Skips a test for which the back end lacks the memory.
inline void need_gib(std::size_t gib) {
  static_cast<void>(backend());
#if defined(__CUDACC__)
  std::size_t available = 0;
  std::size_t total = 0;
  REQUIRE(cudaMemGetInfo(&available, &total) == cudaSuccess);
#else
  auto const available = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
#endif
  if (available >> 30 < gib) skip("this test needs " + std::to_string(gib) + " GiB");
}

}  // namespace test

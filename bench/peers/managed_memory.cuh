#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/cuda/error.cuh>

// For harness.py's "managed" device, where keel runs on CUDA and PyTorch on the CPU. The memory
// lasts as long as the process.
extern "C" void* keel_allocate_managed(std::int64_t bytes) {
  void* data = nullptr;
  keel::detail::check_cuda(cudaMallocManaged(&data, static_cast<std::size_t>(bytes)), "allocating");
  return data;
}

extern "C" void keel_wait() { keel::detail::check_cuda(cudaDeviceSynchronize(), "waiting"); }

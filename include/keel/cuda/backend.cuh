#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <memory_resource>

#include <keel/core/memory.hpp>
#include <keel/cuda/elementwise.cuh>
#include <keel/cuda/measured.cuh>
#include <keel/cuda/phase.cuh>

namespace keel {

/// The CUDA back end, on the device that is current. No result depends on `max_blocks`.
struct Cuda {
  cudaStream_t stream;                          ///< All work is queued here. Borrowed.
  std::pmr::memory_resource* memory = nullptr;  ///< Supplies device memory for state. Borrowed.
  int max_blocks = 0;  ///< Caps every grid, to leave room for other work; 0 for no cap.
};

namespace detail {

template <DecisionTask Task>
__global__ void __launch_bounds__(decide_threads) decide_kernel(Task task, std::int64_t count) {
  require_device_policies(task);
  if (threadIdx.x == 0) task.once();
  __syncthreads();
  for (std::int64_t i = threadIdx.x; i < count; i += decide_threads) task.each(i);
}

template <std::copyable T>
__global__ void store_kernel(T* to, T value) {
  *to = value;
}

template <>
class Device<Cuda> {
 public:
  explicit Device(Cuda cuda) : cuda_(cuda) {
    check_at_least("Cuda.max_blocks", cuda.max_blocks, 0);
    check_cuda(cudaGetDevice(&ordinal_), "finding the current device");
    check_cuda(cudaDeviceGetAttribute(&sm_count_, cudaDevAttrMultiProcessorCount, ordinal_),
               "querying device ", ordinal_);
  }

  [[nodiscard]] void* allocate(std::size_t bytes, Lifetime lifetime) const {
    refuse_capture("allocating memory");
    void* data = nullptr;
    if (lifetime == Lifetime::scratch) {
      check_cuda(cudaMallocAsync(&data, bytes, cuda_.stream), "allocating ", bytes, " bytes");
    } else if (lifetime == Lifetime::pinned) {
      check_cuda(cudaMallocHost(&data, bytes), "allocating ", bytes,
                 " bytes of pinned host memory");
    } else if (cuda_.memory == nullptr) {
      check_cuda(cudaMalloc(&data, bytes), "allocating ", bytes, " bytes of state");
    } else {
      data = cuda_.memory->allocate(bytes, allocation_alignment);
      if (!is_on_device(data)) {
        cuda_.memory->deallocate(data, bytes, allocation_alignment);
        refuse("Cuda.memory returned ", data, ", which is not memory of device ", ordinal_);
      }
    }
    return data;
  }

  void deallocate(void* data, std::size_t bytes, Lifetime lifetime) const noexcept {
    if (lifetime == Lifetime::scratch) {
      cudaFreeAsync(data, cuda_.stream);
    } else if (lifetime == Lifetime::pinned) {
      cudaDeviceSynchronize();
      cudaFreeHost(data);
    } else if (cuda_.memory == nullptr) {
      cudaFree(data);
    } else {
      // A step may still be queued, and the user's stream may already be destroyed.
      cudaDeviceSynchronize();
      cuda_.memory->deallocate(data, bytes, allocation_alignment);
    }
  }

  void check(Region const& region) const {
    region.check();
    if (region.count == 0) return;
    if (!is_on_device(region.data)) {
      refuse(region.name, " is at ", region.data,
             ", which is host memory or another device's, but ",
             "keel::Cuda needs memory of device ", ordinal_);
    }
    if (!is_on_device(static_cast<std::byte const*>(region.data) + region.bytes() - 1)) {
      refuse(region.name, " (", region.count, " elements at ", region.data,
             ") runs past the end of device memory");
    }
  }

  [[nodiscard]] static Phase phase(char const* name) { return Phase(name); }

  void zero(void* data, std::size_t bytes) const {
    if (bytes > 0) check_cuda(cudaMemsetAsync(data, 0, bytes, cuda_.stream), "clearing state");
  }

  /// The source is pageable, so the runtime has copied it by the time this returns.
  void upload(void* to, void const* from, std::size_t bytes) const {
    if (bytes == 0) return;
    refuse_capture("copying settings to the device");
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cuda_.stream),
               "copying to the device");
  }

  void download(void* to, void const* from, std::size_t bytes) const {
    if (bytes == 0) return;
    refuse_capture("waiting for a result");
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, cuda_.stream),
               "copying from the device");
    synchronize();
  }

  void copy(void* to, void const* from, std::size_t bytes) const {
    if (bytes > 0)
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda_.stream), "copying");
  }

  void synchronize() const {
    check_cuda(cudaStreamSynchronize(cuda_.stream), "waiting for the stream");
  }

  template <std::copyable T>
  void store(T* to, T const& value) const {
    launch("store", store_kernel<T>, 1, 1, cuda_.stream, to, value);
  }

  template <Element T>
  void stats(Table<Segment> const& table, ChunkStats* chunks, GradRecord* record) const {
    launch("statistics", stats_kernel<ReadChunk<T>>, grid(stats_shape, table.chunks),
           stats_shape.threads, cuda_.stream, table, {}, chunks, record);
  }

  template <RowOp Op>
  void write_and_measure(Table<Segment> const& table, Op const& op, GradRecord* record,
                         Tally* tally) const {
    launch("accumulation", stats_kernel<WriteChunk<Op>>, grid(stats_shape, table.chunks),
           stats_shape.threads, cuda_.stream, table, {op, tally}, nullptr, record);
  }

  template <RowOp Op>
  void elementwise(Table<typename Op::row_type> const& table, Op const& op, Tally* tally) const {
    launch("elementwise", elementwise_kernel<Op>, grid(elementwise_shape, table.chunks),
           elementwise_shape.threads, cuda_.stream, table, op, tally);
  }

  template <DecisionTask Task>
  void decide(Task const& task, std::int64_t count) const {
    launch("decide", decide_kernel<Task>, 1, decide_threads, cuda_.stream, task, count);
  }

 private:
  [[nodiscard]] std::int64_t grid(LaunchShape shape, std::int64_t chunks) const {
    int const limit = cuda_.max_blocks > 0 ? cuda_.max_blocks : sm_count_ * shape.blocks_per_sm;
    return least<std::int64_t>(ceil_div(chunks, shape.warps()), limit);
  }

  [[nodiscard]] bool is_on_device(void const* data) const {
    cudaPointerAttributes attributes{};
    check_cuda(cudaPointerGetAttributes(&attributes, data), "inspecting the pointer ", data);
    return attributes.type == cudaMemoryTypeManaged ||
           (attributes.type == cudaMemoryTypeDevice && attributes.device == ordinal_);
  }

  /// Refuses before CUDA does, which would also spoil the user's capture.
  void refuse_capture(char const* action) const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(cuda_.stream, &status), "querying the stream");
    if (status != cudaStreamCaptureStatusNone) {
      refuse(action, " cannot be captured in a CUDA graph; make this call outside the capture");
    }
  }

  Cuda cuda_;
  int ordinal_ = 0;
  int sm_count_ = 0;
};

}  // namespace detail

static_assert(Backend<Cuda>);

}  // namespace keel

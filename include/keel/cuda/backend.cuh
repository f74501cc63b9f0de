#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <type_traits>

#include <keel/core/detail/memory.hpp>
#include <keel/cuda/detail/phase.cuh>
#include <keel/cuda/detail/step/elementwise.cuh>
#include <keel/cuda/detail/step/measured.cuh>
#include <keel/cuda/detail/step/tensor_norms.cuh>

namespace keel {

/// The CUDA back end, on the device that is current. No result depends on `max_blocks`.
///
/// A call that is given one throws `CudaError` if CUDA fails, and `std::invalid_argument` for
/// memory that is not this device's, or if it would wait or allocate during a graph's capture.
struct Cuda {
  cudaStream_t stream;                          ///< All work is queued here. Borrowed.
  std::pmr::memory_resource* memory = nullptr;  ///< Supplies device memory for state. Borrowed.
  int max_blocks = 0;  ///< Caps every grid, to leave room for other work; 0 for no cap.
};

namespace detail {

inline constexpr int decide_threads = 256;

/// It is the only block, so ptxas need not spill to make room for more.
template <DecisionTask Task>
__global__ void __launch_bounds__(decide_threads, 1) decide_kernel(Task task, std::int64_t count) {
  require_device_policies(task);
  if (threadIdx.x == 0) task.once();
  __syncthreads();
  for (std::int64_t i = threadIdx.x; i < count; i += decide_threads) task.each(i);
}

template <std::copyable T>
__global__ void store_kernel(T* to, T value) {
  *to = value;
}

template <int Size>
struct Payload {
  unsigned char bytes[Size];
};

template <int Size>
__global__ void store_bytes_kernel(unsigned char* to, __grid_constant__ Payload<Size> const from,
                                   int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from.bytes[i];
}

template <>
class Device<Cuda> {
 public:
  explicit Device(Cuda cuda) : cuda_(cuda) {
    check_at_least("Cuda.max_blocks", cuda.max_blocks, 0);
    check_cuda(cudaGetDevice(&ordinal_), "finding the current device");
    target_ = {cuda.stream,
               10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                   attribute(cudaDevAttrComputeCapabilityMinor),
               attribute(cudaDevAttrMultiProcessorCount), cuda.max_blocks};
  }

  [[nodiscard]] Cuda const& settings() const { return cuda_; }
  [[nodiscard]] LaunchTarget const& target() const { return target_; }

  [[nodiscard]] int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, ordinal_), "querying device ", ordinal_);
    return value;
  }

  [[nodiscard]] void* allocate(std::size_t bytes, Lifetime lifetime) const {
    refuse_capture("allocating memory");
    auto const check = [&](cudaError_t code, char const* kind) {
      if (code != cudaErrorMemoryAllocation)
        return check_cuda(code, "allocating ", bytes, " bytes", kind);
      cudaGetLastError();
      throw CudaError(code, concat("allocating ", bytes, " bytes", kind), memory_remedy(lifetime));
    };
    void* data = nullptr;
    if (lifetime == Lifetime::scratch) {
      check(cudaMallocAsync(&data, bytes, cuda_.stream), "");
    } else if (lifetime == Lifetime::pinned) {
      check(cudaMallocHost(&data, bytes), " of pinned host memory");
    } else if (cuda_.memory == nullptr) {
      check(cudaMalloc(&data, bytes), " of state");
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

  /// The source is pageable, so the runtime has copied it by the time this returns. To do that it
  /// may wait for the stream.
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
    launch("store", store_kernel<T>, {1, 1}, cuda_.stream, to, value);
  }

  /// The bytes travel as kernel arguments, of which a launch takes 4,096.
  void store_bytes(void* to, void const* from, std::size_t bytes) const {
    bytes <= 128 ? store_in_parts<128>(to, from, bytes) : store_in_parts<4032>(to, from, bytes);
  }

  template <Element T, Element Other = T>
  void stats(Table<Segment> const& table, ChunkStats* chunks, GradRecord* record) const {
    launch_stats<T, TunedStatistics, Other>(target_, TunedStatistics::on(target_.architecture),
                                            table, chunks, record);
  }

  template <RowOp Op>
  void write_and_measure(Table<Segment> const& table, Op const& op, GradRecord* record,
                         ElementSummary* summary) const {
    launch_measured(target_, table, op, record, summary);
  }

  template <RowOp Op>
  void elementwise(Table<typename Op::row_type> const& table, Op const& op,
                   ElementSummary* summary) const {
    constexpr bool updates = requires { typename Op::rule_type; };
    constexpr bool writes_more = requires { op.scales; } || requires { op.average_rate; };
    using Tuned = std::conditional_t<updates && writes_more, TunedCopyingUpdate,
                                     std::conditional_t<updates, TunedUpdate, TunedTransfer>>;
    launch_elementwise<Tuned>(target_, Tuned::on(target_.architecture), table, op, summary);
  }

  template <RowOp Op>
  void add_squares(Table<Segment> const& table, Op const& op, SquareSums* sums) const {
    launch_squares(target_, table, op, sums);
  }

  template <DecisionTask Task>
  void decide(Task const& task, std::int64_t count) const {
    launch("decide", decide_kernel<Task>, {1, decide_threads}, cuda_.stream, task, count);
  }

 private:
  template <int Size>
  void store_in_parts(void* to, void const* from, std::size_t bytes) const {
    for (std::size_t at = 0; at < bytes; at += Size) {
      auto const count = least<std::size_t>(bytes - at, Size);
      Payload<Size> part{};
      std::memcpy(part.bytes, static_cast<std::byte const*>(from) + at, count);
      launch("store", store_bytes_kernel<Size>, {1, 128}, cuda_.stream,
             static_cast<unsigned char*>(to) + at, part, static_cast<int>(count));
    }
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
  LaunchTarget target_ = {};
};

}  // namespace detail

static_assert(Backend<Cuda>);

}  // namespace keel

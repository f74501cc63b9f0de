#include <keel/cuda/detail/streams.cuh>

#include "kernels.hpp"

namespace keel::python {
namespace {

using detail::check_cuda;

class CudaKernels final : public KernelsOn<Cuda> {
 public:
  CudaKernels() : KernelsOn(Cuda{nullptr}) {}

  void run_on(std::uintptr_t handle) override {
    auto* const wanted = reinterpret_cast<cudaStream_t>(handle);
    if (wanted != stream()) device_ = detail::Device<Cuda>({wanted});
  }

  detail::Progress const* poll(detail::Progress const* progress, bool alike) override {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(stream(), &capture), "querying the stream");
    if (capture != cudaStreamCaptureStatusNone) return nullptr;
    bool const arrived = copying_;
    if (copying_) {
      cudaError_t const status =
          alike ? cudaEventSynchronize(copied_.get()) : cudaEventQuery(copied_.get());
      if (status == cudaErrorNotReady) return nullptr;
      check_cuda(status, "reading an earlier step's result");
      latest_ = *static_cast<detail::Progress const*>(pinned_.data());
    }
    device_.copy(pinned_.data(), progress, sizeof *progress);
    check_cuda(cudaEventRecord(copied_.get(), stream()), "recording an event");
    copying_ = true;
    return arrived ? &latest_ : nullptr;
  }

  [[nodiscard]] bool may_apply(detail::Decision const* /*decision*/) const override { return true; }

 private:
  [[nodiscard]] cudaStream_t stream() const { return device_.target().stream; }

  detail::Buffer<Cuda> pinned_{device_, sizeof(detail::Progress), detail::Lifetime::pinned};
  detail::Event copied_ = detail::make_event();
  bool copying_ = false;
  detail::Progress latest_{};
};

}  // namespace

std::unique_ptr<Kernels> cuda_kernels() { return std::make_unique<CudaKernels>(); }

}  // namespace keel::python

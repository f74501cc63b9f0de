#include "cpu_kernels.hpp"

#include <keel/cpu/backend.hpp>

namespace keel::python {
namespace {

class CpuKernels final : public KernelsOn<Cpu> {
 public:
  CpuKernels() : KernelsOn(Cpu{}) {}

  void run_on(std::uintptr_t threads) override {
    device_ = detail::Device<Cpu>({static_cast<int>(threads), device_.settings().isa});
  }
  detail::Progress const* poll(detail::Progress const* progress, bool /*alike*/) override {
    return progress;
  }
  [[nodiscard]] bool may_apply(detail::Decision const* decision) const override {
    return decision->apply;
  }
};

}  // namespace

std::unique_ptr<Kernels> cpu_kernels() { return std::make_unique<CpuKernels>(); }

void prefer_huge_pages(void* data, std::size_t bytes) { detail::prefer_huge_pages(data, bytes); }

}  // namespace keel::python

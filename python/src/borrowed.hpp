#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include <keel/core/detail/memory.hpp>

#include "address.hpp"
#include "kernels.hpp"

namespace keel::python {

/// Returns the address of so many bytes, which the caller of the module keeps alive.
using Allocator = std::function<std::uintptr_t(std::size_t)>;

/// The back end of any `Kernels`, on PyTorch's memory.
struct Borrowed {
  Kernels* kernels;
  Allocator const* allocator;  ///< Is called only while a step is built.
};

}  // namespace keel::python

template <>
class keel::detail::Device<keel::python::Borrowed> {
 public:
  explicit Device(python::Borrowed backend)
      : on_(*backend.kernels), allocator_(backend.allocator) {}

  [[nodiscard]] void* allocate(std::size_t bytes, Lifetime lifetime) const {
    if (lifetime == Lifetime::pinned) return on_.get().allocate_pinned(bytes);
    return python::at_address((*allocator_)(bytes));
  }
  void deallocate(void* data, std::size_t bytes, Lifetime lifetime) const noexcept {
    if (lifetime == Lifetime::pinned) on_.get().free_pinned(data, bytes);
  }
  static void check(Region const& region) { region.check(); }
  void zero(void* data, std::size_t bytes) const { on_.get().zero(data, bytes); }
  void copy(void* to, void const* from, std::size_t bytes) const {
    on_.get().copy(to, from, bytes);
  }
  void upload(void* to, void const* from, std::size_t bytes) const {
    on_.get().upload(to, from, bytes);
  }
  void download(void* to, void const* from, std::size_t bytes) const {
    on_.get().download(to, from, bytes);
  }
  void store_bytes(void* to, void const* from, std::size_t bytes) const {
    on_.get().store_bytes(to, from, bytes);
  }
  void synchronize() const { on_.get().synchronize(); }

 private:
  std::reference_wrapper<python::Kernels> on_;
  python::Allocator const* allocator_;
};

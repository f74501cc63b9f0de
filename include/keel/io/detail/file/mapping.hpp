#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace keel::detail {

/// Owns what `mmap` gave. It is empty if that failed, and `errno` says why.
class Mapping {
 public:
  Mapping() = default;

  Mapping(std::size_t size, int protection, int flags, int descriptor, off_t offset = 0) {
    void* const data = ::mmap(nullptr, size, protection, flags, descriptor, offset);
    if (data != MAP_FAILED)  // NOLINT(performance-no-int-to-ptr)
      bytes_ = Bytes(static_cast<std::byte*>(data), Unmap{size});
  }

  [[nodiscard]] std::byte* data() const { return bytes_.get(); }
  [[nodiscard]] std::size_t size() const { return bytes_ ? bytes_.get_deleter().size : 0; }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const { ::munmap(data, size); }
  };
  using Bytes = std::unique_ptr<std::byte, Unmap>;

  Bytes bytes_{nullptr, Unmap{0}};
};

}  // namespace keel::detail

#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <span>

#include <keel/io/detail/file/file.hpp>

namespace keel::detail {

/// A file, mapped read-only. Its address survives a move.
class MappedFile {
 public:
  MappedFile() = default;

  explicit MappedFile(disk::File const& file) {
    auto const size = static_cast<std::size_t>(file.size());
    if (size == 0) return;
    void* const data = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
    if (data == MAP_FAILED) disk::fail_to("map", file.path());  // NOLINT(performance-no-int-to-ptr)
    mapping_ = Mapping(static_cast<std::byte*>(data), Unmap{size});
  }

  [[nodiscard]] std::span<std::byte const> bytes() const {
    return {mapping_.get(), mapping_ ? mapping_.get_deleter().size : 0};
  }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const { ::munmap(data, size); }
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  Mapping mapping_{nullptr, Unmap{0}};
};

}  // namespace keel::detail

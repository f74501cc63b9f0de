#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <span>

#include <keel/io/detail/file/file.hpp>
#include <keel/io/detail/file/mapping.hpp>

namespace keel::detail {

/// A file, mapped read-only. Its address survives a move.
class MappedFile {
 public:
  MappedFile() = default;

  explicit MappedFile(disk::File const& file) {
    auto const size = static_cast<std::size_t>(file.size());
    if (size == 0) return;
    mapping_ = Mapping(size, PROT_READ, MAP_PRIVATE, file.descriptor());
    if (mapping_.size() == 0) disk::fail_to("map", file.path());
  }

  [[nodiscard]] std::span<std::byte const> bytes() const {
    return {mapping_.data(), mapping_.size()};
  }

 private:
  Mapping mapping_;
};

}  // namespace keel::detail

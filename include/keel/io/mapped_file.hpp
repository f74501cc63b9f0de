#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <system_error>

#include <keel/core/error.hpp>

namespace keel::detail {

/// A regular file, mapped read-only. Its address survives a move.
class MappedFile {
 public:
  explicit MappedFile(std::string const& path) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    Descriptor const file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (file.number < 0) fail("open", path);
    struct stat status = {};
    if (::fstat(file.number, &status) != 0) fail("inspect", path);
    if (!S_ISREG(status.st_mode)) refuse("'", path, "' is not a regular file");
    auto const size = static_cast<std::size_t>(status.st_size);
    if (size == 0) return;
    void* const data = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
    if (data == MAP_FAILED) fail("map", path);  // NOLINT(performance-no-int-to-ptr)
    mapping_ = Mapping(static_cast<std::byte*>(data), Unmap{size});
  }

  [[nodiscard]] std::span<std::byte const> bytes() const {
    return {mapping_.get(), mapping_ ? mapping_.get_deleter().size : 0};
  }

 private:
  struct Descriptor {
    int number;
    ~Descriptor() {
      if (number >= 0) ::close(number);
    }
  };

  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const { ::munmap(data, size); }
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  [[noreturn]] static void fail(char const* action, std::string const& path) {
    int const code = errno;
    throw std::system_error(code, std::generic_category(),
                            concat("keel: cannot ", action, " '", path, "'"));
  }

  Mapping mapping_{nullptr, Unmap{0}};
};

}  // namespace keel::detail

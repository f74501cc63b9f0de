#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

#include <keel/io/detail/file/file.hpp>
#include <keel/io/detail/file/mapping.hpp>

namespace keel::detail::disk {

/// Reads from the disk straight into the caller's memory, which spares a copy and as much again of
/// the page cache. It is only a short cut: where it declines, `File::read` works or says why not.
class DirectFile {
 public:
  /// Positions and addresses must be multiples of this.
  static constexpr std::int64_t alignment = 4096;

  explicit DirectFile([[maybe_unused]] Path const& path) {
#if defined(__linux__) && defined(O_DIRECT)
    number_ = ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_DIRECT | O_CLOEXEC);
    may_write_ = ::access(path.c_str(), W_OK) == 0;
#endif
  }
  DirectFile(DirectFile const&) = delete;
  DirectFile& operator=(DirectFile const&) = delete;
  ~DirectFile() {
    if (number_ >= 0) ::close(number_);
  }

  [[nodiscard]] static std::int64_t aligned(std::int64_t bytes) {
    return (bytes + alignment - 1) / alignment * alignment;
  }

  /// `to` has room for `aligned(bytes)`.
  [[nodiscard]] bool try_read(std::int64_t position, std::int64_t bytes, std::byte* to) const {
    return number_ >= 0 &&
           ::pread(number_, to, static_cast<std::size_t>(aligned(bytes)), position) >= bytes;
  }

  /// Whether the page cache is known to hold that byte. Linux tells the truth only to a caller
  /// that may write the file.
  [[nodiscard]] bool is_cached([[maybe_unused]] std::int64_t position) const {
    unsigned char resident = 0;
#if defined(__linux__)
    std::int64_t const page = ::sysconf(_SC_PAGESIZE);
    Mapping const one(1, PROT_READ, MAP_SHARED, number_, position / page * page);
    if (one.size() > 0) ::mincore(one.data(), 1, &resident);
#endif
    return may_write_ && (resident & 1) != 0;
  }

 private:
  int number_ = -1;
  bool may_write_ = false;
};

}  // namespace keel::detail::disk

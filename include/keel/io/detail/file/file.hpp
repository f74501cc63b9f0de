#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <keel/core/detail/error.hpp>

// POSIX files, with errors that name them.
namespace keel::detail::disk {

using Path = std::filesystem::path;

inline std::string quote(Path const& path) { return concat("'", path.string(), "'"); }

[[noreturn]] inline void fail_to(char const* action, Path const& path, int code = errno) {
  throw std::system_error(code, std::generic_category(),
                          concat("keel: cannot ", action, " ", quote(path)));
}

inline std::span<std::byte const> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

class File {
 public:
  /// A regular file, to read.
  static File open(Path const& path) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    File file(path, O_RDONLY | O_NONBLOCK);
    if (!S_ISREG(file.status().st_mode)) refuse(quote(path), " is not a regular file");
    return file;
  }

  /// A file that must not exist yet, to write.
  static File create(Path const& path) { return {path, O_WRONLY | O_CREAT | O_EXCL}; }

  static File folder(Path const& path) {
    return {path.empty() ? "." : path, O_RDONLY | O_DIRECTORY};
  }

  File(File&& other) noexcept
      : path_(std::move(other.path_)),
        number_(std::exchange(other.number_, -1)),
        locked_(other.locked_) {}
  ~File() {
    if (number_ < 0) return;
    if (locked_) ::flock(number_, LOCK_UN);  // A child that was forked since would keep it.
    ::close(number_);
  }

  [[nodiscard]] Path const& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return number_; }
  [[nodiscard]] std::int64_t size() const { return status().st_size; }

  void read(std::int64_t position, std::span<std::byte> to) const {
    while (!to.empty()) {
      auto const done = ::pread(number_, to.data(), to.size(), position);
      if (done == 0) refuse(quote(path_), " is cut short before byte ", position);
      advance("read", done, position, to);
    }
  }

  [[nodiscard]] std::string text(std::int64_t position, std::int64_t bytes) const {
    std::string text(static_cast<std::size_t>(bytes), '\0');
    read(position, std::as_writable_bytes(std::span(text)));
    return text;
  }

  void write(std::int64_t position, std::span<std::byte const> from) const {
    while (!from.empty())
      advance("write", ::pwrite(number_, from.data(), from.size(), position), position, from);
  }

  /// Waits until the contents, or a folder's names, are on the disk.
  void sync() const {
    // EINVAL is from a file system that has nothing of the kind to flush.
    while (::fsync(number_) != 0 && errno != EINVAL) {
      if (errno != EINTR) fail_to("flush", path_);
    }
  }

  /// False if another holds the lock. It ends with this object, or with its process. A file system
  /// that has no locks counts as free.
  [[nodiscard]] bool try_lock() {
    locked_ = ::flock(number_, LOCK_EX | LOCK_NB) == 0;
    return locked_ || errno != EWOULDBLOCK;
  }

 private:
  File(Path path, int flags)
      : path_(std::move(path)), number_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
    if (number_ < 0) fail_to((flags & O_CREAT) != 0 ? "create" : "open", path_);
  }

  [[nodiscard]] struct stat status() const {
    struct stat status = {};
    if (::fstat(number_, &status) != 0) fail_to("inspect", path_);
    return status;
  }

  template <class Byte>
    requires(sizeof(Byte) == 1)
  void advance(char const* action, ssize_t done, std::int64_t& position,
               std::span<Byte>& rest) const {
    if (done < 0 && errno == EINTR) return;
    if (done < 0) fail_to(action, path_);
    position += done;
    rest = rest.subspan(static_cast<std::size_t>(done));
  }

  Path path_;
  int number_;
  bool locked_ = false;
};

/// Creates a folder and its parents, so that they outlast a loss of power.
inline void make_folder(Path const& path) {
  std::error_code ignored;
  if (path.empty() || std::filesystem::is_directory(path, ignored)) return;
  make_folder(path.parent_path());
  if (::mkdir(path.c_str(), 0777) != 0) {
    int const code = errno;
    if (!std::filesystem::is_directory(path, ignored)) fail_to("create the folder", path, code);
  }
  File::folder(path.parent_path()).sync();
}

inline void make_writable_folder(Path const& path) {
  make_folder(path);
  if (::access(path.c_str(), W_OK | X_OK) != 0) fail_to("write to", path);
}

/// The hidden name that a file or folder has while it is not whole.
inline Path partial_of(Path const& path) {
  return path.parent_path() / concat(".", path.filename().string(), ".partial");
}

/// Renames within one folder, atomically and durably.
inline void commit(Path const& from, Path const& to) {
  std::error_code error;
  std::filesystem::rename(from, to, error);
  if (error) fail_to("create", to, error.value());
  File::folder(to.parent_path()).sync();
}

/// Whether a name from a file stays inside the folder that it is relative to.
inline bool stays_inside(std::string const& name) {
  Path const path(name);
  for (Path const& part : path) {
    if (part == "..") return false;
  }
  return path.is_relative() && path.has_filename() && name.find('\0') == std::string::npos;
}

}  // namespace keel::detail::disk

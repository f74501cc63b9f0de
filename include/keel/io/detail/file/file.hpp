#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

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
      : path_(std::move(other.path_)), number_(std::exchange(other.number_, -1)) {}
  ~File() {
    if (number_ >= 0) ::close(number_);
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

inline std::string to_hex(std::uint64_t value) {
  std::string digits(16, '0');
  for (auto at = digits.rbegin(); value != 0; value /= 16) *at++ = "0123456789abcdef"[value % 16];
  return digits;
}

inline std::string random_word() {
  std::random_device random;
  return to_hex(std::uint64_t{random()} << 32 | random());
}

inline constexpr std::string_view partial_suffix = ".partial";

/// A hidden name for a file or folder that is not yet whole. No other writer has the same, so none
/// needs a lock, which on NFS might hold only on one machine.
inline Path partial_of(Path const& path) {
  return path.parent_path() /
         concat(".", path.filename().string(), ".", random_word(), partial_suffix);
}

/// Whether `partial_of` gives such names for `whole`.
inline bool is_partial_of(std::string_view name, std::string_view whole) {
  return name.size() == whole.size() + 18 + partial_suffix.size() &&
         name.starts_with(concat(".", whole, ".")) && name.ends_with(partial_suffix);
}

/// Whether a partial file, or all in a partial folder, has lain for an hour. A live writer writes
/// more often than that.
inline bool is_left_over(Path const& path) {
  namespace fs = std::filesystem;
  auto const stale = fs::file_time_type::clock::now() - std::chrono::hours(1);
  std::error_code error;
  if (fs::last_write_time(path, error) >= stale || error) return false;
  if (!fs::is_directory(path, error)) return !error;
  for (fs::directory_iterator at(path, error), end; !error && at != end; at.increment(error))
    if (at->last_write_time(error) >= stale || error) return false;
  return !error;
}

/// A folder that does not exist has none.
inline std::vector<std::string> names_in(Path const& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator at(folder, error), end; at != end; at.increment(error))
    names.push_back(at->path().filename().string());
  if (error && error != std::errc::no_such_file_or_directory)
    fail_to("list", folder, error.value());
  return names;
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

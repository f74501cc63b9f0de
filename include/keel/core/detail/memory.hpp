#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include <keel/core/backend.hpp>

namespace keel::detail {

class OutOfMemory : public std::bad_alloc {
 public:
  OutOfMemory(std::size_t bytes, char const* remedy)
      // NOLINTNEXTLINE(bugprone-throw-keyword-missing)
      : message_(concat("keel: out of memory for ", bytes, " bytes; ", remedy)) {}

  [[nodiscard]] char const* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Its copy cannot throw.
};

/// Runs `allocate`, and gives a plain `std::bad_alloc` words. An allocator's own error passes.
template <std::invocable Allocate>
auto allocating(std::size_t bytes, char const* remedy, Allocate allocate) {
  try {
    return allocate();
  } catch (std::bad_alloc const& error) {
    if (typeid(error) != typeid(std::bad_alloc)) throw;
    throw OutOfMemory(bytes, remedy);
  }
}

/// Room for a whole tensor on the host.
inline std::vector<float> host_floats(std::int64_t count, float value = 0) {
  auto const size = static_cast<std::size_t>(count);
  return allocating(
      size * sizeof(float),
      "this call holds a whole tensor on the host, as load_weights and export_weights do not",
      [&] { return std::vector<float>(size, value); });
}

/// Owns bytes of a back end's memory.
template <Backend B>
class Buffer {
 public:
  Buffer(Device<B> const& device, std::size_t bytes, Lifetime lifetime)
      : device_(device),
        data_(bytes > 0 ? allocating(bytes, memory_remedy(lifetime),
                                     [&] { return device.allocate(bytes, lifetime); })
                        : nullptr),
        bytes_(bytes),
        lifetime_(lifetime) {}
  Buffer(Buffer const&) = delete;
  Buffer(Buffer&& other) noexcept
      : device_(other.device_),
        data_(std::exchange(other.data_, nullptr)),
        bytes_(other.bytes_),
        lifetime_(other.lifetime_) {}
  Buffer& operator=(Buffer const&) = delete;
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(lifetime_, other.lifetime_);
    return *this;
  }
  ~Buffer() {
    if (data_ != nullptr) device_.deallocate(data_, bytes_, lifetime_);
  }

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  Device<B> device_;
  void* data_;
  std::size_t bytes_;
  Lifetime lifetime_;
};

/// Cuts arrays from one allocation. With no base it only measures, so that the code which lays
/// memory out is also the code that sizes it.
class Arena {
 public:
  explicit Arena(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  void* take_bytes(std::int64_t bytes) {
    std::byte* const data = base_ != nullptr && bytes > 0 ? base_ + used_ : nullptr;
    used_ += static_cast<std::size_t>(ceil_div(bytes, cache_line) * cache_line);
    if (bytes >= staggered_from) stagger();
    return data;
  }

  /// Arrays that are walked together fight over cache sets if they lie a power of two apart.
  void stagger() { used_ += 1280; }

  template <class T>
    requires std::is_trivially_copyable_v<T>
  T* take(std::int64_t count = 1) {
    return static_cast<T*>(take_bytes(count * static_cast<std::int64_t>(sizeof(T))));
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  static constexpr std::int64_t cache_line = 64;
  static constexpr std::int64_t staggered_from = 1 << 18;

  std::byte* base_;
  std::size_t used_ = 0;
};

/// Copies to and from some memory, as a `Device` does.
template <class M>
concept Memory = requires(M const& memory, void* data, std::size_t bytes) {
  memory.download(data, data, bytes);
  memory.upload(data, data, bytes);
};

template <Memory M, class T>
  requires std::is_trivially_copyable_v<T>
T fetch(M const& device, T const* from) {
  T value{};
  device.download(&value, from, sizeof value);
  return value;
}

template <Memory M, class T>
  requires std::is_trivially_copyable_v<T>
std::vector<T> fetch(M const& device, T const* from, std::int64_t count) {
  std::vector<T> values(static_cast<std::size_t>(count));
  device.download(values.data(), from, values.size() * sizeof(T));
  return values;
}

/// Room for a table's rows in a back end's memory.
template <Row R>
struct TableStorage {
  R* rows = nullptr;
  std::int32_t* chunk_rows = nullptr;

  TableStorage() = default;
  TableStorage(Arena& arena, Table<R> const& table)
      : rows(arena.take<R>(table.size)), chunk_rows(arena.take<std::int32_t>(table.chunks)) {}

  /// Copies numbered rows in, and points `table` at them.
  template <Memory M>
  void fill(M const& device, std::span<R const> source, Table<R>& table) const {
    std::vector<std::int32_t> owners(static_cast<std::size_t>(table.chunks));
    std::int32_t* next = owners.data();
    for (std::int32_t index = 0; R const& row : source)
      next = std::fill_n(next, ceil_div(row.count, chunk_size), index++);
    device.upload(rows, source.data(), source.size_bytes());
    device.upload(chunk_rows, owners.data(), owners.size() * sizeof(std::int32_t));
    table.rows = rows;
    table.chunk_rows = chunk_rows;
  }
};

/// A table that has its room, and the rows to put there.
template <Row R>
struct PlannedTable {
  std::vector<R> rows;
  Table<R> table;
  TableStorage<R> storage;

  PlannedTable() = default;
  PlannedTable(Arena& arena, std::vector<R> list)
      : rows(std::move(list)), table(number_rows(std::span(rows))), storage(arena, table) {}

  template <Memory M>
  void upload(M const& device) {
    storage.fill(device, std::span<R const>(rows), table);
  }
};

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <keel/core/regions.hpp>
#include <keel/core/table.hpp>

namespace keel {
namespace detail {

/// The loops, loads and stores of a back end. Each back end specialises it, with these members
/// besides the ones that `Backend` checks:
///
///   phase(name)                       a guard that names the work of its scope for a profiler
///   store(T* to, T value)             one write, in order with other work, without waiting
///   stats<T>(table, chunks, record)   gradient statistics; `chunks` may be null
///   elementwise(table, op, tally)     runs a `RowOp` over every element; `tally` may be null
///   write_and_measure(table, op, record, tally)
///                                     an `elementwise` that writes fp32 gradients, and their
///                                     `stats`
///   decide(task, count)               task.once(), then task.each(i) for i below `count`
template <class B>
class Device;

template <class Task>
concept DecisionTask = std::is_trivially_copyable_v<Task> && requires(Task const task) {
  task.once();
  task.each(std::int64_t{});
};

/// A side queue for collectives and the work between them, which runs in order. Each back end
/// specialises it; `Link` describes the members.
template <class B>
class Streams;

enum class Lifetime : std::uint8_t {
  state,    ///< Lives as long as its owner.
  scratch,  ///< Serves one call, and may be released while that call's work is still queued.
  pinned,   ///< The host's. A device can copy to and from it without waiting.
};

/// Every allocation is aligned to this many bytes.
inline constexpr std::size_t allocation_alignment = 256;

}  // namespace detail

/// Where tensors live and kernels run: `Cpu` or `Cuda`.
template <class B>
concept Backend = requires(detail::Device<B> const device, void* data, std::size_t bytes,
                           detail::Lifetime lifetime, detail::Region const& region) {
  { device.allocate(bytes, lifetime) } -> std::same_as<void*>;
  device.deallocate(data, bytes, lifetime);
  device.check(region);            // Refuses memory that kernels cannot use.
  device.zero(data, bytes);        // Enqueues.
  device.copy(data, data, bytes);  // Enqueues. Either side may be pinned memory.
  device.synchronize();
  device.upload(data, data, bytes);    // The source may be reused on return.
  device.download(data, data, bytes);  // Waits.
};

namespace detail {

/// Owns bytes of a back end's memory.
template <Backend B>
class Buffer {
 public:
  Buffer(Device<B> const& device, std::size_t bytes, Lifetime lifetime)
      : device_(device),
        data_(bytes > 0 ? device.allocate(bytes, lifetime) : nullptr),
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

template <Backend B, class T>
  requires std::is_trivially_copyable_v<T>
T fetch(Device<B> const& device, T const* from) {
  T value{};
  device.download(&value, from, sizeof value);
  return value;
}

template <Backend B, class T>
  requires std::is_trivially_copyable_v<T>
std::vector<T> fetch(Device<B> const& device, T const* from, std::int64_t count) {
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
  template <Backend B>
  void fill(Device<B> const& device, std::span<R const> source, Table<R>& table) const {
    std::vector<std::int32_t> owners;
    owners.reserve(static_cast<std::size_t>(table.chunks));
    std::int32_t index = 0;
    for (R const& row : source) {
      owners.resize(static_cast<std::size_t>(row.first_chunk + ceil_div(row.count, chunk_size)),
                    index++);
    }
    device.upload(rows, source.data(), source.size_bytes());
    device.upload(chunk_rows, owners.data(), owners.size() * sizeof(std::int32_t));
    table.rows = rows;
    table.chunk_rows = chunk_rows;
  }
};

}  // namespace detail
}  // namespace keel

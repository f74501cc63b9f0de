#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include <keel/core/detail/memory.hpp>

// To the free functions, a bad array is one that is null, misaligned, longer than 2^43 elements or
// not in the back end's memory, or that overlaps an output where they do not allow it.
namespace keel {

namespace detail {
template <std::ranges::range L>
using ElementIn = std::ranges::range_value_t<std::ranges::range_value_t<L>>;
}  // namespace detail

/// A host list of tensors, such as a `std::vector<std::span<T>>`. Only their addresses and sizes
/// are read, so the spans may point to a device.
template <class L>
concept TensorRange =
    std::ranges::sized_range<L> && std::ranges::contiguous_range<std::ranges::range_value_t<L>> &&
    Element<detail::ElementIn<L>>;

namespace detail {

/// Checks the arrays of one call: each is usable, and none overlaps another that is written.
template <Backend B>
class CallCheck {
 public:
  CallCheck(Device<B> const& device, std::string_view function, std::size_t tensors)
      : device_(device), function_(function), numbered_(tensors != 1) {}

  template <Element T>
  void reads(std::string_view role, std::size_t tensor, T const* data, std::int64_t count) {
    read_.push_back(checked(role, tensor, data, count));
  }

  template <Element T>
  void writes(std::string_view role, std::size_t tensor, T* data, std::int64_t count) {
    written_.insert(checked(role, tensor, data, count));
  }

  /// For an array of integers, `word_bytes` each.
  void uses(std::string_view role, void const* data, std::int64_t count, std::int64_t word_bytes,
            bool written) {
    Region const region{concat(function_, "'s ", role), data, count, {}, word_bytes};
    device_.check(region);
    written ? written_.insert(region) : read_.push_back(region);
  }

  void finish() const {
    for (Region const& region : read_) written_.check_clear(region);
  }

 private:
  template <Element T>
  Region checked(std::string_view role, std::size_t tensor, T const* data,
                 std::int64_t count) const {
    Region region{concat(function_, "'s ", role), data, count, dtype_of<T>};
    if (numbered_) region.name += concat(" ", tensor);
    device_.check(region);
    return region;
  }

  Device<B> const& device_;
  std::string_view function_;
  bool numbered_;
  RegionSet written_;
  std::vector<Region> read_;
};

/// A back-end task that finds the row of each of a table's chunks.
template <Row R>
struct FindChunkRows {
  R const* rows;
  std::int32_t size;
  std::int32_t* chunk_rows;

  KEEL_HD static void once() {}
  KEEL_HD void each(std::int64_t chunk) const {
    // The last row that starts at or before it, since those with no elements have no chunk.
    std::int32_t low = 0;
    for (std::int32_t high = size; high - low > 1;) {
      std::int32_t const middle = low + (high - low) / 2;
      (rows[middle].first_chunk <= chunk ? low : high) = middle;
    }
    chunk_rows[chunk] = low;
  }
};

/// The table of one call, made without waiting. A single row needs no memory.
template <Backend B, Row R>
class CallTable {
 public:
  CallTable(Device<B> const& device, std::span<R> rows)
      : table_(number_rows(rows)), memory_(device, bytes_for(table_), Lifetime::scratch) {
    if (table_.size == 1) {
      table_ = table_of(rows[0]);
    } else {
      Arena arena(memory_.data());
      TableStorage<R> const storage(arena, table_);
      device.store_bytes(storage.rows, rows.data(), rows.size_bytes());
      if (table_.chunks > 0) {
        device.decide(FindChunkRows<R>{storage.rows, static_cast<std::int32_t>(table_.size),
                                       storage.chunk_rows},
                      table_.chunks);
      }
      table_.rows = storage.rows;
      table_.chunk_rows = storage.chunk_rows;
    }
  }

  [[nodiscard]] Table<R> const& get() const { return table_; }

 private:
  static std::size_t bytes_for(Table<R> const& table) {
    if (table.elements > max_elements) refuse("one call takes 2^43 elements, not ", table.elements);
    Arena arena;
    if (table.size > 1) static_cast<void>(TableStorage<R>(arena, table));
    return arena.used();
  }

  Table<R> table_;
  Buffer<B> memory_;
};

/// Zeroed scratch for a call's results.
template <Backend B, class T>
  requires std::is_trivially_copyable_v<T>
class Results {
 public:
  explicit Results(Device<B> const& device, std::int64_t count = 1)
      : memory_(device, static_cast<std::size_t>(count) * sizeof(T), Lifetime::scratch) {
    device.zero(memory_.data(), memory_.bytes());
  }

  [[nodiscard]] T* get() const { return static_cast<T*>(memory_.data()); }

 private:
  Buffer<B> memory_;
};

}  // namespace detail
}  // namespace keel

#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "support/backend.hpp"

namespace test {

using keel::bfloat16;
using keel::half;

// From bits, because fast-math builds may not name these values.
inline float infinity() { return std::bit_cast<float>(keel::detail::opaque(0x7f800000U)); }
inline float not_a_number() { return std::bit_cast<float>(keel::detail::opaque(0x7fc00000U)); }

/// Elements in the back end's memory. They start `offset` elements into an aligned allocation and
/// end where it ends, so that a checker sees any access past them.
template <std::copyable T>
class Array {
 public:
  explicit Array(std::vector<T> const& values, std::size_t offset = 0)
      : memory_(device(), (offset + values.size()) * sizeof(T), keel::detail::Lifetime::state),
        view_(static_cast<T*>(memory_.data()) + offset, values.size()) {
    set(values);
  }

  [[nodiscard]] T* data() const { return view_.data(); }
  [[nodiscard]] std::int64_t size() const { return std::ssize(view_); }
  [[nodiscard]] std::span<T> span() const { return view_; }

  [[nodiscard]] std::vector<T> get() const { return keel::detail::fetch(device(), data(), size()); }

  [[nodiscard]] std::vector<float> floats() const {
    std::vector<T> const values = get();
    return {values.begin(), values.end()};
  }

  void set(std::vector<T> const& values) const {
    REQUIRE(values.size() == view_.size());
    device().upload(data(), values.data(), view_.size_bytes());
  }

  void fill(T value) const { set(std::vector<T>(view_.size(), value)); }
  void poke(std::int64_t index, T value) const {
    device().upload(data() + index, &value, sizeof(T));
  }

 private:
  keel::detail::Buffer<Backend> memory_;
  std::span<T> view_;
};

template <keel::Element T>
bool same_bits(std::vector<T> const& a, std::vector<T> const& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

/// Seeded values in [-scale, scale], the same with every standard library.
template <keel::Element T>
std::vector<T> random_values(std::size_t count, unsigned seed, double scale = 1) {
  std::mt19937 generator(seed);
  std::vector<T> values(count);
  for (T& value : values) {
    value = static_cast<float>(scale * (static_cast<double>(generator()) * 0x1p-31 - 1));
  }
  return values;
}

/// Around the widths of registers, lines, tiles and chunks; the last is shared among threads.
inline std::vector<std::size_t> awkward_sizes() {
  return {0, 1, 3, 7, 8, 9, 15, 17, 127, 255, 256, 257, 1023, 1025, 4095, 4096, 4097, 9001, 100003};
}

}  // namespace test

#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/math/access.hpp>

namespace keel::detail {

/// How near a prefetch brings its line, as `__builtin_prefetch` counts.
enum class Cache : std::uint8_t { second = 2, first = 3 };

/// How far ahead a pass prefetches: one that only reads, and one that also computes and writes.
inline constexpr std::ptrdiff_t read_ahead_bytes = 8192;
inline constexpr std::ptrdiff_t elements_ahead = 512;

/// The address may lie past the array, so it is formed as an integer.
template <Cache Into = Cache::first>
KEEL_INLINE void prefetch(void const* data, std::ptrdiff_t bytes_ahead) {
  auto const address = reinterpret_cast<std::intptr_t>(data) + bytes_ahead;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void const*>(address), 0, static_cast<int>(Into));
}

/// An instruction set that asks for memory ahead of each load. A formula fills the processor's
/// window within a few registers' worth, too few for it to run ahead by itself.
template <InstructionSet A>
struct Prefetching : A {
  template <Element T>
  KEEL_INLINE static typename A::V load(T const* from) {
    prefetch(from, elements_ahead * size_of(dtype_of<T>));
    if constexpr (A::width * sizeof(T) > 64) prefetch(from + A::width / 2, elements_ahead * 4);
    return A::load(from);
  }

  KEEL_INLINE static typename A::W load_codes(std::uint8_t const* from) {
    prefetch(from, elements_ahead);
    return A::load_codes(from);
  }

  /// 16-bit weights are written without having been read.
  template <Element T>
    requires(sizeof(T) == 2)
  KEEL_INLINE static void store_finite(T* to, typename A::V x) {
    prefetch(to, elements_ahead * 2);
    Access<A>{0}.store_finite(to, Lanes<A>(x));
  }
};

}  // namespace keel::detail

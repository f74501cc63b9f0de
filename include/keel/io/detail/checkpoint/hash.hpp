#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// At -O2 g++ leaves xxHash's inner loop rolled, with its sums in memory, at half the speed.
#if defined(__OPTIMIZE__) && !defined(__clang__) && !defined(__CUDACC__)
#pragma GCC push_options
#pragma GCC optimize("peel-loops")
#endif

// Inlined, so that there is no library to link.
#ifdef XXH_INLINE_ALL
#include <xxhash.h>
#else
#define XXH_INLINE_ALL
#include <xxhash.h>
#undef XXH_INLINE_ALL
#endif

#if defined(__OPTIMIZE__) && !defined(__clang__) && !defined(__CUDACC__)
#pragma GCC pop_options
#endif

namespace keel::detail::disk {

inline std::uint64_t hash_of(std::span<std::byte const> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace keel::detail::disk

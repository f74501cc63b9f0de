#pragma once

#include <cstdint>

#include <keel/core/config.hpp>

// Random bits are a function of what they are for, so they need no state and no order. Runs depend
// on these exact values.
namespace keel::detail {

/// SplitMix64's output function: a bijection in which every input bit reaches every output bit.
KEEL_HD constexpr std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

KEEL_HD constexpr std::uint64_t mix(std::uint64_t key, std::uint64_t counter) {
  return mix(mix(key + 0x9e3779b97f4a7c15U) + counter);
}

/// Where a seeded permutation of [0, size) sends `index`.
KEEL_HD constexpr std::uint64_t permute(std::uint64_t index, std::uint64_t size,
                                        std::uint64_t key) {
  int half_bits = 2;
  while ((size - 1) >> half_bits >> half_bits != 0) ++half_bits;
  std::uint64_t const mask = (std::uint64_t{1} << half_bits) - 1;
  // A Feistel network permutes a power of four; walking its cycle comes back into range.
  do {
    for (std::uint64_t round = 0; round < 6; ++round) {
      std::uint64_t const low = index & mask;
      index = (low << half_bits) | (((index >> half_bits) ^ mix(mix(key, round), low)) & mask);
    }
  } while (index >= size);
  return index;
}

}  // namespace keel::detail

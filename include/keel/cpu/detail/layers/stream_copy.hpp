#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <keel/core/detail/bits.hpp>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#include <emmintrin.h>
#endif

// Stores that pass the caches by, so that memory need not first be read. Arm's cores notice such a
// run of stores by themselves.
namespace keel::detail {

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)

/// From 32 MiB an output is gone from the last-level cache before anything reads it. A Xeon's core
/// streams more slowly than it reads and writes, though.
inline bool worth_streaming(std::int64_t bytes) {
  return bytes >= std::int64_t{32} << 20 && __builtin_cpu_is("amd");
}

/// `finish_streaming` must follow, before another thread reads the result.
inline void stream_copy(void* to, void const* from, std::size_t bytes) {
  constexpr std::size_t line = 64;
  auto* const out = static_cast<std::byte*>(to);
  auto const* const in = static_cast<std::byte const*>(from);
  std::size_t const head = least(bytes, (0 - reinterpret_cast<std::uintptr_t>(to)) % line);
  std::size_t const tail = head + (bytes - head) / line * line;
  std::memcpy(out, in, head);
  for (std::size_t at = head; at < tail; at += line) {
    KEEL_DETAIL_UNROLL
    for (std::size_t i = 0; i < line / sizeof(__m128i); ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(out + at) + i,
                       _mm_loadu_si128(reinterpret_cast<__m128i const*>(in + at) + i));
    }
  }
  std::memcpy(out + tail, in + tail, bytes - tail);
}

inline void finish_streaming() { _mm_sfence(); }

#else

inline bool worth_streaming(std::int64_t /*bytes*/) { return false; }
inline void stream_copy(void* to, void const* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
}
inline void finish_streaming() {}

#endif

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/launch.cuh>
#include <keel/cuda/detail/tuning.cuh>
#include <keel/math/lanes.hpp>

// A pack is the 16 bytes that one thread moves in one instruction.
namespace keel::detail {

inline constexpr int pack_bytes = 16;

template <std::copyable T>
inline constexpr int pack_size = pack_bytes / static_cast<int>(sizeof(T));

/// The elements from `data` to where the next pack starts.
template <std::copyable T>
__device__ KEEL_INLINE int elements_to_pack(T const* data) {
  auto const address = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(data));
  return static_cast<int>((0U - address) % pack_bytes / sizeof(T));
}

// Intrinsics even for the normal caching, because the compiler may split a plain vector access.

template <CacheHint Hint, std::copyable Vector>
__device__ KEEL_INLINE Vector load_vector(Vector const* from) {
  if constexpr (Hint == CacheHint::streaming) {
    return __ldcs(from);
  } else if constexpr (Hint == CacheHint::l2_only) {
    return __ldcg(from);
  } else {
    return __ldca(from);
  }
}

template <CacheHint Hint, std::copyable Vector>
__device__ KEEL_INLINE void store_vector(Vector* to, Vector value) {
  if constexpr (Hint == CacheHint::streaming) {
    __stcs(to, value);
  } else if constexpr (Hint == CacheHint::l2_only) {
    __stcg(to, value);
  } else {
    __stwb(to, value);
  }
}

template <CacheHint Hint = CacheHint::normal>
__device__ KEEL_INLINE uint4 load_pack(void const* from) {
  return load_vector<Hint>(static_cast<uint4 const*>(from));
}

template <CacheHint Hint = CacheHint::normal>
__device__ KEEL_INLINE void store_pack(void* to, uint4 pack) {
  store_vector<Hint>(static_cast<uint4*>(to), pack);
}

/// The two 16-bit elements of a word, each as the bits of a float.
template <Element T>
__device__ KEEL_INLINE uint2 widen_pair(std::uint32_t word) {
  uint2 pair{word << 16, word & 0xffff0000U};
  if constexpr (std::same_as<T, half>) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=r"(pair.x), "=r"(pair.y)
        : "r"(word));
  }
  return pair;
}

template <Element T>
__device__ KEEL_INLINE Floats<pack_size<T>> widen_pack(uint4 pack) {
  std::uint32_t const words[] = {pack.x, pack.y, pack.z, pack.w};
  return Portable<pack_size<T>>::generate([&](int i) {
    if constexpr (std::same_as<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      uint2 const pair = widen_pair<T>(words[i / 2]);
      return __uint_as_float(i % 2 == 0 ? pair.x : pair.y);
    }
  });
}

template <Element T>
__device__ KEEL_INLINE std::uint32_t narrow_pair(float low, float high) {
  return T(low).bits | (std::uint32_t{T(high).bits} << 16);
}

/// The same for values that are no NaN, whose payload the hardware would drop.
template <Element T>
__device__ KEEL_INLINE std::uint32_t narrow_finite_pair(float low, float high) {
  if constexpr (std::same_as<T, bfloat16> && compiled_architecture >= 80) {
    std::uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    return narrow_pair<T>(low, high);
  }
}

}  // namespace keel::detail

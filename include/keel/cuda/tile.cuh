#pragma once

#include <cstdint>

#include <keel/cuda/launch.cuh>
#include <keel/math/access.hpp>

namespace keel::detail {

/// The elements in one 16-byte access.
template <Element T>
inline constexpr int pack_size = 16 / static_cast<int>(sizeof(T));

__device__ KEEL_INLINE bool is_pack_aligned(void const* data) {
  return reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
}

// Intrinsics with the default caching, because the compiler splits a plain vector access when it
// can share the pieces with the unaligned path.
__device__ KEEL_INLINE uint4 load_pack(void const* from) {
  return __ldca(static_cast<uint4 const*>(from));
}
__device__ KEEL_INLINE void store_pack(void* to, uint4 pack) {
  __stwb(static_cast<uint4*>(to), pack);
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

/// A warp's view of 256 consecutive elements, for which all its lanes call together.
///
/// Lane l holds elements [4l, 4l + 4) of each half of the tile, so that an fp32 access is 16 bytes
/// a lane and contiguous across the warp. For 16-bit arrays, an even lane moves 16 bytes of the
/// first half and its neighbour 16 of the second, and the two swap what they hold for each other.
/// An array that is not 16-byte aligned moves element by element, without slowing the others.
struct WarpTile : Portable<8> {
  static constexpr int elements = width * warp_threads;

  /// A vote, so that the whole warp takes the same path.
  __device__ KEEL_INLINE static bool any_above(V x, std::uint32_t limit) {
    return __any_sync(whole_warp, Portable::any_above(x, limit)) != 0;
  }

  __device__ KEEL_INLINE static std::uint64_t team_max(std::uint64_t word) {
    KEEL_DETAIL_UNROLL
    for (int step = 1; step < warp_threads; step *= 2)
      word = greatest<std::uint64_t>(word, __shfl_xor_sync(whole_warp, word, step));
    return word;
  }

  __device__ KEEL_INLINE static W offsets() {
    return fill_lanes<W>([](int i) { return static_cast<std::uint32_t>(place(i)); });
  }

  /// A lane's 16 bytes of a 16-bit array, which nothing waits for until they are widened.
  struct Packed {
    uint4 pack;
    bool aligned;
  };

  template <Element T>
  __device__ KEEL_INLINE static Packed load_packed(T const* tile) {
    if (is_pack_aligned(tile)) return {load_pack(tile + pack_place()), true};
    return {pack_of([&](int i) { return read_word<std::uint16_t>(tile + place(i)); }), false};
  }

  template <Element T>
  __device__ KEEL_INLINE static V widen(Packed packed) {
    return widen_pack<T>(packed.aligned ? swap_halves(packed.pack) : packed.pack);
  }

  template <Element T>
  __device__ KEEL_INLINE static V load(T const* tile) {
    if constexpr (std::same_as<T, float>) {
      if (!is_pack_aligned(tile)) return generate([&](int i) { return tile[place(i)]; });
      auto const low = widen_pack<T>(load_pack(tile + place(0)));
      auto const high = widen_pack<T>(load_pack(tile + place(4)));
      return generate([&](int i) { return i < 4 ? low.lane[i % 4] : high.lane[i % 4]; });
    } else {
      return widen<T>(load_packed(tile));
    }
  }

  template <Element T>
  __device__ KEEL_INLINE static void store(T* tile, V x) {
    store_each(tile, [&](int i) { return T(x.lane[i]); });
  }

  __device__ KEEL_INLINE static void store_upper(bfloat16* tile, W x) {
    store_each(tile, [&](int i) {
      return bfloat16::from_bits(static_cast<std::uint16_t>(x.lane[i] >> 16));
    });
  }

 private:
  template <std::invocable<int> Bits>
  __device__ KEEL_INLINE static uint4 pack_of(Bits bits) {
    auto const pair = [&](int i) { return bits(i) | (std::uint32_t{bits(i + 1)} << 16); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  template <Element T, std::invocable<int> Elements>
  __device__ KEEL_INLINE static void store_each(T* tile, Elements element) {
    if (!is_pack_aligned(tile)) {
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < width; ++i) tile[place(i)] = element(i);
    } else if constexpr (std::same_as<T, float>) {
      auto const word = [&](int i) { return __float_as_uint(element(i)); };
      store_pack(tile + place(0), {word(0), word(1), word(2), word(3)});
      store_pack(tile + place(4), {word(4), word(5), word(6), word(7)});
    } else {
      store_pack(tile + pack_place(), swap_halves(pack_of([&](int i) { return element(i).bits; })));
    }
  }

  __device__ KEEL_INLINE static int place(int i) {
    return i / 4 * (elements / 2) + 4 * lane_id() + i % 4;
  }

  __device__ KEEL_INLINE static int pack_place() {
    return lane_id() % 2 * (elements / 2) + lane_id() / 2 * 8;
  }

  /// Trades an even lane's last 8 bytes for its neighbour's first 8. It is its own inverse.
  __device__ KEEL_INLINE static uint4 swap_halves(uint4 pack) {
    bool const even = lane_id() % 2 == 0;
    std::uint32_t const first = __shfl_xor_sync(whole_warp, even ? pack.z : pack.x, 1);
    std::uint32_t const second = __shfl_xor_sync(whole_warp, even ? pack.w : pack.y, 1);
    return even ? uint4{pack.x, pack.y, first, second} : uint4{first, second, pack.z, pack.w};
  }
};

template <Element T>
  requires(sizeof(T) == 2)
struct Loading<WarpTile, T> {
  WarpTile::Packed packed;

  __device__ KEEL_INLINE static Loading start(T const* from) {
    return {WarpTile::load_packed(from)};
  }
  __device__ KEEL_INLINE Lanes<WarpTile> operator()() const {
    return Lanes<WarpTile>(WarpTile::widen<T>(packed));
  }
};

}  // namespace keel::detail

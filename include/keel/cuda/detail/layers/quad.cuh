#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/pack.cuh>
#include <keel/math/detail/layers/rows.hpp>

// A thread's four neighbouring columns. Four, so that a warp's accesses are contiguous in any type.
namespace keel::detail {

using QuadValue = Lanes<Portable<4>>;

KEEL_HD KEEL_INLINE QuadValue quad_value(float4 quad) {
  return QuadValue(Floats<4>{{quad.x, quad.y, quad.z, quad.w}});
}

/// Four items as they lie in memory. A held row of 16-bit items so takes half the registers, and
/// nothing waits for a load until its value is used.
template <RowItem T>
struct Quad {
  std::uint32_t word[sizeof(T)];
};

/// Which of four columns are in [begin, end).
struct QuadBounds {
  int index;
  int begin;
  int end;

  [[nodiscard]] KEEL_HD KEEL_INLINE bool has(int i) const {
    return index + i >= begin && index + i < end;
  }
  [[nodiscard]] KEEL_HD KEEL_INLINE bool all() const { return index >= begin && index + 4 <= end; }
  [[nodiscard]] KEEL_HD KEEL_INLINE bool any() const { return index + 4 > begin && index < end; }

  [[nodiscard]] KEEL_HD KEEL_INLINE QuadValue select(QuadValue x, float outside) const {
    return QuadValue(
        Portable<4>::generate([&](int i) { return has(i) ? x.floats.lane[i] : outside; }));
  }
};

template <RowItem T>
__device__ KEEL_INLINE bool is_quad_aligned(T const* data) {
  return reinterpret_cast<std::uintptr_t>(data) % sizeof(Quad<T>) == 0;
}

// Ragged and unaligned quads are out of line, or they would be most of every kernel's code.

template <RowItem T>
__device__ __noinline__ Quad<T> load_items(T const* from, QuadBounds at) {
  Quad<T> quad{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!at.has(i)) continue;
    if constexpr (sizeof(T) == 4) {
      quad.word[i] = read_word<std::uint32_t>(from + i);
    } else if constexpr (sizeof(T) == 2) {
      quad.word[i / 2] |= std::uint32_t{read_word<std::uint16_t>(from + i)} << (i % 2 * 16);
    } else {
      quad.word[0] |= std::uint32_t{from[i]} << (i * 8);
    }
  }
  return quad;
}

template <Element T>
__device__ __noinline__ void store_items(T* to, QuadBounds at, Floats<4> values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (at.has(i)) store_element(to + i, values.lane[i]);
  }
}

/// Columns out of bounds are not touched, and read as zero.
template <RowItem T>
__device__ KEEL_INLINE Quad<T> load_quad(T const* row, QuadBounds at) {
  T const* const from = row + at.index;
  if (!at.all() || !is_quad_aligned(from)) return load_items(from, at);
  if constexpr (sizeof(T) == 4) {
    uint4 const pack = load_pack(from);
    return {{pack.x, pack.y, pack.z, pack.w}};
  } else if constexpr (sizeof(T) == 2) {
    uint2 const pair = __ldca(reinterpret_cast<uint2 const*>(from));
    return {{pair.x, pair.y}};
  } else {
    return {{__ldca(reinterpret_cast<unsigned const*>(from))}};
  }
}

template <RowItem T>
__device__ KEEL_INLINE QuadValue widen_quad(Quad<T> quad) {
  return QuadValue(Portable<4>::generate([&](int i) {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(quad.word[i]);
    } else if constexpr (sizeof(T) == 2) {
      uint2 const pair = widen_pair<T>(quad.word[i / 2]);
      return __uint_as_float(i % 2 == 0 ? pair.x : pair.y);
    } else {
      return static_cast<float>((quad.word[0] >> (i * 8)) & 0xffU);
    }
  }));
}

template <Element T>
__device__ KEEL_INLINE void store_quad(T* row, QuadBounds at, QuadValue value) {
  T* const to = row + at.index;
  float const* const f = value.floats.lane;
  if (!at.all() || !is_quad_aligned(to)) return store_items(to, at, value.floats);
  if constexpr (sizeof(T) == 4) {
    auto const word = [&](int i) { return __float_as_uint(f[i]); };
    store_pack(to, {word(0), word(1), word(2), word(3)});
  } else {
    auto const pair = [&](int i) { return T(f[i]).bits | (std::uint32_t{T(f[i + 1]).bits} << 16); };
    __stwb(reinterpret_cast<uint2*>(to), uint2{pair(0), pair(2)});
  }
}

/// The `Place` of a CUDA thread.
struct QuadPlace : QuadBounds {
  using Value = QuadValue;

  int slot;  ///< Which of the thread's quads. A constant once loops are unrolled.

  KEEL_DETAIL_ANY_SPACE
  template <RowItem T>
  [[nodiscard]] KEEL_HD KEEL_INLINE Value load(T const* row) const {
    return widen_quad(load_quad(row, *this));
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element T>
  KEEL_HD KEEL_INLINE void store(T* row, Value value) const {
    store_quad(row, *this, value);
  }

  /// Other warps keep the memory busy.
  template <Element T>
  KEEL_HD KEEL_INLINE static void expect(T const* /*array*/, std::int64_t /*row_start*/) {}
};

/// The quads that one thread has registers for.
inline constexpr int held_quads = 8;

/// A thread's share of a row, in registers.
template <RowItem T>
struct HeldRow {
  Quad<T> quads[held_quads];

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE QuadValue operator()(QuadPlace at) const {
    return widen_quad(quads[at.slot]);
  }
};

/// The same for computed values.
struct HeldValues {
  QuadValue values[held_quads];

  KEEL_HD KEEL_INLINE QuadValue operator()(QuadPlace at) const { return values[at.slot]; }
};

/// A row in shared memory. Each thread touches only its own quads, so it needs no barrier.
struct SpareRow {
  float4* quads;

  KEEL_HD KEEL_INLINE QuadValue operator()(QuadPlace at) const {
    return quad_value(quads[at.index / 4U]);
  }
  KEEL_HD KEEL_INLINE void set(QuadPlace at, QuadValue x) const {
    quads[at.index / 4U] = bit_cast<float4>(x.floats);
  }
};

struct SpareSums : SpareRow {
  float* row;  ///< Where they go in the end.

  KEEL_HD KEEL_INLINE void add(QuadPlace at, QuadValue x) const { set(at, (*this)(at) + x); }
};

}  // namespace keel::detail

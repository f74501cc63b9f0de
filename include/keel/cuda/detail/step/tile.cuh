#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/cuda/detail/fp8.cuh>
#include <keel/cuda/detail/pack.cuh>
#include <keel/cuda/detail/step/tile_arithmetic.cuh>
#include <keel/math/access.hpp>

namespace keel::detail {

/// The `InstructionSet` of a whole tile whose arrays are all aligned to 16 bytes.
///
/// A run is one pack of the widest array, so that each access is contiguous across the warp. With
/// runs of 4, an even lane moves 16 bytes of a 16-bit array's first half and its neighbour 16 of
/// the second, and the two swap what they hold for each other.
template <int Run, CacheHint Loads, CacheHint Stores>
  requires(Run == 4 || Run == 8)
struct AlignedTile : TileArithmetic {
  /// The lane's first run in its row. The `Access` has index 0, and an address is one instruction.
  std::uint32_t run;

  /// Whether it can take the chunk that holds `index`, of arrays at these addresses.
  __device__ KEEL_INLINE static bool serves(std::uintptr_t address_bits, std::int64_t index) {
    return address_bits % pack_bytes == 0 && index < std::int64_t{Run} << 32;
  }

  __device__ KEEL_INLINE static AlignedTile at(std::int64_t index) {
    return {{}, static_cast<std::uint32_t>(static_cast<std::uint64_t>(index) / Run) + lane_id()};
  }

  __device__ KEEL_INLINE void advance(int count) { run += static_cast<unsigned>(count) / Run; }

  [[nodiscard]] __device__ KEEL_INLINE W offsets() const {
    return fill_lanes<W>([&](int i) { return (run + i / Run * warp_threads) * Run + i % Run; });
  }

  /// What a lane has asked memory for. Nothing waits for it until it is widened.
  template <Element T>
  struct Started {
    uint4 packs[width / pack_size<T>];

    __device__ KEEL_INLINE V finish() const {
      if constexpr (std::same_as<T, float>) {
        auto const low = widen_pack<T>(packs[0]);
        auto const high = widen_pack<T>(packs[1]);
        return generate([&](int i) { return i < 4 ? low.lane[i % 4] : high.lane[i % 4]; });
      } else {
        return widen_pack<T>(swap_halves(packs[0]));
      }
    }
  };

  template <Element T>
  [[nodiscard]] __device__ KEEL_INLINE Started<T> start(T const* row) const {
    T const* const pack = own_pack(row);
    if constexpr (std::same_as<T, float>) {
      return {{load_pack<Loads>(pack), load_pack<Loads>(pack + elements / 2)}};
    } else {
      return {{load_pack<Loads>(pack)}};
    }
  }

  template <Element T>
  [[nodiscard]] __device__ KEEL_INLINE V load(T const* row) const {
    return start(row).finish();
  }

  template <Element T>
  __device__ KEEL_INLINE void store(T* row, V x) const {
    if constexpr (std::same_as<T, float>) {
      auto const word = [&](int i) { return __float_as_uint(x.lane[i]); };
      store_pack<Stores>(own_pack(row), {word(0), word(1), word(2), word(3)});
      store_pack<Stores>(own_pack(row) + elements / 2, {word(4), word(5), word(6), word(7)});
    } else {
      store_pairs(row, [&](int i) { return narrow_pair<T>(x.lane[i], x.lane[i + 1]); });
    }
  }

  __device__ KEEL_INLINE void store_finite(bfloat16* row, V x) const {
    store_pairs(row, [&](int i) { return narrow_finite_pair<bfloat16>(x.lane[i], x.lane[i + 1]); });
  }

  __device__ KEEL_INLINE void store_upper(bfloat16* row, W x) const {
    store_pairs(row, [&](int i) { return __byte_perm(x.lane[i], x.lane[i + 1], 0x7632); });
  }

  struct StartedCodes {
    uint2 bytes;

    __device__ KEEL_INLINE Bits<AlignedTile> operator()() const {
      return Bits<AlignedTile>(fill_lanes<W>(
          [&](int i) { return __byte_perm(i < 4 ? bytes.x : bytes.y, 0, 0x4440 + i % 4); }));
    }
  };

  [[nodiscard]] __device__ KEEL_INLINE StartedCodes start_codes(std::uint8_t const* row) const {
    if constexpr (Run == 8) {
      return {load_vector<Loads>(reinterpret_cast<uint2 const*>(row) + run)};
    } else {
      auto const* const word = reinterpret_cast<std::uint32_t const*>(row) + run;
      return {{load_vector<Loads>(word), load_vector<Loads>(word + warp_threads)}};
    }
  }

  __device__ KEEL_INLINE void store_codes(std::uint8_t* row, W x) const {
    store_bytes(row, {pack_low_bytes(x.lane), pack_low_bytes(x.lane + 4)});
  }

  template <SmallFormat F>
  __device__ KEEL_INLINE void store_fp8(F /*format*/, std::uint8_t* row, V x) const {
    auto const four = [](float const* v) { return pack_fp8<F>(v[0], v[1], v[2], v[3]); };
    store_bytes(row, {four(x.lane), four(x.lane + 4)});
  }

  __device__ KEEL_INLINE static W block_largest(W x) { return largest_in_blocks<Run>(x); }

  template <std::unsigned_integral Word>
  [[nodiscard]] __device__ KEEL_INLINE W load_by_block(Word const* row) const {
    std::uint32_t const first = __ldca(row + block_of(0));
    std::uint32_t const second = Run == width ? first : __ldca(row + block_of(Run));
    return fill_lanes<W>([&](int i) { return i < Run ? first : second; });
  }

  template <std::unsigned_integral Word>
  __device__ KEEL_INLINE void store_by_block(Word* row, W x) const {
    if (lane_id() % block_lanes<Run> != 0) return;
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < width; i += Run) __stwb(row + block_of(i), static_cast<Word>(x.lane[i]));
  }

 private:
  [[nodiscard]] __device__ KEEL_INLINE std::uint64_t block_of(int i) const {
    return std::uint64_t{run / block_lanes<Run>} + i / Run * Run;
  }

  __device__ KEEL_INLINE void store_bytes(std::uint8_t* row, uint2 bytes) const {
    if constexpr (Run == 8) {
      store_vector<Stores>(reinterpret_cast<uint2*>(row) + run, bytes);
    } else {
      auto* const word = reinterpret_cast<std::uint32_t*>(row) + run;
      store_vector<Stores>(word, bytes.x);
      store_vector<Stores>(word + warp_threads, bytes.y);
    }
  }

  template <Element T, std::invocable<int> Pair>
  __device__ KEEL_INLINE void store_pairs(T* row, Pair pair) const {
    store_pack<Stores>(own_pack(row), swap_halves({pair(0), pair(2), pair(4), pair(6)}));
  }

  /// The first that this lane moves.
  template <std::copy_constructible T>
    requires(sizeof(T) * Run <= pack_bytes)
  __device__ KEEL_INLINE T* own_pack(T* row) const {
    std::uint32_t const pack =
        sizeof(T) * Run == pack_bytes ? run : run / 2 + lane_id() % 2 * (warp_threads / 2);
    return row + std::uint64_t{pack} * pack_size<std::remove_const_t<T>>;
  }

  /// Trades an even lane's last 8 bytes for its neighbour's first 8. It is its own inverse.
  __device__ KEEL_INLINE static uint4 swap_halves(uint4 pack) {
    if constexpr (Run == 4) {
      bool const even = lane_id() % 2 == 0;
      std::uint32_t const first = __shfl_xor_sync(whole_warp, even ? pack.z : pack.x, 1);
      std::uint32_t const second = __shfl_xor_sync(whole_warp, even ? pack.w : pack.y, 1);
      pack = even ? uint4{pack.x, pack.y, first, second} : uint4{first, second, pack.z, pack.w};
    }
    return pack;
  }
};

template <InstructionSet Tile, Element T>
  requires std::derived_from<Tile, TileArithmetic>
struct Loading<Tile, T> {
  typename Tile::template Started<T> started;

  __device__ KEEL_INLINE static Loading start(Tile tile, T const* from) {
    return {tile.start(from)};
  }
  __device__ KEEL_INLINE Lanes<Tile> operator()() const { return Lanes<Tile>(started.finish()); }
};

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/cuda/detail/step/tile.cuh>

namespace keel::detail {

/// The shared memory that each warp needs for a `RaggedTile`: an fp32 tile and one pack.
inline constexpr int staging_bytes = TileArithmetic::elements * 4 + pack_bytes;

/// Up to a tile of one array, on its way through a warp's shared memory.
///
/// It moves as the aligned packs that lie wholly inside it, and one more access for the few
/// elements on either side. Packs are staged from the second on, so that the head fits in the
/// first.
template <std::unsigned_integral Word>
class StagedTile {
 public:
  __device__ KEEL_INLINE StagedTile(Word const* tile, int count)
      : head_(elements_to_pack(tile)), count_(count) {}

  [[nodiscard]] __device__ KEEL_INLINE Word& operator[](int element) const {
    return reinterpret_cast<Word*>(packs())[size - head_ + element];
  }

  /// Elements past the count become zeros.
  template <CacheHint Hint>
  __device__ KEEL_INLINE void fill(Word const* tile) const {
    uint4 loaded[rounds] = {};
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < rounds; ++i) {
      if (has_pack(i)) loaded[i] = load_pack<Hint>(tile + pack_start(i));
    }
    Word const word = has_lone() ? __ldca(tile + lone()) : Word{};
    __syncwarp();
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < rounds; ++i) staged_pack(i) = loaded[i];
    __syncwarp();
    if (has_lone() || lane_id() < size) (*this)[lone()] = word;
    __syncwarp();
  }

  template <CacheHint Hint>
  __device__ KEEL_INLINE void drain(Word* tile) const {
    __syncwarp();
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < rounds; ++i) {
      if (has_pack(i)) store_pack<Hint>(tile + pack_start(i), staged_pack(i));
    }
    if (has_lone()) __stwb(tile + lone(), (*this)[lone()]);
  }

 private:
  static constexpr int size = pack_size<Word>;
  static constexpr int rounds = TileArithmetic::width / size;

  __device__ KEEL_INLINE static uint4* packs() {
    return launch_shared_memory() + threadIdx.x / warp_threads * (staging_bytes / pack_bytes);
  }
  __device__ KEEL_INLINE static uint4& staged_pack(int round) {
    return packs()[1 + round * warp_threads + lane_id()];
  }

  [[nodiscard]] __device__ KEEL_INLINE int pack_start(int round) const {
    return head_ + (round * warp_threads + lane_id()) * size;
  }
  [[nodiscard]] __device__ KEEL_INLINE bool has_pack(int round) const {
    return pack_start(round) + size <= count_;
  }

  /// The lane's element of the head, or for later lanes of the tail. It may not exist.
  [[nodiscard]] __device__ KEEL_INLINE int lone() const {
    int const packed = greatest(count_ - head_, 0) & -size;
    return head_ - size + lane_id() + (lane_id() < size ? 0 : packed);
  }
  [[nodiscard]] __device__ KEEL_INLINE bool has_lone() const {
    return static_cast<unsigned>(lone()) < static_cast<unsigned>(count_);
  }

  int head_;  ///< The elements before the first pack.
  int count_;
};

/// Which of a tile's elements is a lane's i-th, where lanes hold runs of `Run` neighbours.
template <int Run>
__device__ KEEL_INLINE int tile_place(int i) {
  return i / Run * (Run * warp_threads) + Run * lane_id() + i % Run;
}

// Out of line, or these two would be most of a kernel's code and would set its registers.

template <int Run, CacheHint Hint, std::unsigned_integral Word>
__device__ __noinline__ Words<TileArithmetic::width> load_ragged(Word const* tile, int count) {
  StagedTile<Word> const staged(tile, count);
  staged.template fill<Hint>(tile);
  return fill_lanes<TileArithmetic::W>([&](int i) { return staged[tile_place<Run>(i)]; });
}

template <int Run, CacheHint Hint, std::unsigned_integral Word>
__device__ __noinline__ void store_ragged(Word* tile, int count,
                                          Words<TileArithmetic::width> words) {
  StagedTile<Word> const staged(tile, count);
  __syncwarp();
  KEEL_DETAIL_UNROLL
  for (int i = 0; i < TileArithmetic::width; ++i)
    staged[tile_place<Run>(i)] = static_cast<Word>(words.lane[i]);
  staged.template drain<Hint>(tile);
}

/// The `InstructionSet` of a tile that is part full, or whose arrays lie at any alignments.
template <int Run, CacheHint Loads, CacheHint Stores>
struct RaggedTile : TileArithmetic {
  int count;

  __device__ KEEL_INLINE static W offsets() {
    return fill_lanes<W>([](int i) { return static_cast<std::uint32_t>(tile_place<Run>(i)); });
  }

  /// An array that has been prefetched. With no count it reads as zeros.
  template <Element T>
  struct Started {
    T const* tile;
    int count;

    __device__ KEEL_INLINE V finish() const { return RaggedTile{{}, count}.load(tile); }
  };

  template <Element T>
  [[nodiscard]] __device__ KEEL_INLINE Started<T> start(T const* tile) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(tile + least(width * lane_id(), count - 1)));
    return {tile, count};
  }

  template <Element T>
  [[nodiscard]] __device__ KEEL_INLINE V load(T const* tile) const {
    W const words = load_ragged<Run, Loads>(reinterpret_cast<Word<T> const*>(tile), count);
    return generate([&](int i) {
      return static_cast<float>(bit_cast<T>(static_cast<Word<T>>(words.lane[i])));
    });
  }

  template <Element T>
  __device__ KEEL_INLINE void store(T* tile, V x) const {
    store_words(tile, fill_lanes<W>([&](int i) { return bit_cast<Word<T>>(T(x.lane[i])); }));
  }

  __device__ KEEL_INLINE void store_finite(bfloat16* tile, V x) const {
    store_words(tile,
                fill_lanes<W>([&](int i) { return narrow_finite_pair<bfloat16>(x.lane[i], 0); }));
  }

  __device__ KEEL_INLINE void store_upper(bfloat16* tile, W x) const {
    store_words(tile, shift_right(x, 16));
  }

  // Bytes are too few to be worth staging.

  [[nodiscard]] __device__ KEEL_INLINE W load_codes(std::uint8_t const* tile) const {
    return fill_lanes<W>([&](int i) { return has(i) ? tile[tile_place<Run>(i)] : 0U; });
  }

  __device__ KEEL_INLINE void store_codes(std::uint8_t* tile, W x) const {
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < width; ++i)
      if (has(i)) tile[tile_place<Run>(i)] = static_cast<std::uint8_t>(x.lane[i]);
  }

  [[nodiscard]] __device__ KEEL_INLINE W inside(W x) const {
    return fill_lanes<W>([&](int i) { return has(i) ? x.lane[i] : 0U; });
  }

  __device__ KEEL_INLINE static W block_largest(W x)
    requires(Run == width)
  {
    return largest_in_blocks<Run>(x);
  }

  template <std::unsigned_integral Entry>
  [[nodiscard]] __device__ KEEL_INLINE W load_by_block(Entry const* tile) const {
    return splat_word(has(0) ? tile[lane_id() / block_lanes<Run>] : 0U);
  }

  template <std::unsigned_integral Entry>
  __device__ KEEL_INLINE void store_by_block(Entry* tile, W x) const {
    if (has(0) && lane_id() % block_lanes<Run> == 0)
      tile[lane_id() / block_lanes<Run>] = static_cast<Entry>(x.lane[0]);
  }

 private:
  [[nodiscard]] __device__ KEEL_INLINE bool has(int i) const { return tile_place<Run>(i) < count; }

  template <Element T>
  using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>;

  template <Element T>
  __device__ KEEL_INLINE void store_words(T* tile, W words) const {
    store_ragged<Run, Stores>(reinterpret_cast<Word<T>*>(tile), count, words);
  }
};

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/cuda/detail/layers/quad.cuh>

namespace keel::detail {

/// A block that has one quad of the sum's lanes in each thread.
inline constexpr int row_block_threads = sum_lanes / 4;

KEEL_HD constexpr int quads_in(int columns) { return (columns + 3) / 4; }

/// Where a block's reductions meet. With two arrays, neither is written while the last
/// reduction may still read it.
template <bool Holds>
struct BlockExchange {
  static constexpr int most_terms = Holds ? 2 : 4;

  float4 lanes[most_terms][row_block_threads];
  float4 halved[most_terms][warp_threads];

  __device__ KEEL_INLINE static BlockExchange& get() {
    __shared__ BlockExchange exchange;
    return exchange;
  }
};

/// The `RowTeam` of a warp or a block. With `Holds` its rows fit in registers, and are read once.
template <int Threads, bool Holds>
  requires(Threads == row_block_threads || (Threads == warp_threads && Holds))
struct CudaTeam {
  static constexpr int threads = Threads;
  static constexpr int step = 4 * Threads;
  static constexpr int capacity = held_quads * step;

  static constexpr bool holds = Holds;
  static constexpr bool streams = false;

  float4* spare_rows;  ///< The team's own, each as long as its columns.
  int begin = 0;
  int end = 0;

  [[nodiscard]] __device__ KEEL_INLINE CudaTeam over(int first, int last) const {
    return {spare_rows, first, last};
  }

  template <ColumnFunction F>
  __device__ KEEL_INLINE void each(F const& f) const {
    if constexpr (Holds) {
#pragma unroll
      for (int slot = 0; slot < held_quads; ++slot) {
        if (QuadPlace const at = place(slot); at.any()) f(at);
      }
    } else {
#pragma unroll 1
      for (int slot = begin / step; slot * step < end; ++slot) {
        if (QuadPlace const at = place(slot); at.any()) f(at);
      }
    }
  }

  template <RowItem T>
  [[nodiscard]] __device__ KEEL_INLINE auto read(T const* row) const {
    if constexpr (Holds) {
      HeldRow<T> held{};
      if (row != nullptr) each([&](QuadPlace at) { held.quads[at.slot] = load_quad(row, at); });
      return held;
    } else {
      return Fetched<T>{row};
    }
  }

  template <Element T>
  [[nodiscard]] __device__ KEEL_INLINE auto reread(T const* row, int spare) const {
    if constexpr (Holds) {
      auto const held = read(row);
      SpareRow const kept = spare_row(spare);
      if (row != nullptr) each([&](QuadPlace at) { kept.set(at, held(at)); });
      return kept;
    } else {
      return Fetched<T>{row};
    }
  }

  template <ColumnFunction F>
  [[nodiscard]] __device__ KEEL_INLINE auto keep(F const& f) const {
    if constexpr (Holds) {
      HeldValues held{};
      each([&](QuadPlace at) { held.values[at.slot] = f(at); });
      return held;
    } else {
      return f;
    }
  }

  template <int Sums, int Maxima, ColumnFunction F>
  [[nodiscard]] __device__ KEEL_INLINE Floats<Sums + Maxima> reduce(F const& f) const {
    using R = Reductions<Sums, Maxima>;
    using Lot = Terms<QuadValue, R::count>;
    auto const merge = [](Lot a, Lot const& b) {
#pragma unroll
      for (int k = 0; k < R::count; ++k) a.term[k] = R::combine(k, a.term[k], b.term[k]);
      return a;
    };
    auto const inside = [&](QuadPlace at) {
      Lot lot = f(at);
#pragma unroll
      for (int k = 0; k < R::count; ++k) {
        lot.term[k] = R::first(k, at.select(lot.term[k], R::identity(k)));
      }
      return lot;
    };
    Lot lot;
#pragma unroll
    for (int k = 0; k < R::count; ++k) lot.term[k] = R::identity(k);

    if constexpr (Threads == warp_threads) {
      lot = halve_eight(merge, [&](int slot) KEEL_DETAIL_INLINED {
        QuadPlace const at = place(slot);
        return at.any() ? inside(at) : lot;
      });
      __syncwarp();  // What a thread read before this, another may overwrite after it.
    } else {
      static_assert(R::count <= BlockExchange<Holds>::most_terms);
      each([&](QuadPlace at) { lot = merge(lot, inside(at)); });
      auto& shared = BlockExchange<Holds>::get();
#pragma unroll
      for (int k = 0; k < R::count; ++k)
        shared.lanes[k][rank()] = bit_cast<float4>(lot.term[k].floats);
      __syncthreads();
      constexpr int kept = 4 * warp_threads;
      for (int place = rank(); place < R::count * kept; place += Threads) {
        int const k = place / kept;
        auto const* const lanes = reinterpret_cast<float const*>(shared.lanes[k]) + place % kept;
        reinterpret_cast<float*>(shared.halved)[place] =
            halve_eight([k](auto a, auto b) { return R::combine(k, a, b); },
                        [&](int warp) { return Lanes<Scalar>(lanes[warp * kept]); })
                .floats.lane[0];
      }
      __syncthreads();
#pragma unroll
      for (int k = 0; k < R::count; ++k) lot.term[k] = quad_value(shared.halved[k][lane_id()]);
    }
    Floats<R::count> result;
#pragma unroll
    for (int k = 0; k < R::count; ++k) result.lane[k] = fold_warp<Sums, Maxima>(k, lot.term[k]);
    return result;
  }

  template <Element T, ColumnFunction F>
  __device__ KEEL_INLINE void write(T* row, int width, float fill, F const& f) const {
    over(0, width).each([&](QuadPlace out) {
      QuadPlace const at = place(out.slot);
      out.store(row, at.any() ? at.select(f(at), fill) : QuadValue(fill));
    });
  }

  [[nodiscard]] __device__ KEEL_INLINE auto sums(float* row, int spare) const {
    if constexpr (Holds) {
      SpareSums const held{spare_row(spare), row};
      each([&](QuadPlace at) { held.set(at, 0.0F); });
      return held;
    } else {
      each([&](QuadPlace at) { at.store(row, 0.0F); });
      return StoredSums{row};
    }
  }
  __device__ KEEL_INLINE void flush(SpareSums const& held) const {
    each([&](QuadPlace at) { at.store(held.row, held(at)); });
  }
  __device__ static void flush(StoredSums /*sums*/) {}

  /// A branch that all threads take alike costs less than a second copy of the code.
  template <std::invocable<bool> F>
  __device__ KEEL_INLINE static void given(bool answer, F const& f) {
    f(answer);
  }

  template <std::invocable F>
  __device__ KEEL_INLINE static void once(F const& f) {
    if constexpr (Threads == warp_threads) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    if (rank() == 0) f();
  }

  template <std::invocable<int> F>
    requires(Threads == row_block_threads)
  [[nodiscard]] __device__ std::int64_t count(F const& f) const {
    long long mine = 0;
    for (int i = begin + rank(); i < end; i += Threads) mine += f(i);
    for (int gap = warp_threads / 2; gap > 0; gap /= 2) {
      mine += __shfl_xor_sync(whole_warp, mine, gap);
    }
    return sum_warps(mine).all;
  }

  template <std::predicate<int> Test, std::invocable<int, int> F>
    requires(Threads == row_block_threads)
  __device__ void number(Test const& test, F const& f) const {
    std::int64_t passed = 0;
    for (int first = begin; first < end; first += Threads) {
      int const i = first + rank();
      bool const passes = i < end && test(i);
      unsigned const votes = __ballot_sync(whole_warp, passes);
      WarpSums const found = sum_warps(__popc(votes));
      int const in_warp = __popc(votes & ((1U << lane_id()) - 1));
      if (i < end) f(i, passes ? static_cast<int>(passed + found.earlier) + in_warp : -1);
      passed += found.all;
    }
  }

 private:
  struct WarpSums {
    std::int64_t earlier;
    std::int64_t all;
  };

  __device__ KEEL_INLINE static int rank() { return static_cast<int>(threadIdx.x % Threads); }

  [[nodiscard]] __device__ KEEL_INLINE QuadPlace place(int slot) const {
    // Opaque, or every slot's bounds and addresses would be held in registers from row to row.
    int first = 4 * rank();
    asm volatile("" : "+r"(first));
    __builtin_assume(first >= 0 && first < step && first % 4 == 0);
    return {{slot * step + first, begin, end}, slot};
  }

  [[nodiscard]] __device__ KEEL_INLINE SpareRow spare_row(int which) const {
    return {spare_rows + which * quads_in(end)};
  }

  /// A warp's eight quads, like a block's eight warps, are the top three bits of the lane number.
  template <std::copy_constructible Merge, std::invocable<int> Part>
  __device__ KEEL_INLINE static auto halve_eight(Merge const& merge, Part const& part) {
    auto const even = merge(merge(part(0), part(4)), merge(part(2), part(6)));
    return merge(even, merge(merge(part(1), part(5)), merge(part(3), part(7))));
  }

  /// Adds one number from each warp.
  __device__ static WarpSums sum_warps(std::int64_t own) {
    __shared__ std::int64_t numbers[Threads / warp_threads];
    __syncthreads();
    if (lane_id() == 0) numbers[rank() / warp_threads] = own;
    __syncthreads();
    WarpSums found{};
    for (int warp = 0; warp < Threads / warp_threads; ++warp) {
      if (warp == rank() / warp_threads) found.earlier = found.all;
      found.all += numbers[warp];
    }
    return found;
  }

  /// Halves a warp's 128 lanes: across threads first, and within the quad last. The first two steps
  /// also deal the quad out among the threads, which saves 12 of 20 shuffles.
  template <int Sums, int Maxima>
  __device__ KEEL_INLINE static float fold_warp(int k, QuadValue quad) {
    using R = Reductions<Sums, Maxima>;
    auto const trade = [k](float kept, float given, int gap) {
      Lanes<Scalar> const taken = __shfl_xor_sync(whole_warp, given, gap);
      return R::combine(k, Lanes<Scalar>(kept), taken).floats.lane[0];
    };
    auto const deal = [&](float low, float high, int gap) {
      bool const upper = (lane_id() & gap) != 0;
      return trade(upper ? high : low, upper ? low : high, gap);
    };
    float const* const f = quad.floats.lane;
    float const even = deal(f[0], f[2], 16);
    float const odd = deal(f[1], f[3], 16);
    float x = deal(even, odd, 8);
    x = trade(x, x, 4);
    x = trade(x, x, 2);
    x = trade(x, x, 1);
    x = trade(x, x, 16);
    return R::finish(trade(x, x, 8));
  }
};

}  // namespace keel::detail

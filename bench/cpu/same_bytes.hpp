#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "support/arrays.hpp"
#include "support/timer.hpp"

// Loops that move a pass's bytes in the widest registers, with no arithmetic, and prefetch as far
// ahead as keel does. `volatile` keeps the compiler from dropping a load, or the store of a value
// that was just loaded.
namespace bench {

using keel::detail::Cache;
using keel::detail::elements_ahead;

/// The loops take whole blocks of this many elements.
inline constexpr std::int64_t block = 32;

template <int Bytes>
struct Register;
template <>
struct Register<16> {
  using type = char __attribute__((vector_size(16), may_alias));
};
template <>
struct Register<32> {
  using type = char __attribute__((vector_size(32), may_alias));
};
template <>
struct Register<64> {
  using type = char __attribute__((vector_size(64), may_alias));
};

template <keel::StatePolicy State, Cache Into>
struct SameBytes {
  Arrays<State> arrays;
  std::int64_t begin;
  std::int64_t end;
  bool update;  ///< Whether to move the update's bytes, or only to read the gradients.

  template <keel::detail::InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    constexpr int bytes = A::width >= 4 ? 4 * A::width : 16;
    using R = typename Register<bytes>::type;
    auto const* grads = reinterpret_cast<R const volatile*>(arrays.grads + begin);
    auto const* const last = reinterpret_cast<R const volatile*>(arrays.grads + end);
    if (!update) {
      for (; grads != last; grads += 64 / bytes) {
        ahead(grads, keel::detail::read_ahead_bytes);
        for (int i = 0; i < 64 / bytes; ++i) [[maybe_unused]]
          R const value = grads[i];
      }
      return;
    }
    Arrays<State> const a = arrays;
    for (std::int64_t i = begin; grads != last; ++grads, i += bytes / 2) {
      if constexpr (!std::same_as<State, keel::StochasticState>) rewrite<bytes>(a.master + i);
      rewrite<bytes>(a.slots[0] + i);
      rewrite<bytes>(a.slots[1] + i);
      ahead(grads, 2 * elements_ahead);
      R const gradient = *grads;
      if constexpr (std::same_as<State, keel::Fp32State>) {
        ahead(a.weights + i, 2 * elements_ahead);
        *reinterpret_cast<R volatile*>(a.weights + i) = gradient;
      } else {
        rewrite<bytes>(a.weights + i);
      }
    }
  }

  KEEL_INLINE static void ahead(void const volatile* data, std::ptrdiff_t bytes) {
    keel::detail::prefetch<Into>(const_cast<void const*>(data), bytes);
  }

  /// Reads and writes as many elements as a register holds gradients.
  template <int Bytes, keel::Element T>
  KEEL_INLINE static void rewrite(T* data) {
    using R = typename Register<Bytes>::type;
    KEEL_DETAIL_UNROLL
    for (std::size_t i = 0; i < sizeof(T) / 2; ++i) {
      ahead(data, static_cast<std::ptrdiff_t>(elements_ahead * sizeof(T) + i * Bytes));
      R const value = reinterpret_cast<R volatile*>(data)[i];
      reinterpret_cast<R volatile*>(data)[i] = value;
    }
  }
};

template <Cache Into, keel::StatePolicy State>
void move_through(Arrays<State> const& arrays, int threads, bool update) {
  keel::Isa const isa = keel::select_isa();
  std::int64_t const blocks = arrays.count / block;
#if defined(_OPENMP)
#pragma omp parallel for num_threads(threads)
#endif
  for (int share = 0; share < threads; ++share) {
    keel::detail::dispatch(isa,
                           SameBytes<State, Into>{arrays, blocks * share / threads * block,
                                                  blocks * (share + 1) / threads * block, update});
  }
}

/// Which level is the better to prefetch into depends on the processor, so the first call races
/// them. Time only the later calls.
template <keel::StatePolicy State>
void move_same_bytes(Arrays<State> const& arrays, int threads, bool update) {
  using Loop = void (*)(Arrays<State> const&, int, bool);
  static std::map<std::pair<int, bool>, Loop> winners;
  Loop& winner = winners[{threads, update}];
  if (winner == nullptr) {
    Loop const first = move_through<Cache::first, State>;
    Loop const second = move_through<Cache::second, State>;
    auto const seconds = [&](Loop loop) {
      return wall_seconds([&] { loop(arrays, threads, update); });
    };
    int first_wins = 0;
    for (int round = 0; round < 9; ++round) first_wins += seconds(first) < seconds(second) ? 1 : -1;
    winner = first_wins > 0 ? first : second;
  }
  winner(arrays, threads, update);
}

}  // namespace bench

#pragma once

#include <cstdint>

#include "support/arrays.hpp"

// Loops that move a pass's bytes in the widest registers, with no arithmetic, and prefetch as far
// ahead as keel does, into the second-level cache, which is faster for them. `volatile` keeps the
// compiler from dropping a load, or the store of a value that was just loaded.
namespace bench {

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

template <keel::StatePolicy State>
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
        ahead(grads, 4096);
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
      ahead(grads, 512);
      R const gradient = *grads;
      if constexpr (std::same_as<State, keel::Fp32State>) {
        ahead(a.weights + i, 512);
        *reinterpret_cast<R volatile*>(a.weights + i) = gradient;
      } else {
        rewrite<bytes>(a.weights + i);
      }
    }
  }

  KEEL_INLINE static void ahead(void const volatile* data, std::ptrdiff_t bytes) {
    keel::detail::prefetch<keel::detail::Cache::second>(const_cast<void const*>(data), bytes);
  }

  /// Reads and writes as many elements as a register holds gradients.
  template <int Bytes, keel::Element T>
  KEEL_INLINE static void rewrite(T* data) {
    using R = typename Register<Bytes>::type;
    KEEL_DETAIL_UNROLL
    for (std::size_t i = 0; i < sizeof(T) / 2; ++i) {
      ahead(data, static_cast<std::ptrdiff_t>(256 * sizeof(T) + i * Bytes));
      R const value = reinterpret_cast<R volatile*>(data)[i];
      reinterpret_cast<R volatile*>(data)[i] = value;
    }
  }
};

template <keel::StatePolicy State>
void move_same_bytes(Arrays<State> const& arrays, int threads, bool update) {
  keel::Isa const isa = keel::select_isa();
  std::int64_t const blocks = arrays.count / block;
#if defined(_OPENMP)
#pragma omp parallel for num_threads(threads)
#endif
  for (int share = 0; share < threads; ++share) {
    keel::detail::dispatch(isa, SameBytes<State>{arrays, blocks * share / threads * block,
                                                 blocks * (share + 1) / threads * block, update});
  }
}

}  // namespace bench

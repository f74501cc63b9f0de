#pragma once

#include <cstdint>

#include <keel/keel.hpp>

// Loops that move a pass's bytes in the widest registers, with no arithmetic. `volatile` keeps the
// compiler from dropping a load, or the store of a value that was just loaded.
namespace bench {

using Arrays = keel::UpdateTensor<keel::bfloat16>;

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

struct SameBytes {
  Arrays arrays;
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
        for (int i = 0; i < 64 / bytes; ++i) [[maybe_unused]]
          R const value = grads[i];
      }
      return;
    }
    auto* weights = reinterpret_cast<R volatile*>(arrays.weights + begin);
    auto* master = reinterpret_cast<R volatile*>(arrays.master + begin);
    auto* first = reinterpret_cast<R volatile*>(arrays.slots[0] + begin);
    auto* second = reinterpret_cast<R volatile*>(arrays.slots[1] + begin);
    for (; grads != last; ++grads, ++weights) {
      for (int i = 0; i < 2; ++i, ++master, ++first, ++second) {
        R const w = *master;
        R const m = *first;
        R const v = *second;
        *master = w;
        *first = m;
        *second = v;
      }
      R const g = *grads;
      *weights = g;
    }
  }
};

inline void move_same_bytes(Arrays const& arrays, int threads, bool update) {
  keel::Isa const isa = keel::select_isa();
  std::int64_t const blocks = arrays.count / block;
#if defined(_OPENMP)
#pragma omp parallel for num_threads(threads)
#endif
  for (int share = 0; share < threads; ++share) {
    keel::detail::dispatch(isa, SameBytes{arrays, blocks * share / threads * block,
                                          blocks * (share + 1) / threads * block, update});
  }
}

}  // namespace bench

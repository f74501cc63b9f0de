#pragma once

#include <cstdint>

#include <keel/cpu/detail/simd/twice.hpp>

namespace keel::detail {

/// An instruction set that can move a register's worth of bf16 pairs.
template <class A>
concept MovesPairs = InstructionSet<A> && requires(bfloat16* data) {
  A::store_pairs(data, A::load_pairs(data), A::bf16_rounded(A::splat(0)));
};

/// The `InstructionSet` for work on bf16 arrays alone: two registers of `A`, one for the even
/// elements and one for the odd. Widening is then a shift or a mask, and no element changes lane.
template <MovesPairs A>
struct EvenOdd : TwoRegisters<A> {
  using typename TwoRegisters<A>::V;
  using typename TwoRegisters<A>::W;

  KEEL_INLINE static W offsets() {
    auto const even = A::shift_left(A::offsets(), 1);
    return {even, A::wrap_add(even, A::splat_word(1))};
  }
  KEEL_INLINE static V load(bfloat16 const* from) {
    auto const pairs = A::load_pairs(from);
    return {A::to_floats(A::shift_left(pairs, 16)),
            A::to_floats(A::bit_and(pairs, A::splat_word(0xffff0000U)))};
  }
  KEEL_INLINE static void store(bfloat16* to, V x) {
    A::store_pairs(to, A::bf16_rounded(x.first), A::bf16_rounded(x.second));
  }
  KEEL_INLINE static void store_upper(bfloat16* to, W x) { A::store_pairs(to, x.first, x.second); }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/math/access.hpp>

namespace keel::detail {

/// An instruction set that can move a register's worth of bf16 pairs.
template <class A>
concept MovesPairs = InstructionSet<A> && requires(bfloat16* data) {
  A::store_pairs(data, A::load_pairs(data), A::bf16_rounded(A::splat(0)));
};

/// The `InstructionSet` for work on bf16 arrays alone: two registers of `A`, one for the even
/// elements and one for the odd. Widening is then a shift or a mask, and no element changes lane.
template <MovesPairs A>
struct EvenOdd {
  using Half = A;
  static constexpr int width = 2 * A::width;
  struct V {
    typename A::V even, odd;
  };
  struct W {
    typename A::W even, odd;
  };

  KEEL_INLINE static V splat(float x) { return {A::splat(x), A::splat(x)}; }
  KEEL_INLINE static V add(V a, V b) { return {A::add(a.even, b.even), A::add(a.odd, b.odd)}; }
  KEEL_INLINE static V sub(V a, V b) { return {A::sub(a.even, b.even), A::sub(a.odd, b.odd)}; }
  KEEL_INLINE static V mul(V a, V b) { return {A::mul(a.even, b.even), A::mul(a.odd, b.odd)}; }
  KEEL_INLINE static V div(V a, V b) { return {A::div(a.even, b.even), A::div(a.odd, b.odd)}; }
  KEEL_INLINE static V sqrt(V a) { return {A::sqrt(a.even), A::sqrt(a.odd)}; }
  KEEL_INLINE static V peak(V a, V b) { return {A::peak(a.even, b.even), A::peak(a.odd, b.odd)}; }
  KEEL_INLINE static V fma(V a, V b, V c) {
    return {A::fma(a.even, b.even, c.even), A::fma(a.odd, b.odd, c.odd)};
  }
  KEEL_INLINE static V if_less(V a, V b, V then, V otherwise) {
    return {A::if_less(a.even, b.even, then.even, otherwise.even),
            A::if_less(a.odd, b.odd, then.odd, otherwise.odd)};
  }
  KEEL_INLINE static bool any_above(typename A::V x, std::uint32_t limit) {
    return A::any_above(x, limit);
  }
  KEEL_INLINE static bool any_above(V x, std::uint32_t limit) {
    return any_above(x.even, limit) || any_above(x.odd, limit);
  }

  KEEL_INLINE static W to_words(V a) { return {A::to_words(a.even), A::to_words(a.odd)}; }
  KEEL_INLINE static V to_floats(W a) { return {A::to_floats(a.even), A::to_floats(a.odd)}; }
  KEEL_INLINE static W splat_word(std::uint32_t x) { return {A::splat_word(x), A::splat_word(x)}; }
  KEEL_INLINE static W offsets() {
    auto const even = A::shift_left(A::offsets(), 1);
    return {even, A::wrap_add(even, A::splat_word(1))};
  }
  KEEL_INLINE static W wrap_add(W a, W b) {
    return {A::wrap_add(a.even, b.even), A::wrap_add(a.odd, b.odd)};
  }
  KEEL_INLINE static W wrap_mul(W a, W b) {
    return {A::wrap_mul(a.even, b.even), A::wrap_mul(a.odd, b.odd)};
  }
  KEEL_INLINE static W bit_and(W a, W b) {
    return {A::bit_and(a.even, b.even), A::bit_and(a.odd, b.odd)};
  }
  KEEL_INLINE static W bit_xor(W a, W b) {
    return {A::bit_xor(a.even, b.even), A::bit_xor(a.odd, b.odd)};
  }
  KEEL_INLINE static W shift_left(W a, std::uint8_t n) {
    return {A::shift_left(a.even, n), A::shift_left(a.odd, n)};
  }
  KEEL_INLINE static W shift_right(W a, std::uint8_t n) {
    return {A::shift_right(a.even, n), A::shift_right(a.odd, n)};
  }
  KEEL_INLINE static W shift_signed(W a, std::uint8_t n) {
    return {A::shift_signed(a.even, n), A::shift_signed(a.odd, n)};
  }

  KEEL_INLINE static V load(bfloat16 const* from) {
    auto const pairs = A::load_pairs(from);
    return to_floats({A::shift_left(pairs, 16), A::bit_and(pairs, A::splat_word(0xffff0000U))});
  }
  KEEL_INLINE static void store(bfloat16* to, V x) {
    A::store_pairs(to, A::bf16_rounded(x.even), A::bf16_rounded(x.odd));
  }
  KEEL_INLINE static void store_upper(bfloat16* to, W x) { A::store_pairs(to, x.even, x.odd); }
};

/// One sum for both registers, which needs one comparison.
template <InstructionSet Set, InstructionSet A = typename Set::Half>
KEEL_INLINE Lanes<A> add_squares(Lanes<Set> x) {
  return Lanes<A>(A::fma(x.floats.odd, x.floats.odd, A::mul(x.floats.even, x.floats.even)));
}
template <InstructionSet Set>
KEEL_INLINE auto add_squares(Lanes<Set> x, Lanes<typename Set::Half> sums) {
  using Half = Lanes<typename Set::Half>;
  Half const even(x.floats.even);
  Half const odd(x.floats.odd);
  return math::fma(odd, odd, math::fma(even, even, sums));
}

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/access.hpp>

namespace keel::detail {

/// The `Arithmetic` of two registers of `A`.
template <InstructionSet A>
struct TwoRegisters {
  using Half = A;
  static constexpr int width = 2 * A::width;
  struct V {
    typename A::V first, second;
  };
  struct W {
    typename A::W first, second;
  };

  KEEL_INLINE static V splat(float x) { return {A::splat(x), A::splat(x)}; }
  KEEL_INLINE static V add(V a, V b) {
    return {A::add(a.first, b.first), A::add(a.second, b.second)};
  }
  KEEL_INLINE static V sub(V a, V b) {
    return {A::sub(a.first, b.first), A::sub(a.second, b.second)};
  }
  KEEL_INLINE static V mul(V a, V b) {
    return {A::mul(a.first, b.first), A::mul(a.second, b.second)};
  }
  KEEL_INLINE static V div(V a, V b) {
    return {A::div(a.first, b.first), A::div(a.second, b.second)};
  }
  KEEL_INLINE static V peak(V a, V b) {
    return {A::peak(a.first, b.first), A::peak(a.second, b.second)};
  }
  KEEL_INLINE static V sqrt(V a) { return {A::sqrt(a.first), A::sqrt(a.second)}; }
  KEEL_INLINE static V fma(V a, V b, V c) {
    return {A::fma(a.first, b.first, c.first), A::fma(a.second, b.second, c.second)};
  }
  KEEL_INLINE static V if_less(V a, V b, V then, V otherwise) {
    return {A::if_less(a.first, b.first, then.first, otherwise.first),
            A::if_less(a.second, b.second, then.second, otherwise.second)};
  }
  KEEL_INLINE static bool any_above(V x, std::uint32_t limit) {
    return A::any_above(x.first, limit) || A::any_above(x.second, limit);
  }
  /// For what `add_squares` has folded into fewer registers.
  template <std::copyable Fewer>
  KEEL_INLINE static bool any_above(Fewer x, std::uint32_t limit) {
    return A::any_above(x, limit);
  }

  KEEL_INLINE static W to_words(V a) { return {A::to_words(a.first), A::to_words(a.second)}; }
  KEEL_INLINE static V to_floats(W a) { return {A::to_floats(a.first), A::to_floats(a.second)}; }
  KEEL_INLINE static W splat_word(std::uint32_t x) { return {A::splat_word(x), A::splat_word(x)}; }
  KEEL_INLINE static W wrap_add(W a, W b) {
    return {A::wrap_add(a.first, b.first), A::wrap_add(a.second, b.second)};
  }
  KEEL_INLINE static W wrap_sub(W a, W b) {
    return {A::wrap_sub(a.first, b.first), A::wrap_sub(a.second, b.second)};
  }
  KEEL_INLINE static W wrap_mul(W a, W b) {
    return {A::wrap_mul(a.first, b.first), A::wrap_mul(a.second, b.second)};
  }
  KEEL_INLINE static W bit_and(W a, W b) {
    return {A::bit_and(a.first, b.first), A::bit_and(a.second, b.second)};
  }
  KEEL_INLINE static W bit_or(W a, W b) {
    return {A::bit_or(a.first, b.first), A::bit_or(a.second, b.second)};
  }
  KEEL_INLINE static W bit_xor(W a, W b) {
    return {A::bit_xor(a.first, b.first), A::bit_xor(a.second, b.second)};
  }
  KEEL_INLINE static W max_signed(W a, W b) {
    return {A::max_signed(a.first, b.first), A::max_signed(a.second, b.second)};
  }
  KEEL_INLINE static W min_signed(W a, W b) {
    return {A::min_signed(a.first, b.first), A::min_signed(a.second, b.second)};
  }
  KEEL_INLINE static W shift_left(W a, std::uint8_t n) {
    return {A::shift_left(a.first, n), A::shift_left(a.second, n)};
  }
  KEEL_INLINE static W shift_right(W a, std::uint8_t n) {
    return {A::shift_right(a.first, n), A::shift_right(a.second, n)};
  }
  KEEL_INLINE static W shift_signed(W a, std::uint8_t n) {
    return {A::shift_signed(a.first, n), A::shift_signed(a.second, n)};
  }
  KEEL_INLINE static W unless_zero(W a, W test) {
    return {A::unless_zero(a.first, test.first), A::unless_zero(a.second, test.second)};
  }
  KEEL_INLINE static W spread_largest(W x) {
    auto const top = A::spread_largest(A::max_signed(x.first, x.second));
    return {top, top};
  }
  KEEL_INLINE static std::uint32_t first_word(W x) { return A::first_word(x.first); }
  KEEL_INLINE static std::uint32_t largest_word(W x) {
    return A::largest_word(A::max_signed(x.first, x.second));
  }
  KEEL_INLINE static std::uint32_t count_negative(W x) {
    return A::count_negative(x.first) + A::count_negative(x.second);
  }
};

/// One sum for all the registers, which needs one comparison.
template <InstructionSet Set, InstructionSet A = typename Set::Half>
KEEL_INLINE auto add_squares(Lanes<Set> x) {
  return add_squares(Lanes<A>(x.floats.second), add_squares(Lanes<A>(x.floats.first)));
}
template <InstructionSet Set, InstructionSet One, InstructionSet A = typename Set::Half>
  requires(One::width < Set::width)
KEEL_INLINE Lanes<One> add_squares(Lanes<Set> x, Lanes<One> sums) {
  return add_squares(Lanes<A>(x.floats.second), add_squares(Lanes<A>(x.floats.first), sums));
}

/// The `InstructionSet` of two registers that follow each other in memory.
template <InstructionSet A>
struct Twice : TwoRegisters<A> {
  using typename TwoRegisters<A>::V;
  using typename TwoRegisters<A>::W;

  KEEL_INLINE static W offsets() {
    return {A::offsets(), A::wrap_add(A::offsets(), A::splat_word(A::width))};
  }
  template <Element T>
  KEEL_INLINE static V load(T const* from) {
    return {A::load(from), A::load(from + A::width)};
  }
  KEEL_INLINE static W load_codes(std::uint8_t const* from) {
    return {A::load_codes(from), A::load_codes(from + A::width)};
  }
  template <Element T>
  KEEL_INLINE static void store(T* to, V x) {
    A::store(to, x.first);
    A::store(to + A::width, x.second);
  }
  KEEL_INLINE static void store_finite(bfloat16* to, V x) {
    Access<A>{0}.store_finite(to, Lanes<A>(x.first));
    Access<A>{A::width}.store_finite(to, Lanes<A>(x.second));
  }
  KEEL_INLINE static void store_upper(bfloat16* to, W x) {
    A::store_upper(to, x.first);
    A::store_upper(to + A::width, x.second);
  }
  KEEL_INLINE static void store_codes(std::uint8_t* to, W x) {
    A::store_codes(to, x.first);
    A::store_codes(to + A::width, x.second);
  }
};

template <InstructionSet A, int Width>
struct Widen : Widen<Twice<A>, Width> {};
template <InstructionSet A, int Width>
  requires(A::width == Width)
struct Widen<A, Width> {
  using type = A;
};

/// As many registers of `A` as hold `Width` elements.
template <InstructionSet A, int Width>
using Widened = typename Widen<A, Width>::type;

}  // namespace keel::detail

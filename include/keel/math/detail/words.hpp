#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <keel/core/detail/bits.hpp>

namespace keel::detail {

/// The 32-bit integers of one register, as an array.
template <int Width>
struct Words {
  std::uint32_t lane[Width];
};

template <std::semiregular Register, std::invocable<int> F, int... Lane>
KEEL_HD KEEL_INLINE Register fill_lanes(F f, std::integer_sequence<int, Lane...> /*lanes*/) {
  Register result;
  ((result.lane[Lane] = f(Lane)), ...);
  return result;
}

/// A register whose lane i is `f(i)`. It has no loop, because nvcc's time grows with the square of
/// the loops that it must unroll in a kernel.
template <std::semiregular Register, std::invocable<int> F>
KEEL_HD KEEL_INLINE Register fill_lanes(F f) {
  return fill_lanes<Register>(
      f, std::make_integer_sequence<int, std::extent_v<decltype(Register::lane)>>{});
}

/// The integer operations of an instruction set. Sums and products wrap.
template <class A>
concept WordArithmetic = requires(typename A::W x) {
  { A::splat_word(0U) } -> std::same_as<typename A::W>;
  A::wrap_add(x, x), A::wrap_mul(x, x), A::bit_and(x, x), A::bit_xor(x, x);
  A::wrap_sub(x, x), A::bit_or(x, x), A::max_signed(x, x), A::min_signed(x, x),
      A::unless_zero(x, x);
  { A::largest_word(x) } -> std::same_as<std::uint32_t>;  // Of words below 2^31.
  { A::count_negative(x) } -> std::same_as<std::uint32_t>;
  A::shift_left(x, 1), A::shift_right(x, 1), A::shift_signed(x, 1);
};

/// `WordArithmetic` as plain loops.
template <int Width>
struct PortableWords {
  using W = Words<Width>;

  KEEL_HD static W splat_word(std::uint32_t x) {
    return fill_lanes<W>([&](int) { return x; });
  }
  KEEL_HD static W wrap_add(W a, W b) {
    return fill_lanes<W>([&](int i) { return a.lane[i] + b.lane[i]; });
  }
  KEEL_HD static W wrap_mul(W a, W b) {
    return fill_lanes<W>([&](int i) { return a.lane[i] * b.lane[i]; });
  }
  KEEL_HD static W bit_and(W a, W b) {
    return fill_lanes<W>([&](int i) { return a.lane[i] & b.lane[i]; });
  }
  KEEL_HD static W bit_xor(W a, W b) {
    return fill_lanes<W>([&](int i) { return a.lane[i] ^ b.lane[i]; });
  }
  KEEL_HD static W wrap_sub(W a, W b) {
    return fill_lanes<W>([&](int i) { return a.lane[i] - b.lane[i]; });
  }
  KEEL_HD static W bit_or(W a, W b) {
    return fill_lanes<W>([&](int i) { return a.lane[i] | b.lane[i]; });
  }
  KEEL_HD static W max_signed(W a, W b) {
    return fill_lanes<W>([&](int i) {
      return static_cast<std::uint32_t>(greatest(as_signed(a.lane[i]), as_signed(b.lane[i])));
    });
  }
  KEEL_HD static W min_signed(W a, W b) {
    return fill_lanes<W>([&](int i) {
      return static_cast<std::uint32_t>(least(as_signed(a.lane[i]), as_signed(b.lane[i])));
    });
  }
  KEEL_HD static W unless_zero(W a, W test) {
    return fill_lanes<W>([&](int i) { return test.lane[i] != 0 ? a.lane[i] : 0U; });
  }
  KEEL_HD static std::uint32_t largest_word(W a) {
    std::uint32_t top = 0;
    KEEL_DETAIL_UNROLL
    for (std::uint32_t const word : a.lane) top = greatest(top, word);
    return top;
  }
  KEEL_HD static std::uint32_t count_negative(W a) {
    std::uint32_t count = 0;
    KEEL_DETAIL_UNROLL
    for (std::uint32_t const word : a.lane) count += word >> 31;
    return count;
  }
  KEEL_HD static W shift_left(W a, std::uint8_t places) {
    return fill_lanes<W>([&](int i) { return a.lane[i] << places; });
  }
  KEEL_HD static W shift_right(W a, std::uint8_t places) {
    return fill_lanes<W>([&](int i) { return a.lane[i] >> places; });
  }
  KEEL_HD static W shift_signed(W a, std::uint8_t places) {
    return fill_lanes<W>(
        [&](int i) { return static_cast<std::uint32_t>(as_signed(a.lane[i]) >> places); });
  }

 private:
  KEEL_HD static std::int32_t as_signed(std::uint32_t x) { return static_cast<std::int32_t>(x); }
};

}  // namespace keel::detail

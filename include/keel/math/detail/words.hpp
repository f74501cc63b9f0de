#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/core/detail/bits.hpp>

namespace keel::detail {

/// The 32-bit integers of one register, as an array.
template <int Width>
struct Words {
  std::uint32_t lane[Width];
};

/// A register whose lane i is `f(i)`.
template <std::semiregular Register, std::invocable<int> F>
KEEL_HD KEEL_INLINE Register fill_lanes(F f) {
  Register result;
  KEEL_DETAIL_UNROLL
  for (int i = 0; i < int{std::extent_v<decltype(result.lane)>}; ++i) result.lane[i] = f(i);
  return result;
}

/// The integer operations of an instruction set. Sums and products wrap.
template <class A>
concept WordArithmetic = requires(typename A::W x) {
  { A::splat_word(0U) } -> std::same_as<typename A::W>;
  A::wrap_add(x, x), A::wrap_mul(x, x), A::bit_and(x, x), A::bit_xor(x, x);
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
  KEEL_HD static W shift_left(W a, std::uint8_t places) {
    return fill_lanes<W>([&](int i) { return a.lane[i] << places; });
  }
  KEEL_HD static W shift_right(W a, std::uint8_t places) {
    return fill_lanes<W>([&](int i) { return a.lane[i] >> places; });
  }
  KEEL_HD static W shift_signed(W a, std::uint8_t places) {
    return fill_lanes<W>([&](int i) {
      return static_cast<std::uint32_t>(static_cast<std::int32_t>(a.lane[i]) >> places);
    });
  }
};

}  // namespace keel::detail

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/element.hpp>
#include <keel/math/detail/words.hpp>
#include <keel/math/scalar.hpp>

namespace keel {
namespace detail {

/// The floats of one register, as an array.
template <int Width>
struct Floats {
  float lane[Width];
};

/// The primitive operations of an instruction set, on a `V` of `width` floats at a time.
///
/// A SIMD set's `V` and `W` are unions of a vector and an array named `lane`. The vector lets g++
/// treat them as registers from the start, which makes kernels many times quicker to compile. The
/// array gives them one calling convention, whichever instruction set a function is compiled for.
template <class A>
concept Arithmetic = WordArithmetic<A> && requires(typename A::V x) {
  { A::splat(1.0F) } -> std::same_as<typename A::V>;
  A::add(x, x), A::sub(x, x), A::mul(x, x), A::div(x, x), A::fma(x, x, x), A::sqrt(x);
  A::if_less(x, x, x, x);
  A::to_floats(A::to_words(x));  // The same bits.
  A::peak(x, x);  // The larger of a magnitude and |x|, by their bits: NaN is the largest.
  { A::any_above(x, std::uint32_t{}) } -> std::same_as<bool>;  // Whether any |x| is, by its bits.
};

/// `Arithmetic` as plain loops: the CPU's portable path, and one CUDA thread's share of a tile.
template <int Width>
struct Portable : PortableWords<Width> {
  static constexpr int width = Width;
  using V = Floats<Width>;

  template <std::invocable<int> F>
  KEEL_HD KEEL_INLINE static V generate(F f) {
    return fill_lanes<V>(f);
  }

  KEEL_HD static V splat(float x) {
    return generate([&](int) { return x; });
  }
  KEEL_HD static V add(V a, V b) {
    return generate([&](int i) { return math::add(a.lane[i], b.lane[i]); });
  }
  KEEL_HD static V sub(V a, V b) {
    return generate([&](int i) { return math::sub(a.lane[i], b.lane[i]); });
  }
  KEEL_HD static V mul(V a, V b) {
    return generate([&](int i) { return math::mul(a.lane[i], b.lane[i]); });
  }
  KEEL_HD static V div(V a, V b) {
    return generate([&](int i) { return math::div(a.lane[i], b.lane[i]); });
  }
  KEEL_HD static V fma(V a, V b, V c) {
    return generate([&](int i) { return math::fma(a.lane[i], b.lane[i], c.lane[i]); });
  }
  KEEL_HD static V sqrt(V a) {
    return generate([&](int i) { return math::sqrt(a.lane[i]); });
  }
  KEEL_HD static Words<Width> to_words(V a) {
    return fill_lanes<Words<Width>>(
        [&](int i) { return opaque(bit_cast<std::uint32_t>(a.lane[i])); });
  }
  KEEL_HD static V to_floats(Words<Width> a) {
    return generate([&](int i) { return bit_cast<float>(a.lane[i]); });
  }
  KEEL_HD static V if_less(V a, V b, V then, V otherwise) {
    return generate([&](int i) {
      return math::if_less(a.lane[i], b.lane[i], then.lane[i], otherwise.lane[i]);
    });
  }
  KEEL_HD static V peak(V magnitude, V x) {
    return generate([&](int i) {
      auto const before = bit_cast<std::uint32_t>(magnitude.lane[i]);
      return bit_cast<float>(greatest(before, magnitude_bits(x.lane[i])));
    });
  }
  KEEL_HD static bool any_above(V values, std::uint32_t limit) {
    std::uint32_t top = 0;
    KEEL_DETAIL_UNROLL
    for (float const x : values.lane) top = greatest(top, magnitude_bits(x));
    return top > limit;
  }
};

/// The value type of every formula: some floats, with operators that round once each.
template <Arithmetic A>
struct Lanes {
  using arithmetic = A;

  typename A::V floats;

  Lanes() = default;
  KEEL_HD KEEL_INLINE explicit Lanes(typename A::V x) : floats(x) {}
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Lanes(float x) : floats(A::splat(x)) {}

  /// A value is a load that has finished, so a `StatePolicy` may return either.
  KEEL_HD KEEL_INLINE Lanes operator()() const { return *this; }

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Lanes& operator+=(Lanes x) { return *this = Lanes(A::add(floats, x.floats)); }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Lanes& operator-=(Lanes x) { return *this = Lanes(A::sub(floats, x.floats)); }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Lanes& operator*=(Lanes x) { return *this = Lanes(A::mul(floats, x.floats)); }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Lanes& operator/=(Lanes x) { return *this = Lanes(A::div(floats, x.floats)); }

  friend KEEL_HD KEEL_INLINE Lanes operator+(Lanes a, Lanes b) { return a += b; }
  friend KEEL_HD KEEL_INLINE Lanes operator-(Lanes a, Lanes b) { return a -= b; }
  friend KEEL_HD KEEL_INLINE Lanes operator*(Lanes a, Lanes b) { return a *= b; }
  friend KEEL_HD KEEL_INLINE Lanes operator/(Lanes a, Lanes b) { return a /= b; }
  friend KEEL_HD KEEL_INLINE Lanes operator-(Lanes a) { return a *= -1.0F; }
};

/// Loads and stores of one element at a time.
struct Scalar : Portable<1> {
  template <Element T>
  KEEL_HD KEEL_INLINE static V load(T const* from) {
    return {{bit_cast<float>(load_bits(from))}};
  }
  KEEL_HD KEEL_INLINE static V load_bytes(std::uint8_t const* from) {
    return {{static_cast<float>(*from)}};
  }
  KEEL_HD KEEL_INLINE static W load_codes(std::uint8_t const* from) { return {{*from}}; }
  KEEL_HD KEEL_INLINE static void store_codes(std::uint8_t* to, W x) {
    *to = static_cast<std::uint8_t>(x.lane[0]);
  }
  KEEL_HD KEEL_INLINE static W spread_largest(W x) { return x; }
  KEEL_HD KEEL_INLINE static std::uint32_t first_word(W x) { return x.lane[0]; }
  template <Element T>
  KEEL_HD KEEL_INLINE static void store(T* to, V x) {
    store_element(to, x.lane[0]);
  }
  KEEL_HD KEEL_INLINE static void store_upper(bfloat16* to, W x) {
    write_element(to, bfloat16::from_bits(static_cast<std::uint16_t>(x.lane[0] >> 16)));
  }
  KEEL_HD KEEL_INLINE static W offsets() { return {{0}}; }
  KEEL_HD KEEL_INLINE static V pair_sums(V a, V b) { return add(a, b); }
};

}  // namespace detail

namespace math {

/// What an update rule computes with: one float, a SIMD register or a CUDA thread's values. It has
/// `+ - * /`, converts from `float`, and works with the functions below.
template <class V>
concept Value = std::same_as<V, detail::Lanes<typename V::arithmetic>>;

/// a * b + c, rounded once. `a` and `b` may be floats.
KEEL_DETAIL_ANY_SPACE
template <Value V>
KEEL_HD KEEL_INLINE V fma(std::type_identity_t<V> a, std::type_identity_t<V> b, V c) {
  return V(V::arithmetic::fma(a.floats, b.floats, c.floats));
}

/// The square root, correctly rounded.
KEEL_DETAIL_ANY_SPACE
template <Value V>
KEEL_HD KEEL_INLINE V sqrt(V x) {
  return V(V::arithmetic::sqrt(x.floats));
}

/// a < b ? then : otherwise, lane by lane. All but `a` may be floats.
KEEL_DETAIL_ANY_SPACE
template <Value V>
KEEL_HD KEEL_INLINE V if_less(V a, std::type_identity_t<V> b, std::type_identity_t<V> then,
                              std::type_identity_t<V> otherwise) {
  return V(V::arithmetic::if_less(a.floats, b.floats, then.floats, otherwise.floats));
}

/// x with its sign bit cleared.
KEEL_DETAIL_ANY_SPACE
template <Value V>
KEEL_HD KEEL_INLINE V abs(V x) {
  using A = typename V::arithmetic;
  return V(A::to_floats(A::bit_and(A::to_words(x.floats), A::splat_word(detail::magnitude_mask))));
}

/// The smaller, lane by lane, or `a` if either is NaN. `b` may be a float.
template <Value V>
KEEL_HD KEEL_INLINE V(min)(V a, std::type_identity_t<V> b) {
  return if_less(b, a, b, a);
}

/// The larger, lane by lane, or `a` if either is NaN. `b` may be a float.
KEEL_DETAIL_ANY_SPACE
template <Value V>
KEEL_HD KEEL_INLINE V(max)(V a, std::type_identity_t<V> b) {
  if constexpr (requires { V::arithmetic::maximum(a.floats, b.floats); }) {
    return V(V::arithmetic::maximum(a.floats, b.floats));
  } else {
    return if_less(a, b, b, a);
  }
}

/// -1 or 1. Zero and NaN stay as they are.
template <Value V>
KEEL_HD KEEL_INLINE V sign(V x) {
  return if_less(x, 0.0F, -1.0F, if_less(V(0.0F), x, 1.0F, x));
}

}  // namespace math

namespace detail {

/// Sums of squares, lane by lane. An instruction set may overload these to keep fewer.
template <math::Value V>
KEEL_HD KEEL_INLINE V add_squares(V x) {
  return x * x;
}
template <math::Value V>
KEEL_HD KEEL_INLINE V add_squares(V x, V sums) {
  return math::fma(x, x, sums);
}

/// The 32-bit integers beside a `Lanes`, with operators that wrap. Shifts bring in zeros.
template <Arithmetic A>
struct Bits {
  typename A::W words;

  Bits() = default;
  KEEL_HD KEEL_INLINE explicit Bits(typename A::W x) : words(x) {}
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Bits(std::uint32_t x) : words(A::splat_word(x)) {}
  /// The bits of those floats.
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE explicit Bits(Lanes<A> x) : words(A::to_words(x.floats)) {}

  /// As for `Lanes`, a load that has finished.
  KEEL_HD KEEL_INLINE Bits operator()() const { return *this; }

  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Lanes<A> as_floats() const {
    return Lanes<A>(A::to_floats(words));
  }

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Bits operator+(Bits x) const { return Bits(A::wrap_add(words, x.words)); }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Bits operator-(Bits x) const { return Bits(A::wrap_sub(words, x.words)); }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Bits operator&(Bits x) const { return Bits(A::bit_and(words, x.words)); }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Bits operator|(Bits x) const { return Bits(A::bit_or(words, x.words)); }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Bits operator<<(std::uint8_t places) const {
    return Bits(A::shift_left(words, places));
  }
  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Bits operator>>(std::uint8_t places) const {
    return Bits(A::shift_right(words, places));
  }

  /// Zero where `test` is. No word of that is negative.
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits unless_zero(Bits test) const {
    return Bits(A::unless_zero(words, test.words));
  }

  /// How far each is above `x`, or zero. Neither is negative.
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits above(Bits x) const {
    if constexpr (requires { A::above(words, words); }) {
      return Bits(A::above(words, x.words));
    } else {
      return (*this - x).at_least(0U);
    }
  }

  // These two compare as signed numbers.
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits at_least(Bits x) const {
    return Bits(A::max_signed(words, x.words));
  }
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits at_most(Bits x) const {
    return Bits(A::min_signed(words, x.words));
  }
};

}  // namespace detail
}  // namespace keel

#pragma once

#include <concepts>
#include <cstdint>

#include <keel/core/detail/bits.hpp>

/// Arithmetic that rounds the IEEE way on every back end, whatever the compiler would contract.
///
/// Device code spells out PTX, because `--use_fast_math` makes even `__fmul_rn` flush subnormals.
namespace keel::math {

/// `float` or `double`.
template <class T>
concept Real = std::same_as<T, float> || std::same_as<T, double>;

/// A product that is never fused into a following sum.
template <Real T>
KEEL_HD KEEL_INLINE T mul(T a, T b) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::same_as<T, float>) {
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else {
    return __dmul_rn(a, b);
  }
#else
  T product = a * b;
#if defined(__x86_64__)
  asm("" : "+x"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
#endif
}

/// a + b, with subnormals kept on a device.
KEEL_HD KEEL_INLINE float add(float a, float b) {
#if defined(__CUDA_ARCH__)
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a + b;
#endif
}

/// a - b, with subnormals kept on a device.
KEEL_HD KEEL_INLINE float sub(float a, float b) {
#if defined(__CUDA_ARCH__)
  asm("sub.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a - b;
#endif
}

/// a / b, correctly rounded on a device too.
KEEL_HD KEEL_INLINE float div(float a, float b) {
#if defined(__CUDA_ARCH__)
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a / b;
#endif
}

/// a * b + c, rounded once.
KEEL_HD KEEL_INLINE float fma(float a, float b, float c) {
#if defined(__CUDA_ARCH__)
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
#else
  return __builtin_fmaf(a, b, c);
#endif
}

/// a * b + c, rounded once.
KEEL_HD KEEL_INLINE double fma(double a, double b, double c) {
#if defined(__CUDA_ARCH__)
  return __fma_rn(a, b, c);
#else
  return __builtin_fma(a, b, c);
#endif
}

/// The square root, correctly rounded.
KEEL_HD KEEL_INLINE float sqrt(float x) {
#if defined(__CUDA_ARCH__)
  asm("sqrt.rn.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_sqrtf(x);
#endif
}

/// The square root, correctly rounded.
KEEL_HD KEEL_INLINE double sqrt(double x) {
#if defined(__CUDA_ARCH__)
  return __dsqrt_rn(x);
#else
  return __builtin_sqrt(x);
#endif
}

/// a < b ? then : otherwise.
KEEL_HD KEEL_INLINE float if_less(float a, float b, float then, float otherwise) {
#if defined(__CUDA_ARCH__)
  asm("{ .reg .pred p; setp.lt.f32 p, %1, %2; selp.f32 %0, %3, %0, p; }"
      : "+f"(otherwise)
      : "f"(a), "f"(b), "f"(then));
  return otherwise;
#else
  return a < b ? then : otherwise;
#endif
}

/// The smaller, or `a` if either is NaN. Unlike `std::min`, device code can call it.
template <Real T>
KEEL_HD constexpr T(min)(T a, T b) {
  return detail::least(a, b);
}

/// The larger, or `a` if either is NaN. Unlike `std::max`, device code can call it.
template <Real T>
KEEL_HD constexpr T(max)(T a, T b) {
  return detail::greatest(a, b);
}

/// Reads the bits, so it still works under `-ffast-math`.
KEEL_HD KEEL_INLINE bool is_finite(float x) {
  return detail::magnitude_bits(x) < detail::infinity_bits;
}

/// The same for a `double`.
KEEL_HD KEEL_INLINE bool is_finite(double x) { return detail::is_finite(x); }

}  // namespace keel::math

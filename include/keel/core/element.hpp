#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <keel/core/float16.hpp>

// Declared, not included, so that the CPU back end needs no CUDA header.
struct __half;         // NOLINT(bugprone-reserved-identifier)
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)

namespace keel {

/// The format of a tensor's elements.
enum class DType : std::uint8_t { f32, f16, bf16 };

/// Names the format of an element type. Specialise it to pass another library's 16-bit type.
template <class T>
struct ElementTraits {};

namespace detail {
template <DType D>
struct HasDType {
  static constexpr DType dtype = D;
};
}  // namespace detail

template <>
struct ElementTraits<float> : detail::HasDType<DType::f32> {};
template <>
struct ElementTraits<half> : detail::HasDType<DType::f16> {};
template <>
struct ElementTraits<bfloat16> : detail::HasDType<DType::bf16> {};
template <>
struct ElementTraits<::__half> : detail::HasDType<DType::f16> {};
template <>
struct ElementTraits<::__nv_bfloat16> : detail::HasDType<DType::bf16> {};

/// A type that tensors can hold.
template <class T>
concept Element = requires {
  { ElementTraits<T>::dtype } -> std::convertible_to<DType>;
};

/// The format of an element type.
template <Element T>
inline constexpr DType dtype_of = ElementTraits<T>::dtype;

/// The bytes in one element.
KEEL_HD constexpr std::int64_t size_of(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

/// "fp32", "fp16" or "bf16".
constexpr char const* name_of(DType dtype) {
  if (dtype == DType::f32) return "fp32";
  return dtype == DType::f16 ? "fp16" : "bf16";
}

namespace detail {

/// keel's own type of the same format. Kernels are instantiated on these alone.
template <Element T>
using Native = std::conditional_t<dtype_of<T> == DType::f32, float,
                                  std::conditional_t<dtype_of<T> == DType::f16, half, bfloat16>>;

/// The largest finite value of a format, and its smallest normal one, as the bits of a float.
KEEL_HD constexpr std::uint32_t largest_bits(DType dtype) {
  if (dtype == DType::f32) return 0x7f7fffffU;
  return dtype == DType::f16 ? 0x477fe000U : 0x7f7f0000U;
}

KEEL_HD constexpr std::uint32_t smallest_normal_bits(DType dtype) {
  return dtype == DType::f16 ? 0x38800000U : 0x00800000U;
}

// The user may access the same memory as `__half`, so host code copies bytes.
template <class Word, Element T>
  requires(sizeof(Word) == sizeof(T))
KEEL_HD KEEL_INLINE Word read_word(T const* from) {
#if defined(__CUDA_ARCH__)
  return *reinterpret_cast<Word const*>(from);
#else
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
#endif
}

/// An element, widened, as the bits of a float.
template <Element T>
KEEL_HD KEEL_INLINE std::uint32_t load_bits(T const* from) {
  if constexpr (std::same_as<T, float>) {
    return read_word<std::uint32_t>(from);
  } else {
    return T::format::widen(read_word<std::uint16_t>(from));
  }
}

template <Element T>
KEEL_HD KEEL_INLINE void write_element(T* to, T element) {
#if defined(__CUDA_ARCH__)
  *to = element;
#else
  std::memcpy(to, &element, sizeof element);
#endif
}

template <Element T>
KEEL_HD KEEL_INLINE void store_element(T* to, float value) {
  write_element(to, T(value));
}

}  // namespace detail
}  // namespace keel

#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>

#include <keel/core/element.hpp>
#include <keel/core/small_float.hpp>

// The element types of safetensors files, to and from keel's.
namespace keel::detail::disk {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

/// The bits in an element, or 0 for an unknown type.
inline std::int64_t stored_bits(std::string_view dtype) {
  constexpr std::pair<std::string_view, int> known[] = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
      {"F8_E8M0", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},        {"BF16", 16},
      {"U32", 32},    {"I32", 32},    {"F32", 32},    {"U64", 64},        {"I64", 64},
      {"F64", 64},    {"C64", 64}};
  for (auto const& [name, bits] : known) {
    if (name == dtype) return bits;
  }
  return 0;
}

/// Whether elements are floats of whole bytes.
inline bool is_convertible_float(std::string_view dtype) {
  return dtype == "BF16" || (dtype.starts_with('F') && stored_bits(dtype) >= 8);
}

inline char const* stored_name(DType type) {
  if (type == DType::f32) return "F32";
  return type == DType::f16 ? "F16" : "BF16";
}

/// A type with the bits of `e4m3`, `e5m2`, `e8m0` or `e2m1x2`.
template <class T>
concept SmallCode = Fp8Type<T> || StoredAs<T, e8m0> || StoredAs<T, e2m1x2>;

template <SmallCode T>
char const* stored_name() {
  if (StoredAs<T, e4m3>) return "F8_E4M3";
  if (StoredAs<T, e5m2>) return "F8_E5M2";
  return StoredAs<T, e8m0> ? "F8_E8M0" : "F4";
}

inline float float8_value(std::string_view dtype, std::uint8_t code) {
  if (dtype == "F8_E4M3") return static_cast<float>(e4m3::from_bits(code));
  if (dtype == "F8_E5M2") return static_cast<float>(e5m2::from_bits(code));
  if (dtype == "F8_E8M0") return static_cast<float>(e8m0::from_bits(code));
  // FNUZ has no infinity, spends the negative zero on NaN, and has a bias one higher.
  if (code == 0x80) return bit_cast<float>(0x7fc00000U);
  int const width = dtype.starts_with("F8_E4M3") ? 3 : 2;
  int const exponent = (code & 0x7f) >> width;
  int const digits = (code & ((1 << width) - 1)) | (exponent > 0 ? 1 << width : 0);
  float const size =
      std::ldexp(static_cast<float>(digits), (std::max)(exponent, 1) - (64 >> width) - width);
  return code >= 0x80 ? -size : size;
}

/// Neither side need be aligned.
template <std::convertible_to<double> From, Element To>
void convert(void const* from, void* to, std::size_t count) {
  if constexpr (std::same_as<From, To>) {
    if (count > 0) std::memcpy(to, from, count * sizeof(To));
  } else {
    for (std::size_t i = 0; i < count; ++i) {
      From value;
      std::memcpy(&value, static_cast<std::byte const*>(from) + i * sizeof value, sizeof value);
      auto const converted = static_cast<To>(value);
      std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &converted, sizeof(To));
    }
  }
}

/// From element `first`. As in PyTorch and CUDA, a pair's first element is in the low bits.
template <Element T>
void decode_fp4(std::byte const* from, std::size_t first, std::span<T> to) {
  for (T& element : to) {
    e2m1x2 const pair{static_cast<std::uint8_t>(from[first / 2])};
    Native<T> const value = static_cast<float>(first++ % 2 == 0 ? pair.first() : pair.second());
    std::memcpy(static_cast<void*>(&element), &value, sizeof(T));
  }
}

/// @pre `is_convertible_float(dtype)`.
template <Element T>
void decode(std::string_view dtype, std::byte const* from, std::span<T> to) {
  using To = Native<T>;
  if (dtype == "F16") return convert<half, To>(from, to.data(), to.size());
  if (dtype == "BF16") return convert<bfloat16, To>(from, to.data(), to.size());
  if (dtype == "F32") return convert<float, To>(from, to.data(), to.size());
  if (dtype == "F64") return convert<double, To>(from, to.data(), to.size());
  std::array<To, 256> table{};
  for (std::uint8_t code = 0; To & value : table) value = float8_value(dtype, code++);
  for (T& element : to)
    std::memcpy(static_cast<void*>(&element), &table[static_cast<std::size_t>(*from++)], sizeof(T));
}

/// Narrows values where they lie, and gives their bytes.
inline std::span<std::byte const> encode(DType type, std::span<float> values) {
  if (type == DType::f16) convert<float, half>(values.data(), values.data(), values.size());
  if (type == DType::bf16) convert<float, bfloat16>(values.data(), values.data(), values.size());
  return std::as_bytes(values).first(values.size() * static_cast<std::size_t>(size_of(type)));
}

/// The bits of the largest magnitude, which a NaN is.
inline std::uint32_t largest_magnitude(std::span<float const> values) {
  std::uint32_t amax = 0;
  for (float const value : values) amax = (std::max)(amax, magnitude_bits(value));
  return amax;
}

/// Whether `type` holds every value as a finite number.
inline bool all_fit(DType type, std::span<float const> values) {
  // A magnitude past the limit borrows from the top bit. Whole rows let the compiler vectorise.
  constexpr std::size_t row = 256;
  std::uint32_t const limit = largest_bits(type);
  std::uint32_t borrows = 0;
  auto const add = [&](float value) {
    borrows |= limit - (std::bit_cast<std::uint32_t>(value) & magnitude_mask);
  };
  for (; values.size() >= row; values = values.subspan(row)) {
    for (std::size_t i = 0; i < row; ++i) add(values[i]);
  }
  std::ranges::for_each(values, add);
  return borrows <= magnitude_mask;
}

}  // namespace keel::detail::disk

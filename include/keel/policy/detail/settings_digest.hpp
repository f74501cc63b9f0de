#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <keel/core/detail/error.hpp>
#include <keel/core/detail/random.hpp>

// What a resume can compare of a policy that does not describe itself: its bytes, less padding.
namespace keel::detail {

inline constexpr std::string_view digest_words = "the digest of ";
inline constexpr std::string_view no_digest = "unknown";

template <std::size_t Size>
struct RawBytes {
  unsigned char bytes[Size];
};

template <std::default_initializable P>
constexpr int byte_of_default(std::size_t index) {
  return __builtin_bit_cast(RawBytes<sizeof(P)>, P{}).bytes[index];
}

/// Padding is no constant, and neither is any byte of a type that holds a pointer.
template <class P, std::size_t Index>
concept HasValueAt = requires { typename std::integral_constant<int, byte_of_default<P>(Index)>; };

template <std::copy_constructible P>
std::string settings_digest([[maybe_unused]] P const& policy) {
  if constexpr (std::is_trivially_copyable_v<P> && sizeof(P) <= 256) {
    auto const* const bytes = reinterpret_cast<unsigned char const*>(&policy);
    std::uint64_t digest = 0;
    auto const add = [&]<std::size_t... I>(std::index_sequence<I...>) {
      ((digest = HasValueAt<P, I> ? mix(digest + 1, bytes[I]) : digest), ...);
      return (HasValueAt<P, I> || ...);
    };
    if (add(std::make_index_sequence<sizeof(P)>{})) return concat(digest >> 16);
  }
  return std::string(no_digest);
}

}  // namespace keel::detail

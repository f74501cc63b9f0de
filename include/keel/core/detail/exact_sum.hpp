#pragma once

#include <cstdint>

#include <keel/core/detail/bits.hpp>

namespace keel::detail {

/// How a word of a record is combined with another.
struct PlainCombine {
  KEEL_HD static void add(std::uint64_t& word, std::uint64_t x) { word += x; }
  KEEL_HD static void maximum(std::uint64_t& word, std::uint64_t x) { word = greatest(word, x); }
};

/// The same for words that other threads write too. Integer atomics commute exactly.
struct AtomicCombine {
  KEEL_HD static void add(std::uint64_t& word, std::uint64_t x) {
#if defined(__CUDA_ARCH__)
    if (x != 0) atomicAdd(reinterpret_cast<unsigned long long*>(&word), x);
#else
    if (x != 0) __atomic_fetch_add(&word, x, __ATOMIC_RELAXED);
#endif
  }
  KEEL_HD static void maximum(std::uint64_t& word, std::uint64_t x) {
#if defined(__CUDA_ARCH__)
    if (x != 0) atomicMax(reinterpret_cast<unsigned long long*>(&word), x);
#else
    std::uint64_t seen = __atomic_load_n(&word, __ATOMIC_RELAXED);
    while (seen < x && !__atomic_compare_exchange_n(&word, &seen, x, true, __ATOMIC_RELAXED,
                                                    __ATOMIC_RELAXED)) {
    }
#endif
  }
};

template <class C>
concept Combine = requires(std::uint64_t& word) {
  C::add(word, word);
  C::maximum(word, word);
};

/// A sum of doubles that no order or grouping of its terms can change.
///
/// It is a fixed-point number with 32-bit digits kept in 64-bit words, so 2^31 terms fit before a
/// carry would be needed. Terms are finite and below 2^300, and those below 2^-300 count as zero:
/// room for any sum of squared floats. All-zero bytes are the empty sum.
struct ExactSum {
  static constexpr int digit_count = 21;
  static constexpr int lowest_exponent = -352;

  std::uint64_t digits[digit_count];

  KEEL_DETAIL_ANY_SPACE
  template <Combine C = PlainCombine>
  KEEL_HD KEEL_INLINE void add(double term) {
    auto const bits = bit_cast<std::uint64_t>(term);
    auto const exponent = static_cast<unsigned>(bits >> 52) & 0x7ffU;
    if (exponent < 1075 + lowest_exponent) return;
    unsigned const position = exponent - (1075 + lowest_exponent);
    std::uint64_t const significand = ((bits << 12) >> 12) | (std::uint64_t{1} << 52);
    std::uint64_t const upper = significand >> (32 - position % 32);
    std::uint64_t const sign = (bits >> 63) != 0 ? ~std::uint64_t{0} : 1;
    std::uint64_t* const digit = digits + position / 32;
    C::add(digit[0], sign * ((significand << (position % 32)) & 0xffffffffU));
    C::add(digit[1], sign * (upper & 0xffffffffU));
    C::add(digit[2], sign * (upper >> 32));
  }

  KEEL_HD void merge(ExactSum const& other) {
    for (int i = 0; i < digit_count; ++i) digits[i] += other.digits[i];
  }

  /// The sum, within a few units of a double's last place.
  [[nodiscard]] KEEL_HD double value() const {
    // Top down, so that digits which cancel do so before the small ones are added.
    double sum = 0;
    for (int i = digit_count - 1; i >= 0; --i) {
      auto const digit = static_cast<double>(static_cast<std::int64_t>(digits[i]));
      sum += digit * power_of_two(lowest_exponent + 32 * i);
    }
    return sum;
  }
};

}  // namespace keel::detail

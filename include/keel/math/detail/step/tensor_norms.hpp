#pragma once

#include <cstdint>

#include <keel/math/detail/step/update.hpp>

// The norms that a rule's `adapt` is given.
//
// A chunk is read as lines of 128 elements. Each column adds its squares in line order, in fp64,
// where they are exact. The columns are then added as a balanced tree, neighbours first.
namespace keel::detail {

inline constexpr int norm_columns = 128;

/// One tensor's sums over some of its chunks. All-zero bytes are empty.
struct SquareSums {
  /// Between ranks a sum travels as bytes, each in a float, and the faults as one more. A
  /// communicator's sum of those is exact in any order, on up to 65,536 ranks.
  static constexpr int bytes_in_sum = 4 * ExactSum::digit_count;
  static constexpr int floats = 2 * bytes_in_sum + 1;

  ExactSum weight;
  ExactSum direction;
  std::uint64_t faults;  ///< Chunks that hold a value which is not finite.

  KEEL_HD KEEL_INLINE void add_chunk(double weights, double directions) {
    if (!math::is_finite(weights) || !math::is_finite(directions))
      return AtomicCombine::add(faults, 1);
    weight.add<AtomicCombine>(weights);
    direction.add<AtomicCombine>(directions);
  }

  KEEL_HD void write(float* to) const {
    write_sum(carried(weight), to);
    write_sum(carried(direction), to + bytes_in_sum);
    to[floats - 1] = faults > 0 ? 1 : 0;
  }

  KEEL_HD static SquareSums read(float const* from) {
    return {read_sum(from), read_sum(from + bytes_in_sum),
            static_cast<std::uint64_t>(from[floats - 1])};
  }

  [[nodiscard]] KEEL_HD DirectionNorms norms() const {
    if (faults > 0) return {non_finite_double(true), non_finite_double(true)};
    return {math::sqrt(carried(weight).value()), math::sqrt(carried(direction).value())};
  }

 private:
  /// The one form of a sum of positive terms in which each digit has 32 bits.
  KEEL_HD static ExactSum carried(ExactSum sum) {
    for (int i = 1; i < ExactSum::digit_count; ++i) {
      sum.digits[i] += sum.digits[i - 1] >> 32;
      sum.digits[i - 1] &= 0xffffffffU;
    }
    return sum;
  }

  KEEL_HD static void write_sum(ExactSum const& sum, float* to) {
    for (int i = 0; i < bytes_in_sum; ++i)
      to[i] = static_cast<float>(sum.digits[i / 4] >> 8 * (i % 4) & 0xffU);
  }

  KEEL_HD static ExactSum read_sum(float const* from) {
    ExactSum sum{};
    for (int i = 0; i < bytes_in_sum; ++i)
      sum.digits[i / 4] += static_cast<std::uint64_t>(from[i]) << 8 * (i % 4);
    return sum;
  }
};

/// A back-end task that puts each tensor's sums in the form in which ranks add them.
struct PackSums {
  SquareSums const* sums;
  float* packed;

  KEEL_HD static void once() {}
  KEEL_HD void each(std::int64_t tensor) const {
    sums[tensor].write(packed + tensor * SquareSums::floats);
  }
};

/// The task that adapts the coefficients of one rule's tensors, and clears the sums.
template <Adapts Rule>
struct AdaptTask {
  using rule_type = Rule;

  Decision const* decision;
  TensorSettings const* tensors;
  int rule;
  typename Rule::Coefficients* coefficients;
  SquareSums* sums;
  float const* packed;  ///< All ranks' sums, or null if this rank's are whole.

  KEEL_HD static void once() {}

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD void each(std::int64_t tensor) const {
    if (!decision->apply || !tensors[tensor].active || tensors[tensor].rule != rule) return;
    if (packed != nullptr) sums[tensor] = SquareSums::read(packed + tensor * SquareSums::floats);
    coefficients[tensor] = Rule::adapt(coefficients[tensor], sums[tensor].norms());
    sums[tensor] = {};
  }
};

}  // namespace keel::detail

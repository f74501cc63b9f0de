#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <keel/cpu/detail/casts/patch.hpp>

namespace keel::detail {

/// Restores a patch of a matrix.
template <Scaling S, Element T>
struct DecodeTask {
  T* to;
  CodedMatrix const& matrix;
  ScaleSettings settings;
  Patch patch;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    alignas(64) std::uint8_t spare_codes[run_granule<S>] = {};
    alignas(64) T spare_values[run_granule<S>];
    std::int64_t const end = patch.col + patch.shape.cols;
    for (std::int64_t row = patch.row; row < patch.row + patch.shape.rows; ++row) {
      for (std::int64_t col = patch.col; col < end;) {
        int const length = run_length<S>(end - col);
        bool const whole = length >= run_granule<S>;
        std::uint8_t const* const codes =
            matrix.codes + row * matrix.row_bytes + col / codes_per_byte<F>;
        T* const values = to + row * matrix.shape.cols + col;
        if (!whole)
          std::memcpy(spare_codes, codes,
                      static_cast<std::size_t>(ceil_div(length, codes_per_byte<F>)));
        run<A>(whole ? values : spare_values, whole ? codes : spare_codes, length, row, col);
        if (!whole) std::memcpy(values, spare_values, static_cast<std::size_t>(length) * sizeof(T));
        col += length;
      }
    }
  }

 private:
  using F = typename S::Format;

  static constexpr int block = S::block > 0 ? S::block : longest_run;

  /// The factors of a run's blocks. Returns whether all are finite.
  template <InstructionSet A>
  KEEL_INLINE bool load_factors(float* factors, int blocks, std::int64_t row,
                                std::int64_t col) const {
    if constexpr (HasScales<S>) {
      std::uint32_t top = 0;
      ScaleGrid const grid = matrix.grid;
      std::int64_t const first = block_of<S>(col);
      if constexpr (S::block == 16) {
        // So many are worth converting by the register.
        std::uint8_t stored[longest_run / block] = {};
        for (int i = 0; i < blocks; ++i)
          stored[i] = static_cast<std::uint8_t>(matrix.scale<S>(grid.at(row, first + i)));
        for (int i = 0; i < blocks; i += A::width) {
          Lanes<A> const values = code_values<E4m3>(Bits<A>(A::load_codes(stored + i)));
          top = greatest(top, A::largest_word(Bits<A>(math::abs(values)).words));
          Access<A>{i}.store(factors, values);
        }
      } else {
        for (int i = 0; i < blocks; ++i) {
          factors[i] = S::factor(matrix.scale<S>(grid.at(row, first + i)));
          top = greatest(top, magnitude_bits(factors[i]));
        }
      }
      return top < infinity_bits && math::is_finite(settings.inverse);
    } else {
      factors[0] = settings.inverse;
      return math::is_finite(settings.inverse);
    }
  }

  /// Goes on to the end of a register. Returns whether all codes were finite.
  template <bool Finite, InstructionSet A>
  KEEL_INLINE bool restore(T* __restrict values, std::uint8_t const* codes, float const* factors,
                           int length) const {
    ScaleSettings const all = settings;
    Bits<A> top = 0U;
    for (int at = 0; at < length; at += A::width) {
      Bits<A> const code(A::load_codes(codes + at));
      Lanes<A> const factor = factors[block_of<S>(at)];
      if constexpr (Finite) {
        if constexpr (F::nan_code > F::largest_code) top = top.at_least(code & (sign_code<F> - 1));
        Access<A>{at}.store_finite(values, S::restore(finite_code_values<F>(code), factor, all));
      } else {
        Access<A>{at}.store(values, S::restore(code_values<F>(code), factor, all));
      }
    }
    return !A::any_above(top.as_floats().floats, F::largest_code);
  }

  template <InstructionSet A>
  KEEL_INLINE void run(T* values, std::uint8_t const* codes, int length, std::int64_t row,
                       std::int64_t col) const {
    for (int at = 0; at < length / codes_per_byte<F>; at += 64)
      prefetch(codes + at, read_ahead_bytes);
    [[maybe_unused]] alignas(64) std::uint8_t unpacked[longest_run];
    if constexpr (codes_per_byte<F> == 2) {
      for (int at = 0; 2 * at < length; at += A::width) {
        Bits<A> const pairs(A::load_codes(codes + at));
        Access<A>{at}.store_upper(reinterpret_cast<bfloat16*>(unpacked),
                                  (((pairs << 16) | (pairs << 20)) & 0x0f0f0000U).words);
      }
      codes = unpacked;
    }
    float factors[longest_run / block];
    if (!load_factors<A>(factors, (length + block - 1) / block, row, col) ||
        !restore<true, A>(values, codes, factors, length))
      restore<false, A>(values, codes, factors, length);
  }
};

}  // namespace keel::detail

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

  [[nodiscard]] KEEL_INLINE float factor(std::int64_t row, std::int64_t col) const {
    if constexpr (HasScales<S>) {
      return S::factor(matrix.scale<S>(matrix.grid.at(row, block_of<S>(col))));
    } else {
      return settings.inverse;
    }
  }

  /// Goes on to the end of a register.
  template <InstructionSet A>
  KEEL_INLINE void run(T* __restrict values, std::uint8_t const* codes, int length,
                       std::int64_t row, std::int64_t col) const {
    prefetch(codes, read_ahead_bytes);
    [[maybe_unused]] alignas(64) std::uint8_t unpacked[longest_run];
    if constexpr (codes_per_byte<F> == 2) {
      for (int at = 0; 2 * at < length; at += A::width) {
        Bits<A> const pairs(A::load_codes(codes + at));
        Access<A>{at}.store_upper(reinterpret_cast<bfloat16*>(unpacked),
                                  (((pairs << 16) | (pairs << 20)) & 0x0f0f0000U).words);
      }
      codes = unpacked;
    }
    constexpr int step = S::block > 0 ? S::block : longest_run;
    for (int first = 0; first < length; first += step) {
      Lanes<A> const scale = factor(row, col + first);
      for (int at = first; at < least(first + step, length); at += A::width) {
        Lanes<A> const x = code_values<F>(Bits<A>(A::load_codes(codes + at)));
        Access<A>{at}.store(values, S::restore(x, scale, settings));
      }
    }
  }
};

}  // namespace keel::detail

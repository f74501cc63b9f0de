#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <keel/cpu/detail/casts/patch.hpp>

namespace keel::detail {

/// Casts runs of a row, in stages that each keep the registers full: the blocks' largest values,
/// their scales, the codes. Counting is a stage too, for the runs that may have something to count.
template <Scaling S, Element T, InstructionSet A>
class RunEncoder {
 public:
  KEEL_INLINE RunEncoder(CastPlan<T> const& plan, CodedMatrix const& matrix, std::int64_t ahead)
      : plan_(plan),
        matrix_(matrix),
        settings_(scale_settings<S>(plan.tensor, plan.floor)),
        bytes_ahead_(ahead) {
    multipliers_[0] = settings_.scale;
  }

  /// With a transposed copy, an earlier pass has set the rows' scales.
  KEEL_INLINE void start_row(T const* from, std::int64_t row) {
    if constexpr (ScalesRows<S>) {
      if (plan_.transposed.codes == nullptr)
        matrix_.set_scale<S>(row, row_scale<S>(finite_amax<A>(from, matrix_.shape.cols)));
      multipliers_[0] =
          S::multiplier(Bits<Scalar>(matrix_.scale<S>(row)), settings_).floats.lane[0];
    }
  }

  /// `length` elements, the first of which lies at `row` and `col` of the matrix.
  KEEL_INLINE void run(std::uint8_t* to, T const* from, int length, std::int64_t row,
                       std::int64_t col) {
    int const padded = greatest(length, run_granule<S>);
    std::uint8_t* const codes = packed || length < padded ? spare_codes_ : to;
    T const* values = length < padded ? finite_copy(from, length, padded) : from;
    Extremes seen{};
    while (true) {
      seen = {};
      if constexpr (S::block > 0) choose_scales(values, padded, seen);
      plan_.stochastic ? encode<true>(codes, values, padded, row * matrix_.shape.cols + col, seen)
                       : encode<false>(codes, values, padded, 0, seen);
      if (!A::any_above(seen.amax.as_floats().floats, infinity_bits - 1)) break;
      values = finite_copy(from, length, padded);
    }
    amax_ = amax_.at_least(seen.amax);
    if (plan_.counting() && seen.may_saturate()) count_saturated(values, padded);
    if (plan_.counting() && seen.may_flush()) count_flushed(codes, values, padded);
    if (values != from) mark_non_finite(codes, from, length);

    if constexpr (packed) pack_pairs(length < padded ? codes : to, codes, padded);
    if (length < padded)
      std::memcpy(to, codes, static_cast<std::size_t>(ceil_div(length, codes_per_byte<F>)));
    if constexpr (S::block > 0) store_scales(row, col / S::block, padded_blocks(length));
  }

  /// All but the number of elements.
  [[nodiscard]] KEEL_INLINE CastCounts counts() const {
    return {0, saturated_, flushed_, non_finite_, A::largest_word(amax_.words)};
  }

 private:
  using F = typename S::Format;
  using Word = Bits<A>;
  static constexpr bool packed = codes_per_byte<F> == 2;
  static constexpr int most_blocks = greatest(longest_run / greatest(S::block, 16), A::width);

  /// Magnitudes, lane by lane.
  struct Extremes {
    Word amax = 0U;
    Word largest_scaled = 0U;
    Word least_scaled = infinity_bits;

    [[nodiscard]] KEEL_INLINE bool may_saturate() const {
      return A::any_above(largest_scaled.as_floats().floats, F::last_finite);
    }
    /// Stochastic rounding may flush anything below the least subnormal.
    [[nodiscard]] KEEL_INLINE bool may_flush() const {
      return A::count_negative((least_scaled - (F::last_zero + (1U << 23))).words) > 0;
    }
  };

  KEEL_INLINE static int padded_blocks(int length) { return (length + S::block - 1) / S::block; }

  KEEL_INLINE static Word sizes(T const* values, int at) {
    return Word(math::abs(Access<A>{at}.load(values)));
  }

  [[nodiscard]] KEEL_INLINE Lanes<A> multiplier(int at) const {
    return multipliers_[block_of<S>(at)];
  }

  /// With zeros for what is not finite, and past the end.
  __attribute__((noinline)) T const* finite_copy(T const* from, int length, int padded) {
    for (int i = 0; i < padded; ++i) {
      bool const keep =
          i < length && (opaque(load_bits(from + i)) & magnitude_mask) < infinity_bits;
      keep ? std::memcpy(spare_values_ + i, from + i, sizeof(T))
           : std::memset(spare_values_ + i, 0, sizeof(T));
    }
    return spare_values_;
  }

  __attribute__((noinline)) void mark_non_finite(std::uint8_t* codes, T const* from, int length) {
    for (int i = 0; i < length; ++i) {
      std::uint32_t const bits = opaque(load_bits(from + i));
      if ((bits & magnitude_mask) < infinity_bits) continue;
      ++non_finite_;
      codes[i] = static_cast<std::uint8_t>(non_finite_code<F>(bits));
      if constexpr (packed) scales_[i / S::block] = E4m3::nan_code;
    }
  }

  /// The largest magnitudes of `Count` blocks, each in an equal share of the lanes. Only the first
  /// `present` are read.
  template <int Count>
  KEEL_INLINE static Word block_tops(T const* values, int present) {
    if constexpr (Count == 1) {
      Word top = sizes(values, 0);
      for (int at = A::width; at < S::block; at += A::width) top = top.at_least(sizes(values, at));
      return top;
    } else {
      constexpr int half_count = Count / 2;
      Word const first = block_tops<half_count>(values, present);
      Word const second =
          present > half_count
              ? block_tops<half_count>(values + half_count * S::block, present - half_count)
              : Word(0U);
      return Word(A::pair_largest(first.words, second.words));
    }
  }

  /// For a register of blocks at a time.
  KEEL_INLINE void choose_scales(T const* values, int length, Extremes& seen) {
    int const blocks = length / S::block;
    for (int first = 0; first < blocks; first += A::width) {
      Word const tops = block_tops<A::width>(values + first * S::block, blocks - first);
      Word const stored = S::scale(tops, settings_);
      Lanes<A> const factors = S::multiplier(stored, settings_);
      if constexpr (std::same_as<typename S::Stored, float>) {
        Access<A>{first}.store(scales_, stored.as_floats());
      } else {
        A::store_codes(scales_ + first, stored.words);
      }
      Access<A>{first}.store(multipliers_, factors);
      seen.amax = seen.amax.at_least(tops);
      seen.largest_scaled = seen.largest_scaled.at_least(Word(tops.as_floats() * factors));
    }
  }

  template <bool Stochastic>
  KEEL_INLINE void encode(std::uint8_t* __restrict codes, T const* values, int length,
                          std::int64_t index, Extremes& seen) const {
    constexpr int step = least(S::block > 0 ? S::block : 32, 2 * A::width);
    RoundingRng const rng{plan_.rng.start, plan_.rng.key};
    std::int64_t const ahead = bytes_ahead_;
    for (int first = 0; first < length; first += step) {
      prefetch(values + first, ahead);
      if constexpr (step * sizeof(T) > 64) prefetch(values + first, ahead + 64);
      Lanes<A> const factor = multiplier(first);
      KEEL_DETAIL_UNROLL
      for (int offset = 0; offset < step; offset += A::width) {
        int const at = first + offset;
        Word const bits(Access<A>{at}.load(values));
        Word const size = bits & magnitude_mask;
        Word const scaled(size.as_floats() * factor);
        if constexpr (S::block == 0) seen.amax = seen.amax.at_least(size);
        seen.least_scaled = seen.least_scaled.at_most(scaled);
        Word const code = Stochastic ? round_stochastically<F>(scaled, rng, Access<A>{index + at})
                                     : round_nearest<F>(scaled);
        store_low_bytes(codes + at, code | sign_codes<F>(bits));
      }
    }
    if constexpr (S::block == 0) seen.largest_scaled = Word(seen.amax.as_floats() * multiplier(0));
  }

  KEEL_INLINE static std::uint32_t sum(Word counts) {
    std::uint32_t total = 0;
    for (std::uint32_t const lane : counts.words.lane) total += lane;
    return total;
  }

  KEEL_INLINE void count_saturated(T const* values, int length) {
    Word counts = 0U;
    for (int at = 0; at < length; at += A::width) {
      Word const scaled(sizes(values, at).as_floats() * multiplier(at));
      counts = counts + ((Word(F::last_finite) - scaled) >> 31);
    }
    saturated_ += sum(counts);
  }

  KEEL_INLINE void count_flushed(std::uint8_t const* codes, T const* values, int length) {
    Word non_zero = 0U;
    Word kept = 0U;
    for (int at = 0; at < length; at += A::width) {
      non_zero = non_zero + sizes(values, at).at_most(1U);
      kept = kept + (Word(A::load_codes(codes + at)) & (sign_code<F> - 1)).at_most(1U);
    }
    flushed_ += sum(non_zero - kept);
  }

  KEEL_INLINE static void store_low_bytes(std::uint8_t* to, Word words) {
    constexpr bool truncates = requires { A::stores_low_bytes; };
    A::store_codes(to, (truncates ? words : words & 0xffU).words);
  }

  /// A bf16 load puts two codes at the top of each word. `to` may be `codes`.
  KEEL_INLINE static void pack_pairs(std::uint8_t* to, std::uint8_t const* codes, int length) {
    for (int at = 0; at < length / 2; at += A::width) {
      Word const pairs(Access<A>{at}.load(reinterpret_cast<bfloat16 const*>(codes)));
      store_low_bytes(to + at, (pairs >> 16) | (pairs >> 20));
    }
  }

  KEEL_INLINE void store_scales(std::int64_t row, std::int64_t first, int blocks) const {
    auto* const scales = static_cast<Stored*>(matrix_.scales);
    ScaleGrid const grid = matrix_.grid;
    int i = 0;
    if (grid.order == ScaleGrid::Order::by_row) {
      Stored* const to = scales + grid.at(row, first);
      for (; i + 4 <= blocks; i += 4) std::memcpy(to + i, scales_ + i, 4 * sizeof(Stored));
    } else if (grid.order == ScaleGrid::Order::tiled && first % 4 == 0) {
      Stored* const to = scales + grid.at(row, first);
      for (; i + 4 <= blocks; i += 4) std::memcpy(to + 128 * i, scales_ + i, 4 * sizeof(Stored));
    }
    for (; i < blocks; ++i) scales[grid.at(row, first + i)] = scales_[i];
  }

  using Stored = std::conditional_t<HasScales<S>, typename S::Stored, float>;

  Word amax_ = 0U;
  CastPlan<T> const& plan_;
  CodedMatrix const& matrix_;
  ScaleSettings settings_;
  std::int64_t bytes_ahead_;
  std::uint64_t saturated_ = 0;
  std::uint64_t flushed_ = 0;
  std::uint64_t non_finite_ = 0;
  alignas(64) float multipliers_[most_blocks];
  alignas(64) Stored scales_[most_blocks];
  alignas(64) T spare_values_[longest_run];
  alignas(64) std::uint8_t spare_codes_[longest_run];
};

/// Casts a patch of `matrix`, whose values and codes may lie elsewhere.
template <Scaling S, Element T>
struct EncodeTask {
  CastPlan<T> const& plan;
  CodedMatrix const& matrix;
  Patch patch;
  Strided<std::uint8_t> to;
  Strided<T const> from;
  CastCounts& counts;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    constexpr int per_byte = codes_per_byte<typename S::Format>;
    // Where rows are apart in memory, what comes next is some rows further down.
    bool const apart = patch.shape.rows > 1 && from.stride != patch.shape.cols;
    RunEncoder<S, T, A> encoder(
        plan, matrix,
        apart ? rows_ahead * from.stride * std::int64_t{sizeof(T)} : read_ahead_bytes);
    for (std::int64_t row = 0; row < patch.shape.rows; ++row) {
      if (apart) prefetch_row(to.row(row), rows_ahead * to.stride, patch.shape.cols / per_byte);
      encoder.start_row(from.row(row), patch.row + row);
      for (std::int64_t col = 0; col < patch.shape.cols;) {
        int const length = run_length<S>(patch.shape.cols - col);
        encoder.run(to.row(row) + col / per_byte, from.row(row) + col, length, patch.row + row,
                    patch.col + col);
        col += length;
      }
    }
    counts.merge(encoder.counts());
  }
};

}  // namespace keel::detail

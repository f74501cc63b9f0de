#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/cpu/detail/simd/dispatch.hpp>
#include <keel/cpu/detail/simd/prefetch.hpp>
#include <keel/math/detail/step/tensor_norms.hpp>

namespace keel::detail {

/// A chunk's sum of squares, in the order that math/detail/step/tensor_norms.hpp lays down.
struct SquareColumns {
  alignas(64) float line[norm_columns];
  alignas(64) double columns[norm_columns] = {};

  KEEL_INLINE void add_line() {
    for (int i = 0; i < norm_columns; ++i) columns[i] += double{line[i]} * line[i];
  }

  KEEL_INLINE double finish() {
    for (std::ptrdiff_t left = norm_columns / 2; left > 0; left /= 2) {
      for (std::ptrdiff_t i = 0; i < left; ++i)
        columns[i] = opaque_double(columns[2 * i] + columns[2 * i + 1]);
    }
    return columns[0];
  }

 private:
  /// Or fast-math could take the tree apart.
  KEEL_INLINE static double opaque_double(double x) {
    return bit_cast<double>(opaque(bit_cast<std::uint64_t>(x)));
  }
};

template <Updating Update>
struct SquaresTask {
  Update const& update;
  std::int64_t begin;
  std::int64_t end;
  SquareSums& sums;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    Update const local = update;
    for (std::int64_t chunk = begin; chunk < end; chunk += chunk_size) {
      SquareColumns weights;
      SquareColumns directions;
      for (std::int64_t at = chunk; at < least(chunk + chunk_size, end); at += norm_columns) {
        if (A::width > 1 && end - at >= norm_columns) {
          for (Access<A> to{0}; to.index != norm_columns; to.index += A::width) {
            auto const both = local.weight_and_direction(Access<Prefetching<A>>{at + to.index});
            to.store(weights.line, Lanes<A>(both.weight.floats));
            to.store(directions.line, Lanes<A>(both.direction.floats));
          }
        } else {
          read_slowly(at, weights.line, directions.line);
        }
        weights.add_line();
        directions.add_line();
      }
      sums.add_chunk(weights.finish(), directions.finish());
    }
  }

 private:
  [[gnu::noinline]] void read_slowly(std::int64_t at, float* weights, float* directions) const {
    for (Access<Scalar> to{0}; to.index != norm_columns; ++to.index) {
      WeightAndDirection<Lanes<Scalar>> both{0.0F, 0.0F};
      if (at + to.index < end) both = update.weight_and_direction(Access<Scalar>{at + to.index});
      to.store(weights, both.weight);
      to.store(directions, both.direction);
    }
  }
};

/// Adds the squares of an update's weights and directions, over elements [begin, end) of its row.
struct SquaresLoop {
  using is_body_loop = void;

  Isa isa;
  std::int64_t begin;
  std::int64_t end;
  SquareSums& sums;

  template <Updating Update>
  void operator()(Update const& update) const {
    dispatch(isa, SquaresTask<Update>{update, begin, end, sums});
  }
};

}  // namespace keel::detail

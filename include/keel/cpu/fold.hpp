#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include <keel/math/rows.hpp>

namespace keel::detail {

/// Folds lanes into the first by halving.
template <bool Maximum>
struct FoldTask {
  using R = Reductions<Maximum ? 0 : 1, Maximum ? 1 : 0>;

  float* data;
  int used;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    float* const lanes = data;
    // Past the next power of two, lanes would only add the identity, so they are left out.
    int size =
        greatest(static_cast<int>(std::bit_ceil(static_cast<unsigned>(used))), int{A::width});
    for (Access<A> at{used}; size > at.index; at.index += A::width) at.store(lanes, R::identity(0));
    // Three halvings at a time stay in registers.
    for (; size >= 8 * A::width; size /= 8) {
      std::int64_t const gap = size / 8;
      for (Access<A> at{0}; at.index != gap; at.index += A::width) {
        auto const quarter = [&](int j) KEEL_DETAIL_INLINED {
          return R::combine(0, at.load(lanes + j * gap), at.load(lanes + (j + 4) * gap));
        };
        at.store(lanes, R::combine(0, R::combine(0, quarter(0), quarter(2)),
                                   R::combine(0, quarter(1), quarter(3))));
      }
    }
    for (; size > A::width; size /= 2) halve<A>(lanes, size / 2);
    Access<Scalar>{0}.store(lanes, tree<1, A::width>(lanes));
  }

 private:
  /// The last register's halvings, of the lanes that lie `Gap` apart.
  template <int Gap, int Width>
  KEEL_INLINE static Lanes<Scalar> tree(float const* lanes) {
    if constexpr (Gap == Width) {
      return *lanes;
    } else {
      return R::combine(0, tree<2 * Gap, Width>(lanes), tree<2 * Gap, Width>(lanes + Gap));
    }
  }

  template <InstructionSet A>
  KEEL_INLINE static void halve(float* lanes, int gap) {
    for (Access<A> at{0}; at.index != gap; at.index += A::width) {
      at.store(lanes, R::combine(0, at.load(lanes), at.load(lanes + gap)));
    }
  }
};

/// The sum or maximum of `used` lanes, which have room for `sum_lanes` and one register more. Out
/// of line, so that it is compiled once and not once for each reduction of each kernel.
template <InstructionSet A, bool Maximum>
[[gnu::noinline]] float fold(float* lanes, int used) {
  FoldTask<Maximum> const task{lanes, used};
  if constexpr (std::same_as<A, Scalar>) {
    task(A{});
  } else {
    A::run(task);
  }
  return FoldTask<Maximum>::R::finish(lanes[0]);
}

}  // namespace keel::detail

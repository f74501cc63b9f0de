#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <keel/math/detail/layers/rows.hpp>

namespace keel::detail {

/// Reduction `k` of a register's lanes, by halving.
template <int Sums, int Maxima, InstructionSet A>
KEEL_INLINE float fold_register(int k, Lanes<A> x) {
  using R = Reductions<Sums, Maxima>;
  if constexpr (A::width > 1) {
    KEEL_DETAIL_UNROLL
    for (int gap = A::width / 2; gap > 0; gap /= 2)
      x = R::combine(k, x, Lanes<A>(A::move_down(x.floats, gap)));
  }
  float lanes[A::width];  // To name one of x's own would make g++ keep it in memory.
  Access<A>{0}.store(lanes, x);
  return R::finish(lanes[0]);
}

/// Folds lanes by halving, until a register holds what is left.
struct FoldTask {
  float* data;
  int count;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    float* const lanes = data;
    auto size = static_cast<std::size_t>(count);
    // Three halvings at a time stay in registers.
    for (; size >= 8 * A::width; size /= 8) {
      auto const gap = static_cast<std::int64_t>(size / 8);
      for (Access<A> at{0}; at.index != gap; at.index += A::width) {
        auto const quarter = [&](int j) KEEL_DETAIL_INLINED {
          return at.load(lanes + j * gap) + at.load(lanes + (j + 4) * gap);
        };
        at.store(lanes, (quarter(0) + quarter(2)) + (quarter(1) + quarter(3)));
      }
    }
    for (; size > A::width; size /= 2) {
      auto const gap = static_cast<std::int64_t>(size / 2);
      for (Access<A> at{0}; at.index != gap; at.index += A::width)
        at.store(lanes, at.load(lanes) + at.load(lanes + gap));
    }
    *lanes = fold_register<1, 0>(0, Access<A>{0}.load(lanes));
  }
};

/// The sum of `count` lanes: a power of two, and at least a register. Out of line, so that it is
/// compiled once and not once for each reduction of each kernel.
template <InstructionSet A>
[[gnu::noinline]] float fold(float* lanes, int count) {
  FoldTask const task{lanes, count};
  if constexpr (std::same_as<A, Scalar>) {
    task(A{});
  } else {
    A::run(task);
  }
  return *lanes;
}

}  // namespace keel::detail

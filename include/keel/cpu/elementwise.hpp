#pragma once

#include <cstdint>
#include <type_traits>

#include <keel/cpu/dispatch.hpp>
#include <keel/cpu/prefetch.hpp>
#include <keel/math/access.hpp>

namespace keel::detail {

/// Out of line, so that the rare path is compiled once and not once an instruction set.
template <Body B>
[[gnu::noinline]] void run_one_by_one(B const& body, std::int64_t begin, std::int64_t end,
                                      Tally& tally) {
  for (std::int64_t i = begin; i < end; ++i) body.one(Access<Scalar>{i}, tally);
}

template <Body B>
struct ElementTask {
  B const& body;
  std::int64_t begin;
  std::int64_t end;
  Tally& tally;

  void operator()(Scalar /*set*/) const { run_one_by_one(body, begin, end, tally); }

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    B const local = body;  // No store can alias a copy, so it stays in registers.
    constexpr std::int64_t width = A::width;
    std::int64_t const last = end;
    for (std::int64_t i = begin; i < last;) {
      // Whole pairs, which leave enough for the tail to be a pair too, of registers that overlap.
      while (last - i >= 3 * width && run_pair<A>(local, i, i + width)) i += 2 * width;
      std::int64_t const next = last - i > 2 * width ? i + width : last;
      if (next - i < width || !run_pair<A>(local, i, next - width))
        run_one_by_one(body, i, next, tally);
      i = next;
    }
  }

 private:
  /// Computes two registers before it commits either, and commits both or neither. Otherwise a
  /// commit's instructions clog the processor's scheduler as they wait for a root and a quotient.
  template <InstructionSet A>
  KEEL_INLINE bool run_pair(B const& local, std::int64_t i, std::int64_t j) const {
    // A pair of AVX2 or NEON registers is within a cache line's length, so one prefetch serves
    // both.
    using Second = std::conditional_t<(A::width > 8), Prefetching<A>, A>;
    Access<Prefetching<A>> const first{i};
    Access<Second> const second{j};
    auto const a = local.compute(first);
    auto const b = local.compute(second);
    // Opaque, or g++ branches on the first before it starts the second's root.
    if (opaque(unsigned{local.accepts(a)} & unsigned{local.accepts(b)}) == 0) return false;
    commit(local, first, a, tally);
    commit(local, second, b, tally);
    return true;
  }
};

/// Runs a body over elements [begin, end) of its row.
struct CpuLoop {
  using is_body_loop = void;

  Isa isa;
  std::int64_t begin;
  std::int64_t end;
  Tally& tally;

  template <Body B>
  void operator()(B const& body) const {
    dispatch(isa, ElementTask<B>{body, begin, end, tally});
  }
};

}  // namespace keel::detail

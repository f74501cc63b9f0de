#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <keel/cpu/detail/scalar_host.hpp>
#include <keel/cpu/detail/simd/dispatch.hpp>
#include <keel/cpu/detail/simd/even_odd.hpp>
#include <keel/cpu/detail/simd/prefetch.hpp>
#include <keel/math/detail/step/transfer.hpp>

namespace keel::detail {

template <Body B>
struct ElementTask {
  B const& body;
  std::int64_t begin;
  std::int64_t end;
  ElementSummary& summary;

  void operator()(Scalar /*set*/) const { run_one_by_one(body, begin, end, summary); }

  /// Starts the next two registers before it commits the last two. Otherwise a commit's
  /// instructions clog the processor's scheduler as they wait for a root and a quotient.
  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    B const local = body;  // No store can alias a copy, so it stays in registers.
    constexpr std::int64_t width = A::width;
    std::int64_t const last = end;
    std::int64_t i = begin;
    if (last - i < width) return run_one_by_one(body, i, last, summary);
    constexpr bool even_odd =
        MovesPairs<A> && requires { requires decltype(local.arrays())::all_bf16; };
    if constexpr (even_odd) {
      // Rounding gives the scheduler work enough, and a second pair would spill registers.
      for (; last - i >= 3 * width; i += 2 * width) run_register(local, First<EvenOdd<A>>{i});
    }
    while (i < last) {
      // Whole pairs, which leave enough for the tail to be a pair too, of registers that overlap.
      std::int64_t const left = last - i;
      std::int64_t const gap = left >= 3 * width ? width : left > 2 * width ? 0 : left - width;
      // No struct holds a pair, because g++ would keep that in memory.
      auto a = local.compute(First<A>{i});
      auto b = local.compute(Second<A>{i + gap});
      for (; !even_odd && last - i >= 5 * width; i += 2 * width) {
        auto next_a = local.compute(First<A>{i + 2 * width});
        auto next_b = local.compute(Second<A>{i + 3 * width});
        commit_pair<A>(local, i, width, a, b);
        a = next_a;
        b = next_b;
      }
      commit_pair<A>(local, i, gap, a, b);
      i += gap + width;
    }
  }

 private:
  template <InstructionSet A>
  using First = Access<Prefetching<A>>;

  /// Two AVX2 or NEON registers are within a cache line's length, so one prefetch serves both.
  template <InstructionSet A>
  using Second = Access<std::conditional_t<(A::width > 8), Prefetching<A>, A>>;

  template <InstructionSet A>
  KEEL_INLINE void run_register(B const& local, Access<A> io) const {
    auto const pending = local.compute(io);
    if (!local.accepts(pending)) [[unlikely]]
      return run_one_by_one(body, io.index, io.index + A::width, summary);
    commit(local, io, pending, summary);
  }

  /// Registers may overlap, so if either is refused both are done again, element by element.
  template <InstructionSet A, std::copyable Pending, std::copyable Other>
  KEEL_INLINE void commit_pair(B const& local, std::int64_t i, std::int64_t gap, Pending const& a,
                               Other const& b) const {
    // Opaque, so that there is one branch.
    if (opaque(unsigned{local.accepts(a)} & unsigned{local.accepts(b)}) == 0) [[unlikely]]
      return run_one_by_one(body, i, i + gap + A::width, summary);
    commit(local, First<A>{i}, a, summary);
    commit(local, Second<A>{i + gap}, b, summary);
  }
};

/// A register at a time, for a body whose speed matters less than the time to compile it.
template <Body B>
struct PlainTask {
  B const& body;
  std::int64_t begin;
  std::int64_t end;
  ElementSummary& summary;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    Access<A> io{begin};
    for (; A::width > 1 && end - io.index >= A::width; io.index += A::width) {
      auto const pending = body.compute(io);
      if (!body.accepts(pending)) break;
      commit(body, io, pending, summary);
    }
    run_one_by_one(body, io.index, end, summary);
  }
};

/// A block at a time, in as many registers as that takes.
template <BlockBody B>
struct BlockTask {
  B const& body;
  std::int64_t begin;
  std::int64_t end;
  ElementSummary& summary;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    B const local = body;
    CastTally tally{};
    std::int64_t const last = end;
    std::int64_t i = begin;
    if constexpr (A::width > 1) {
      for (; last - i >= block_size; i += block_size) {
        Access<Prefetching<Widened<A, block_size>>> const io{i};
        auto const pending = local.compute(io);
        if (local.accepts(pending)) [[likely]] {
          commit(local, io, pending, tally);
        } else {
          run_one_by_one(body, i, i + block_size, summary);
        }
      }
    }
    run_one_by_one(body, i, last, summary);
    if constexpr (TallyingBody<B>) body.add_tally(tally, begin == 0);
  }
};

/// Runs a body over elements [begin, end) of its row.
struct CpuLoop {
  using is_body_loop = void;

  Isa isa;
  std::int64_t begin;
  std::int64_t end;
  ElementSummary& summary;

  template <Body B>
  void operator()(B const& body) const {
    if constexpr (requires { body.arrays(); }) {
      dispatch(isa, ElementTask<B>{body, begin, end, summary});
    } else {
      dispatch<Widths::narrowest>(isa, PlainTask<B>{body, begin, end, summary});
    }
  }

  template <Body B>
    requires BlockBody<B>
  void operator()(B const& body) const {
    constexpr Widths widths = requires { body.arrays(); } ? Widths::all : Widths::narrowest;
    constexpr std::int64_t most = std::int64_t{1} << 30;  // A tally has 32 bits.
    for (std::int64_t at = begin; at < end; at += most)
      dispatch<widths>(isa, BlockTask<B>{body, at, least(at + most, end), summary});
  }

  template <Element T>
  void operator()(Assign<T, Zeros> const& body) const {
    HostDevice::zero(body.to + begin, static_cast<std::size_t>(end - begin) * sizeof(T));
  }
};

}  // namespace keel::detail

#pragma once

#include <concepts>

#include <keel/cpu/detail/simd/avx2.hpp>
#include <keel/cpu/detail/simd/avx512.hpp>
#include <keel/cpu/detail/simd/neon.hpp>
#include <keel/cpu/isa.hpp>
#include <keel/math/access.hpp>

namespace keel::detail {

/// The SIMD registers that a task is compiled for.
enum class Widths : bool { all, narrowest };

/// Calls `task` with the `InstructionSet` of a supported path. Its call operator must be
/// `KEEL_INLINE`, or it is compiled for the baseline processor and calls out for every operation.
template <Widths W = Widths::all, std::invocable<Scalar> Task>
void dispatch([[maybe_unused]] Isa isa, Task const& task) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  // Xeon Phi has AVX-512 without its 16-bit instructions. A program may ask for `avx512` there, so
  // `is_supported` cannot refuse it; it gets the same bits from AVX2.
  if constexpr (W == Widths::all) {
    if (isa == Isa::avx512 && __builtin_cpu_supports("avx512bw")) return Avx512::run(task);
  }
  if (isa == Isa::avx512 || isa == Isa::avx2) return Avx2::run(task);
#elif defined(__aarch64__) && !defined(__CUDA_ARCH__)
  if (isa == Isa::neon) return Neon::run(task);
#endif
  task(Scalar{});
}

}  // namespace keel::detail

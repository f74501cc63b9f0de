#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include <keel/core/detail/error.hpp>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace keel {

/// A CPU code path. All give the same bits.
enum class Isa : std::uint8_t { automatic, scalar, avx2, avx512, neon };

/// The enumerator's name.
constexpr char const* name_of(Isa isa) {
  return std::array{"automatic", "scalar", "avx2", "avx512", "neon"}[static_cast<std::size_t>(isa)];
}

/// Whether this processor and its operating system can run a path.
inline bool is_supported(Isa isa) {
#if defined(__x86_64__)
  // Asked once, because a virtual machine takes microseconds over each CPUID.
  static bool const avx2 = [] {
    __builtin_cpu_init();
    std::array<unsigned, 4> r{};
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, r.data(), &r[1], &r[2], &r[3]) != 0 && (r[2] & bit_F16C) != 0;
  }();
  if (isa == Isa::avx2) return avx2;
  if (isa == Isa::avx512) return avx2 && __builtin_cpu_supports("avx512f");
#elif defined(__aarch64__)
  if (isa == Isa::neon) return true;
#endif
  return isa == Isa::scalar || isa == Isa::automatic;
}

/// The path that runs when `wanted` is asked for. `Isa::automatic` gives the one that the
/// environment variable `KEEL_ISA` names, or else the fastest.
/// @throws std::invalid_argument if that path is unknown or this processor lacks it.
inline Isa select_isa(Isa wanted = Isa::automatic) {
  if (wanted != Isa::automatic) {
    if (!is_supported(wanted)) {
      detail::refuse("Cpu.isa is ", name_of(wanted), ", which this processor cannot run");
    }
    return wanted;
  }
  char const* const variable = std::getenv("KEEL_ISA");
  std::string_view const forced = variable != nullptr ? variable : "";
  for (Isa const isa : {Isa::avx512, Isa::avx2, Isa::neon, Isa::scalar}) {
    if (forced == name_of(isa) && !is_supported(isa)) {
      detail::refuse("KEEL_ISA is ", forced, ", which this processor cannot run");
    }
    if (forced == name_of(isa) || (forced.empty() && is_supported(isa))) return isa;
  }
  detail::refuse("KEEL_ISA must be scalar, avx2, avx512 or neon, but is '", forced, "'");
}

}  // namespace keel

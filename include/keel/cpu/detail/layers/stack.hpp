#pragma once

#include <keel/core/config.hpp>

namespace keel::detail {

/// Aligns the caller's frame. Otherwise clang spills wide registers across cache lines, or not, as
/// the stack happens to lie, and some runs take nearly twice as long.
KEEL_INLINE void align_stack() {
#if defined(__clang__)
  alignas(64) char anchor = 0;
  asm volatile("" : "+m"(anchor));
#endif
}

}  // namespace keel::detail

#pragma once

// NVTX 3 is a header of the toolkit's. A program that has included an older one keeps that.
#if !defined(KEEL_NO_NVTX) && !defined(NVTX_VERSION) && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace keel::detail {

/// An NVTX range, for as long as it lives. It costs a few instructions unless a profiler listens.
class Phase {
 public:
#if defined(NVTX_VERSION) && !defined(KEEL_NO_NVTX)
  explicit Phase([[maybe_unused]] char const* name) { nvtxRangePushA(name); }
  ~Phase() { nvtxRangePop(); }
#else
  explicit Phase(char const* /*name*/) {}
#endif
  Phase(Phase const&) = delete;
  Phase& operator=(Phase const&) = delete;
};

}  // namespace keel::detail

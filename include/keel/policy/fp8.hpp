#pragma once

#include <cstdint>
#include <string>

#include <keel/core/scaling.hpp>
#include <keel/policy/detail/describe.hpp>

namespace keel {

/// Has the update write the fp8 copies that `TensorOptions::fp8` asks for, keeps the scales of
/// `Parameters::declare_scale`, and brings what casts under them have counted into the verdict.
struct Fp8 {
  std::int64_t history = 16;  ///< The steps whose largest value sets a declared scale; up to 1,024.
  std::int64_t margin = 1;    ///< The powers of two left free above that value; up to 16.
  double max_saturated = 1e-3;  ///< The share of a tensor past which the step is skipped.
  double max_flushed = 0.25;    ///< The share of a tensor past which underflow is reported.

  [[nodiscard]] std::string describe() const {
    return describe_settings("Fp8", {{"history", history},
                                     {"margin", margin},
                                     {"max_saturated", max_saturated},
                                     {"max_flushed", max_flushed}});
  }

  void validate() const {
    using detail::check_setting, detail::refuse;
    if (history < 1 || history > 1024)
      refuse("Fp8.history must be between 1 and 1024, but is ", history);
    if (margin < 0 || margin > 16) refuse("Fp8.margin must be between 0 and 16, but is ", margin);
    check_setting("Fp8.max_saturated", max_saturated, max_saturated >= 0 && max_saturated <= 1,
                  "between 0 and 1");
    check_setting("Fp8.max_flushed", max_flushed, max_flushed >= 0 && max_flushed <= 1,
                  "between 0 and 1");
  }
};

/// A tensor's fp8 copy, in the back end's memory and in the order of its weights.
struct Fp8Weights {
  e4m3 const* codes;
  TensorScale const* scale;  ///< For `Fp8Copy::per_tensor`, and otherwise null.
  e8m0 const* block_scales;  ///< For `Fp8Copy::mxfp8`, row-major, and otherwise null.
};

}  // namespace keel

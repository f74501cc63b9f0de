#pragma once

#include <cstdint>

namespace keel {

/// How `export_weights` stores a matrix NAME. A value is its code times its scales.
enum class ExportQuantization : std::uint8_t {
  none,
  fp8_e4m3,  ///< `F8_E4M3`, and one `F32` as NAME_scale.
  fp8_e5m2,  ///< `F8_E5M2`, and the same.
  mxfp8,     ///< `F8_E4M3`, and an `F8_E8M0` for each 32 elements of a row as NAME_scale.
  nvfp4,     ///< `F4`, an `F8_E4M3` for each 16 as NAME_scale, and one `F32` as NAME_scale_2.
};

}  // namespace keel

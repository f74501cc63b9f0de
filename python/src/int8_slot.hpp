#pragma once

#include <cstdint>

namespace keel::python {

/// One of `AnyRule`'s slots, as 8-bit codes in host memory.
struct Int8Slot {
  std::uintptr_t codes;
  std::uintptr_t scales;
  std::int64_t count;
  int slot;

  /// Exactly.
  void read(std::uintptr_t bf16_values) const;
  /// Rounds to nearest, so values that were read get their codes back.
  void write(std::uintptr_t fp32_values) const;
};

}  // namespace keel::python

#pragma once

#include <concepts>

#include <keel/core/backend.hpp>

namespace keel {

/// A number given by value, or by a pointer into the back end's memory. A pointer is read when the
/// step runs, which needs no synchronisation and lets a captured graph see new values.
struct Number {
  double value = 0;
  float const* address = nullptr;  ///< Read in place of `value`, if not null.
  bool given = false;              ///< False for `Number{}`, which stands for none.

  Number() = default;
  template <std::convertible_to<double> T>
  Number(T number) : value(static_cast<double>(number)), given(true) {}
  /// @throws std::invalid_argument if it is null.
  Number(float const* pointer) : address(pointer), given(true) {
    if (pointer == nullptr) detail::refuse("null pointer given for a loss or a learning rate");
  }

  /// The number now. Only code on the back end may call it for a pointer.
  [[nodiscard]] KEEL_HD double read() const { return address != nullptr ? *address : value; }

  /// Refuses a pointer that a back end cannot read. A short `name` needs no allocation.
  template <Backend B>
  void check(detail::Device<B> const& device, char const* name) const {
    if (address != nullptr) device.check({name, address, 1, DType::f32});
  }
};

}  // namespace keel

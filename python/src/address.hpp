#pragma once

#include <cstdint>
#include <type_traits>

namespace keel::python {

template <class T = void>
  requires(std::is_void_v<T> || std::is_trivially_copyable_v<T>)
T* at_address(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline std::uintptr_t address_of(void const* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

}  // namespace keel::python

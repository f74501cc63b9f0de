#pragma once

#include <concepts>
#include <type_traits>

#include <keel/math/update.hpp>

namespace keel {

/// Keeps an fp32 master of every 16-bit weight, and the rule's slots in fp32. An fp32 weight is its
/// own master.
struct Fp32State {
  template <Element W>
  using Master = std::conditional_t<std::same_as<W, float>, void, float>;
  using Slot = float;

  [[nodiscard]] static char const* name() { return "Fp32State"; }

  template <detail::ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static typename Io::Value load_weight(Io io, W const* weights,
                                                            Master<W> const* master) {
    if constexpr (std::same_as<W, float>) {
      return io.load(weights);
    } else {
      return io.load(master);
    }
  }

  /// `in_range` is `value` held within the finite range of `W`.
  template <detail::ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static void store_weight(Io io, W* weights, Master<W>* master,
                                               typename Io::Value value,
                                               typename Io::Value in_range) {
    if constexpr (!std::same_as<W, float>) io.store(master, value);
    io.store_finite(weights, in_range);
  }

  template <detail::ElementAccess Io>
  KEEL_HD KEEL_INLINE static typename Io::Value load_slot(Io io, Slot const* slot) {
    return io.load(slot);
  }

  template <detail::ElementAccess Io>
  KEEL_HD KEEL_INLINE static void store_slot(Io io, Slot* slot, typename Io::Value value) {
    io.store(slot, value);
  }
};

static_assert(StatePolicy<Fp32State>);

}  // namespace keel

#pragma once

#include <cstdint>

#include <keel/core/random.hpp>
#include <keel/math/access.hpp>

namespace keel::detail {

/// Adds a hash of each element's position and value to the tally. The sum is the same however the
/// elements are shared out. It reads `weights`, as `weight_type`.
template <Element T>
struct Checksum {
  using row_type = Segment;

  template <Element W>
  struct Elements {
    W const* values;
    std::int64_t origin;

    // Hashing is integer work, so all of it is left to `one`.
    template <ElementAccess Io>
    KEEL_HD static bool compute(Io /*io*/) {
      return false;
    }
    KEEL_HD static bool accepts(bool /*nothing*/) { return false; }
    template <ElementAccess Io>
    KEEL_HD static void commit(Io /*io*/, bool /*nothing*/) {}

    KEEL_HD KEEL_INLINE void one(Access<Scalar> io, Tally& tally) const {
      tally.checksum +=
          mix(static_cast<std::uint64_t>(origin + io.index), load_bits(values + io.index));
    }
  };

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (std::same_as<T, float> || segment.weight_type == DType::f32) {
      loop(Elements<float>{static_cast<float const*>(segment.weights), segment.origin});
    } else {
      loop(Elements<T>{static_cast<T const*>(segment.weights), segment.origin});
    }
  }
};

}  // namespace keel::detail

#pragma once

#include <cstdint>

#include <keel/core/detail/random.hpp>
#include <keel/math/rounding.hpp>

namespace keel::detail {

/// `Checksum`'s `Body`. CUDA 12's compiler crashes if it is nested there.
template <Element W>
struct HashElements {
  W const* values;
  Remainder const* remainders;
  std::int64_t origin;

  // Hashing is integer work, so all of it is left to `one`.
  template <ElementAccess Io>
  KEEL_HD static bool compute(Io /*io*/) {
    return false;
  }
  KEEL_HD static bool accepts(bool /*nothing*/) { return false; }
  template <ElementAccess Io>
  KEEL_HD static void commit(Io /*io*/, bool /*nothing*/) {}

  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& summary) const {
    auto value = io.load(values);
    if (remainders != nullptr) value = join_remainder(value, io.load(remainders));
    summary.checksum +=
        mix(static_cast<std::uint64_t>(origin + io.index), Scalar::to_words(value.floats).lane[0]);
  }
};

/// Adds a hash of each element's position and value to the summary. The sum is the same however the
/// elements are shared out. It reads `weights`, as `weight_type`, and any 16-bit `master` as
/// further low bits.
template <Element T>
struct Checksum {
  using row_type = Segment;

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (std::same_as<T, float> || segment.weight_type == DType::f32) {
      loop(
          HashElements<float>{static_cast<float const*>(segment.weights), nullptr, segment.origin});
    } else {
      loop(HashElements<T>{static_cast<T const*>(segment.weights),
                           static_cast<Remainder const*>(segment.master), segment.origin});
    }
  }
};

}  // namespace keel::detail

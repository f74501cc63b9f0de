// Built with -ffast-math or --use_fast_math.

#include "support/casts.hpp"

namespace test {

// NVFP4 divides the most, and has the one scale that can be NaN.
TEST_CASE("a cast keeps its bits and finds faults under fast-math") {
  MatrixShape const shape{6, 272};
  auto x = spread_values<float>(shape, 1);
  x[40] = not_a_number();
  x[1000] = std::bit_cast<float>(keel::detail::opaque(0xff800000U));
  check_cast<NvCast>(x, {shape}, false);
  CHECK(NvCast::run(backend(), x, {shape})[0].counts.non_finite == 2);
}

}  // namespace test

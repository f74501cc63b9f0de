#include <cmath>
#include <numbers>

#include <keel/math/elementary.hpp>

#include "support/catch.hpp"

namespace test {

TEST_CASE("portable powers and cosines agree with the standard library") {
  for (int i = 0; i <= 1000; ++i) {
    double const x = i / 1000.0;
    check_near(keel::math::cospi_unit(x), std::cos(std::numbers::pi * x), 0, 1e-15);
    for (double const power : {0.0, 0.3, 0.5, 1.0, 2.0, 7.9}) {
      check_near(keel::math::pow_unit(x, power), std::pow(x, power), 1e-13);
    }
  }
  check_near(keel::math::powi(0.999, 100000), std::pow(0.999, 100000), 1e-10);
  CHECK(keel::math::powi(0, 0) == 1);
}

}  // namespace test

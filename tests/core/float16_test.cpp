#include <bit>
#include <cmath>
#include <cstddef>

#include <keel/core/float16.hpp>

#include "support/catch.hpp"
#include "support/rounding.hpp"

namespace test {

template <keel::Element T, std::floating_point Real>
int misrounded() {
  auto const cases = rounding_boundaries<T, Real>();
  int wrong = 0;
  for (std::size_t i = 0; i < cases.inputs.size(); ++i) {
    wrong += T(cases.inputs[i]).bits != cases.codes[i] ? 1 : 0;
  }
  return wrong;
}

TEMPLATE_TEST_CASE("every 16-bit value widens exactly", "", keel::half, keel::bfloat16) {
  int wrong = 0;
  for (unsigned code = 0; code < 65536; ++code) {
    auto const value = TestType::from_bits(static_cast<std::uint16_t>(code));
    wrong += widens_to<TestType>(code, value) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEMPLATE_TEST_CASE("floats and doubles round to nearest even", "", keel::half, keel::bfloat16) {
  CHECK(misrounded<TestType, float>() == 0);
  CHECK(misrounded<TestType, double>() == 0);
}

TEMPLATE_TEST_CASE("no NaN narrows to a number", "", keel::half, keel::bfloat16) {
  for (unsigned const bits : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xff800001U, 0xffffffffU}) {
    CHECK(std::isnan(float{TestType(std::bit_cast<float>(bits))}));
  }
  CHECK(std::isnan(float{TestType(std::bit_cast<double>(0x7ff0000000000001U))}));
}

TEST_CASE("numeric limits describe the 16-bit formats") {
  using Half = std::numeric_limits<keel::half>;
  using Brain = std::numeric_limits<keel::bfloat16>;
  CHECK(float{Half::max()} == 65504);
  CHECK(float{Half::min()} == 0x1p-14F);
  CHECK(float{Half::epsilon()} == 0x1p-10F);
  CHECK(float{Brain::lowest()} == -0x1.fep127F);
  CHECK(std::isinf(float{Brain::infinity()}));
  CHECK(std::isnan(float{Half::quiet_NaN()}));
  STATIC_REQUIRE(Brain::max_exponent10 == 38);
}

TEMPLATE_TEST_CASE("16-bit values compute in float", "", keel::half, keel::bfloat16) {
  TestType x = 3;
  x += 1;
  x *= 2.5F;
  x -= 4;
  x /= 4;
  CHECK(x * x == 2.25F);
}

}  // namespace test

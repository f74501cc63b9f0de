#include "support/backend.hpp"
#include "support/tile_arithmetic.cuh"

namespace test {

TEST_CASE("a tile's roots and quotients are correctly rounded at every exponent") {
  CHECK(wrong_roots_and_quotients(backend(), 1 << 12) == 0);
}

}  // namespace test

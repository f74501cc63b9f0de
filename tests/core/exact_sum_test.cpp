#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include <keel/core/detail/exact_sum.hpp>

#include "support/catch.hpp"

namespace test {

using keel::detail::ExactSum;

TEST_CASE("an exact sum ignores order and grouping") {
  std::mt19937 generator(1);
  std::vector<double> terms(2000);
  for (double& term : terms) {
    double const significand = static_cast<double>(generator()) / 3 - 7e8;
    term = std::ldexp(significand, static_cast<int>(generator() % 500) - 280);
  }
  ExactSum whole{};
  for (double const term : terms) whole.add(term);

  std::ranges::shuffle(terms, generator);
  std::vector<ExactSum> parts(7);
  for (double const term : terms) parts[generator() % parts.size()].add(term);
  ExactSum merged{};
  for (ExactSum const& part : parts) merged.merge(part);
  CHECK(std::ranges::equal(whole.digits, merged.digits));
}

TEST_CASE("an exact sum keeps a term of any size beside any other") {
  for (int exponent = -300; exponent < 299; ++exponent) {
    double const term = std::ldexp(1 + 0x1p-52 + 0x1p-20, exponent);
    ExactSum sum{};
    for (double const x : {0x1p299, term, 0.0, -0x1p299}) sum.add(x);
    REQUIRE(sum.value() == term);
  }
}

}  // namespace test

#include <cmath>

#include "support/array.hpp"

namespace test {

TEMPLATE_TEST_CASE("accumulate rounds once at any size and alignment", "", bfloat16, float) {
  unsigned seed = 0;
  for (std::size_t const count : awkward_sizes()) {
    auto const start = random_values<float>(count, ++seed);
    auto const values = random_values<TestType>(count, seed + 100);
    std::vector<float> expected(count);
    for (std::size_t i = 0; i < count; ++i)
      expected[i] = std::fma(0.3F, float{values[i]}, start[i]);
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", count " << count);
      Array const sum(start, seed % 3);
      keel::accumulate(path, sum.data(), Array(values, seed % 4).data(), sum.size(), 0.3);
      CHECK(same_bits(sum.get(), expected));
    }
  }
}

TEST_CASE("of pieces with equal peaks the first is noted, wherever they lie") {
  namespace detail = keel::detail;
  constexpr std::size_t count = 3000;
  for (std::size_t const place : {3U, 40U, 2999U}) {
    std::vector<float> values(2 * count, 1);
    values[count] = values[place] = 9;
    Array const pieces(values);
    Array const weights(std::vector<float>{1, 1});
    Array const sums{std::vector<float>(count)};
    detail::Segment row;
    row.count = sums.size();
    row.grads = sums.data();
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", place " << place);
      detail::Device<Backend> const on(path);
      detail::Results<Backend, detail::ElementSummary> const summary(on);
      on.elementwise(detail::table_of(row),
                     detail::AddPieces<float>{sums.data(), true, pieces.data(), keel::DType::f32,
                                              sums.size(), weights.data(), 2},
                     summary.get());
      CHECK(detail::fetch(on, summary.get()).peak.batch() == 0);
    }
  }
}

TEST_CASE("accumulating bf16 does not stall at 256") {
  Array const sums(std::vector<float>(3));
  Array const ones(std::vector<bfloat16>(3, 1.0F));
  std::vector const to{sums.span().first(1), sums.span().last(2)};
  std::vector const from{ones.span().first(1), ones.span().last(2)};
  for (int i = 0; i < 1024; ++i) keel::accumulate(backend(), to, from);
  CHECK(sums.get() == std::vector<float>(3, 1024));
  check_refused([&] { keel::accumulate(backend(), to, from, 1e39); }, {"weight", "1e+39"});
}

}  // namespace test

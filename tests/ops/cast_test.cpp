#include <algorithm>
#include <cmath>

#include "support/array.hpp"
#include "support/rounding.hpp"

namespace test {

TEMPLATE_TEST_CASE("cast widens every 16-bit value exactly", "", half, bfloat16) {
  std::vector<TestType> all(65536);
  for (unsigned code = 0; code < all.size(); ++code)
    all[code].bits = static_cast<std::uint16_t>(code);
  Array const from(all);
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Array const to(std::vector<float>(all.size()));
    keel::cast(path, to.data(), from.data(), to.size());
    unsigned code = 0;
    CHECK(std::ranges::all_of(to.get(), [&](float x) { return widens_to<TestType>(code++, x); }));
  }
}

TEMPLATE_TEST_CASE("cast rounds every boundary to nearest even", "", half, bfloat16) {
  auto const cases = rounding_boundaries<TestType, float>();
  Array const from(cases.inputs);
  std::vector<float> nans;
  nans.reserve(300);
  for (unsigned i = 0; i < 300; ++i) {
    nans.push_back(
        std::bit_cast<float>((i << 31) | (i % 3 == 0 ? 0x7fffffffU - i : 0x7f800000U + i)));
  }
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Array const to(std::vector<TestType>(cases.inputs.size()));
    keel::cast(path, to.data(), from.data(), to.size());
    CHECK(std::ranges::equal(to.get(), cases.codes, {}, &TestType::bits));

    Array const narrow_nans(std::vector<TestType>(nans.size()));
    keel::cast(path, narrow_nans.data(), Array(nans).data(), narrow_nans.size());
    CHECK(std::ranges::all_of(narrow_nans.floats(), [](float x) { return std::isnan(x); }));
  }
}

TEST_CASE("cast takes any size and alignment and writes nothing outside") {
  unsigned seed = 0;
  for (std::size_t const count : awkward_sizes()) {
    auto const values = random_values<float>(count, ++seed, 100);
    std::size_t const lead = seed % 9;
    std::vector<half> expected(lead + count + 9, 7.0F);
    std::ranges::copy(values, expected.begin() + static_cast<std::ptrdiff_t>(lead));
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", count " << count);
      Array const to(std::vector<half>(expected.size(), 7.0F));
      keel::cast(path, to.data() + lead, Array(values, seed % 5).data(), std::ssize(values));
      CHECK(same_bits(to.get(), expected));
    }
  }
}

TEST_CASE("cast takes thousands of tensors") {
  auto const values = random_values<float>(60000, 1);
  Array const from(values);
  Array const to(std::vector<half>(values.size()));
  std::vector<std::span<float const>> sources;
  std::vector<std::span<half>> destinations;
  for (std::size_t at = 0, size = 0; at < values.size(); at += size) {
    size = std::min(sources.size() % 41, values.size() - at);
    sources.emplace_back(from.span().subspan(at, size));
    destinations.push_back(to.span().subspan(at, size));
  }
  keel::cast(backend(), destinations, sources);
  CHECK(same_bits(to.get(), std::vector<half>(values.begin(), values.end())));

  destinations[2] = destinations[1];
  check_refused([&] { keel::cast(backend(), destinations, sources); },
                {"destination 2 has 1 elements", "source has 2"});
  destinations.pop_back();
  check_refused([&] { keel::cast(backend(), destinations, sources); }, {"destinations for"});
}

TEST_CASE("cast refuses bad arrays by name") {
  Array const from(std::vector<float>(8));
  auto* const inside = reinterpret_cast<half*>(from.data() + 4);
  half* const none = nullptr;
  check_refused([&] { keel::cast(backend(), inside, from.data(), 8); },
                {"cast's source", "overlaps", "cast's destination"});
  check_refused([&] { keel::cast(backend(), none, from.data(), 8); }, {"destination", "null"});
  check_refused([&] { keel::cast(backend(), inside, from.data(), -3); }, {"count", "-3"});
}

}  // namespace test

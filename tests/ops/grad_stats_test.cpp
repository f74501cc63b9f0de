#include <algorithm>
#include <cmath>

#include "support/array.hpp"

namespace test {

template <keel::Element T>
void check_stats(keel::GradStats const& stats, std::span<T const> values) {
  keel::GradStats expected;
  double squares = 0;
  for (std::int64_t i = 0; T const value : values) {
    double const x = float{value};
    if (std::isfinite(x)) {
      squares += x * x;
      expected.max_abs = std::max(expected.max_abs, std::abs(x));
    } else if (expected.non_finite++ == 0) {
      expected.first_non_finite = i;
    }
    ++i;
  }
  REQUIRE(stats.max_abs == expected.max_abs);
  REQUIRE(stats.non_finite == expected.non_finite);
  REQUIRE(stats.first_non_finite == expected.first_non_finite);
  if (expected.non_finite > 0) {
    REQUIRE_FALSE(std::isfinite(stats.norm));
  } else {
    check_near(stats.norm, std::sqrt(squares), 5e-6);
  }
}

/// Holds every path, at two alignments, against float64 and against each other.
template <keel::Element T>
void check_every_path(std::vector<T> const& values, std::size_t offset) {
  Array const aligned(values);
  Array const shifted(values, offset);
  double const norm = keel::grad_stats(backend(), aligned.data(), aligned.size()).norm;
  for (Backend const& path : paths()) {
    INFO(describe(path) << ", count " << values.size());
    keel::GradStats const stats = keel::grad_stats(path, shifted.data(), shifted.size());
    check_stats<T>(stats, values);
    REQUIRE(std::bit_cast<std::uint64_t>(stats.norm) == std::bit_cast<std::uint64_t>(norm));
  }
}

TEMPLATE_TEST_CASE("statistics match float64 with the same bits on every path", "", half, bfloat16,
                   float) {
  unsigned seed = 0;
  for (std::size_t const count : awkward_sizes()) {
    ++seed;
    check_every_path(random_values<TestType>(count, seed, 100), seed % 9);
  }
  // Equal terms make rounding errors add up.
  check_every_path(std::vector<TestType>(50000, 0.1F), 1);
}

TEMPLATE_TEST_CASE("the norm survives overflow and underflow of squares", "", bfloat16, float) {
  for (double const scale : {1e-44, 1e-39, 1e-25, 1e-19, 1e-12, 7e16, 1e17, 1e20, 3e38}) {
    INFO(scale);
    check_every_path(random_values<TestType>(5000, 1, scale), 3);
  }
  auto mixed = random_values<TestType>(9000, 2, 1e-30);
  mixed[5000] = 1e30F;
  check_every_path(mixed, 0);
}

TEMPLATE_TEST_CASE("non-finite values are counted and the first is found", "", half, bfloat16,
                   float) {
  for (std::size_t const count : {1U, 17U, 4096U, 70001U}) {
    for (std::size_t const place : {std::size_t{0}, count / 2, count - 1}) {
      auto values = random_values<TestType>(count, 3);
      values[count - 1] = -infinity();
      values[place] = place % 2 == 0 ? not_a_number() : infinity();
      check_every_path(values, place % 3);
    }
  }
  check_every_path(std::vector<TestType>(5000, not_a_number()), 0);
}

TEST_CASE("statistics of thousands of tensors are given for each and for all") {
  auto values = random_values<half>(150000, 4);
  for (bool const spoiled : {false, true}) {
    if (spoiled) values[77777] = values[140000] = infinity();
    Array const flat(values);
    std::vector<std::span<half const>> tensors;
    for (std::size_t at = 0, size = 0; at < values.size(); at += size) {
      size = std::min(tensors.size() % 500 == 7 ? 9000 : tensors.size() % 97, values.size() - at);
      tensors.emplace_back(flat.span().subspan(at, size));
    }
    REQUIRE(tensors.size() > 2000);
    for (Backend const& path : paths()) {
      INFO(describe(path));
      keel::ListStats const stats = keel::grad_stats(path, tensors);
      check_stats<half>(stats.total, values);
      REQUIRE(stats.tensors.size() == tensors.size());
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        check_stats<half>(stats.tensors[i],
                          {values.data() + (tensors[i].data() - flat.data()), tensors[i].size()});
      }
    }
  }
  CHECK(keel::grad_stats(backend(), std::vector<std::span<half>>{}).total.norm == 0);
}

}  // namespace test

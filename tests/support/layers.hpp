#pragma once

#if defined(__CUDACC__)
#include <keel/layers.cuh>
#else
#include <keel/layers.hpp>
#endif

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <vector>

#include "support/array.hpp"
#include "support/reference.hpp"

namespace test {

using Reals = std::vector<double>;
using keel::Mask;

/// Anything that is no `keel::Element`, in the back end's memory.
template <std::copyable T>
class Words {
 public:
  explicit Words(std::vector<T> const& values)
      : memory_(device(), values.size() * sizeof(T), keel::detail::Lifetime::state) {
    device().upload(data(), values.data(), memory_.bytes());
  }

  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.data()); }
  [[nodiscard]] std::span<T const> span() const { return {data(), memory_.bytes() / sizeof(T)}; }
  [[nodiscard]] std::vector<T> get() const {
    return keel::detail::fetch(device(), data(), std::ssize(span()));
  }

 private:
  keel::detail::Buffer<Backend> memory_;
};

using Counts = Words<std::int32_t>;

template <keel::Element T>
Reals reals(std::vector<T> const& values) {
  return {values.begin(), values.end()};
}

template <keel::Element T>
Reals reals(Array<T> const& array) {
  return reals(array.get());
}

template <keel::Element T = float>
Array<T> array_of(Reals const& values, std::size_t offset = 0) {
  return Array<T>(std::vector<T>(values.begin(), values.end()), offset);
}

/// Full of NaN, so that an element which is never written shows.
template <keel::Element T = float>
Array<T> output(std::int64_t count, std::size_t offset = 0) {
  return Array<T>(std::vector<T>(static_cast<std::size_t>(count), not_a_number()), offset);
}

/// Seeded values that a `T` holds exactly.
template <keel::Element T = float>
Reals noise(std::int64_t count, unsigned seed, double scale = 1) {
  return reals(random_values<T>(static_cast<std::size_t>(count), seed, scale));
}

inline Reals slice(Reals const& values, std::int64_t first, std::int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

inline double largest(Reals const& values) {
  double top = 0;
  for (double const x : values) top = std::isfinite(x) ? std::max(top, std::abs(x)) : top;
  return top;
}

inline double dot(Reals const& a, Reals const& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

/// The error allowed in fp32 arithmetic, as a share of the terms that went into a result: 16 ulp.
inline constexpr double fp32_error = 0x1p-20;

/// Allows for that arithmetic on terms of size `terms`, and then for one rounding to `T`.
/// Infinities and NaN must match.
template <keel::Element T = float>
void check_close(Reals const& actual, Reals const& expected, double terms) {
  constexpr keel::DType dtype = keel::dtype_of<T>;
  double const rounding = dtype == keel::DType::f32   ? 0
                          : dtype == keel::DType::f16 ? 0x1p-11
                                                      : 0x1p-8;
  double const smallest = dtype == keel::DType::f16 ? 0x1p-25 : 0x1p-126;
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    double const want = expected[i];
    double const allowed = (rounding + fp32_error) * std::abs(want) + fp32_error * terms + smallest;
    bool const same = actual[i] == want || (std::isnan(want) && std::isnan(actual[i]));
    if (!same && !(std::isfinite(want) && std::abs(actual[i] - want) <= allowed)) {
      FAIL("element " << i << " is " << actual[i] << ", not " << want << ": off by "
                      << actual[i] - want << " where " << allowed << " is allowed");
    }
  }
}

/// Holds `gradient` against central differences of `loss`, which runs the forward kernel in fp32.
inline void check_differences(Reals x, Reals const& gradient,
                              std::function<double(Reals const&)> const& loss) {
  constexpr double step = 0x1p-6;
  REQUIRE(largest(gradient) > 0.01);
  for (std::size_t i = 0; i < x.size(); ++i) {
    INFO("element " << i);
    x[i] += step;
    double const above = loss(x);
    x[i] -= 2 * step;
    double const below = loss(x);
    x[i] += step;
    check_near(gradient[i], (above - below) / (2 * step), 0, 1e-3 * largest(gradient));
  }
}

/// Around a register, and around what a warp and a block can hold.
inline std::vector<std::int64_t> row_widths() { return {1, 7, 19, 260, 1024, 1025, 8192, 8199}; }

}  // namespace test

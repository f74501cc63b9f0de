#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/core/detail/error.hpp>
#include <keel/core/table.hpp>

namespace keel {

/// A tensor's dimensions: a plain count, `{rows, cols}`, or a vector. No dimensions is a scalar.
struct Shape {
  std::vector<std::int64_t> dims;

  template <std::integral... Dims>
  Shape(Dims... sizes) : dims{static_cast<std::int64_t>(sizes)...} {}
  Shape(std::vector<std::int64_t> sizes) : dims(std::move(sizes)) {}

  friend bool operator==(Shape const&, Shape const&) = default;
};

/// Such as "{768, 3072}".
inline std::string to_string(Shape const& shape) {
  std::string text;
  for (std::int64_t const dim : shape.dims) text += detail::concat(text.empty() ? "" : ", ", dim);
  return "{" + text + "}";
}

namespace detail {

inline bool differ_only_in_rows(Shape const& a, Shape const& b) {
  return !a.dims.empty() && !b.dims.empty() &&
         std::equal(a.dims.begin() + 1, a.dims.end(), b.dims.begin() + 1, b.dims.end());
}

inline std::int64_t checked_count(std::string_view tensor, Shape const& shape) {
  std::int64_t count = 1;
  for (std::int64_t const dim : shape.dims) count = dim == 0 ? 0 : count;
  for (std::int64_t const dim : shape.dims) {
    if (dim < 0) refuse("'", tensor, "' has a negative size: ", to_string(shape));
    if (dim > 0 && count > max_elements / dim) {
      refuse("'", tensor, "' has more than 2^43 elements: ", to_string(shape));
    }
    count *= dim;
  }
  return count;
}

}  // namespace detail
}  // namespace keel

#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include <keel/core/detail/error.hpp>

namespace keel {

/// Something that a back end and the reference computed differently.
struct Difference {
  std::string tensor;       ///< Empty for a figure of the report.
  std::string field;        ///< "weights", "master", "slot0" to "slot3", or the report's member.
  std::int64_t index = -1;  ///< The first element that differs.
  std::int64_t count = 1;   ///< How many do.
  double value = 0;         ///< The back end's.
  double expected = 0;      ///< The reference's.
};

/// A difference in words, on one line.
inline std::string to_string(Difference const& d) {
  using detail::concat;
  std::string const values = concat(" is ", d.value, ", but the reference has ", d.expected);
  if (d.tensor.empty()) return concat("the report's ", d.field, values);
  return concat(d.field, " of '", d.tensor, "' at index ", d.index, values, "; ", d.count,
                " element(s) differ");
}

/// Writes what `to_string` gives.
inline std::ostream& operator<<(std::ostream& out, Difference const& difference) {
  return out << to_string(difference);
}

}  // namespace keel

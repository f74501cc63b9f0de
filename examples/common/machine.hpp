#pragma once

#include <concepts>
#include <vector>

#include <keel/keel.hpp>

namespace examples {

/// Lends memory that lasts as long as itself, copies to and from it, and with `for_each` runs a
/// kernel for each index below a count. It is all that a model needs to know of its back end.
template <class M>
concept Machine = requires(M machine, std::vector<float> values, float* data) {
  { machine.backend() } -> keel::Backend;
  { machine.hold(values) } -> std::same_as<float*>;
  machine.write(data, values);
  { machine.read(data, 1) } -> std::same_as<std::vector<float>>;
};

}  // namespace examples

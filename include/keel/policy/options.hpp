#pragma once

#include <cstdint>
#include <string>

#include <keel/math/update.hpp>

namespace keel {

/// Settings that are no policy's.
struct Options {
  bool zero_grads = false;         ///< Clear gradients in the update pass, on skipped steps too.
  std::int64_t skip_budget = 100;  ///< The run ends with an error at this many skips in a row.
  /// For an engine: how often one `Pass` may go forward through the units, from 1 to 64.
  std::int64_t forward_passes = 1;
};

/// Turns on the probes that `probes()` lends. Without it, their calls compile to nothing.
struct Probing {
  std::int64_t capacity = 1024;  ///< The most names.
};

/// The rule for the tensors whose `TensorOptions::group` is `name`. It may be of any type, and they
/// hold only its slots.
template <UpdateRule Rule>
struct Group {
  std::string name;
  Rule rule;
};

/// Lets `Group{"name", AdamW{}}` name no type.
template <UpdateRule Rule>
Group(std::string, Rule) -> Group<Rule>;

}  // namespace keel

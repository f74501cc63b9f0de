#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <keel/core/explain.hpp>
#include <keel/core/number.hpp>
#include <keel/core/parameters.hpp>
#include <keel/policy/detail/kinds.hpp>

// What a step shows of its state.
namespace keel {

/// One array of an optimizer's state, in the back end's memory.
struct StateArray {
  std::string_view tensor;  ///< Empty for state of the whole run.
  std::string_view
      field;  ///< Such as "master", "slot0", "slot0_scales", "fp8"; "steps", "progress".
  void* data;
  std::int64_t bytes;
  std::int64_t offset;  ///< The index within the tensor of its first element.
};

/// The L2 norms of one tensor, at the precision of its master.
struct TensorNorms {
  std::string name;
  double weight = 0;  ///< Of its weights now.
  double update = 0;  ///< Of the last step's change to them, decay included. 0 for a skipped step.
};

}  // namespace keel

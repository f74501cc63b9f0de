#pragma once

#include <span>
#include <string_view>

#include <keel/ops/call.hpp>
#include <keel/train/step.hpp>

namespace keel {

/// A tensor to be given values. For `initialize` they are zero until then.
struct TensorInit {
  std::string_view name;
  Shape const& shape;
  std::span<float> values;  ///< In host memory.
};

}  // namespace keel

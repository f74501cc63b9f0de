#pragma once

#include <span>
#include <string_view>

#include <keel/ops/call.hpp>
#include <keel/train/step.hpp>

namespace keel {

/// A declared tensor to be given its first values, which are zero until then.
struct TensorInit {
  std::string_view name;
  Shape const& shape;
  std::span<float> values;  ///< In host memory.
};

}  // namespace keel

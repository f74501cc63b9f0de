#pragma once

#include <span>
#include <string_view>

#include <keel/core/shape.hpp>

namespace keel {

/// A declared tensor to be given its first values, which are zero until then.
struct TensorInit {
  std::string_view name;
  Shape const& shape;
  std::span<float> values;  ///< In host memory.
};

}  // namespace keel

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace keel {
namespace detail {

template <class Core>
class UpdateGraphs;

}  // namespace detail

/// What an engine needs to know of an update that a CUDA graph holds. `Engine::capture` makes it,
/// and `Engine::replay` takes it. No engine can replay one that is default-constructed.
class CapturedUpdate {
  template <class Core>
  friend class detail::UpdateGraphs;

  std::weak_ptr<void> edition_;
  std::vector<std::int64_t> sizes_;  ///< Of its micro-batches.
  std::vector<bool> has_gradient_;
};

}  // namespace keel

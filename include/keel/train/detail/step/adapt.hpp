#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <keel/math/detail/step/tensor_norms.hpp>
#include <keel/train/detail/step/parts.hpp>

namespace keel::detail {

/// The end of `Adapter::adapt`, once this rank's squares are in `layout.squares`. `run(task)`
/// enqueues a task for every tensor.
template <Adapts Rule, std::invocable<PackSums> Run>
void adapt_to_squares(StepLayout const& layout, int rule, std::int64_t tensors,
                      PeerExchange const* shards, Run const& run) {
  if (shards != nullptr) {
    run(PackSums{layout.squares, layout.packed_squares});
    shards->all_reduce(layout.packed_squares, tensors * SquareSums::floats);
  }
  auto* const coefficients = static_cast<typename Rule::Coefficients*>(
      layout.rules[static_cast<std::size_t>(rule)].arrays.coefficients);
  run(AdaptTask<Rule>{&layout.control->decision, layout.tensors, rule, coefficients, layout.squares,
                      layout.packed_squares});
}

}  // namespace keel::detail

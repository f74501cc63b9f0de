#pragma once

#include "support/array.hpp"

namespace test {

/// A bf16 tensor and its state, at alignments that differ from each other unless `offset` is 0.
template <keel::StatePolicy State>
struct StateArrays {
  using Master = typename State::template Master<bfloat16>;
  using Slot = typename State::Slot;

  Array<bfloat16> weights;
  Array<bfloat16> grads;
  Array<std::conditional_t<std::is_void_v<Master>, bfloat16, Master>> master;
  Array<Slot> first;
  Array<Slot> second;

  explicit StateArrays(std::vector<bfloat16> const& start, float gradient = 0,
                       std::size_t offset = 0)
      : weights(start, offset),
        grads(std::vector<bfloat16>(start.size(), gradient)),
        master(first_master(start), offset / 2),
        first(std::vector<Slot>(start.size()), offset % 3),
        second(std::vector<Slot>(start.size())) {}

  [[nodiscard]] keel::UpdateTensor<bfloat16, bfloat16, State> view() const {
    return {weights.data(),
            grads.data(),
            weights.size(),
            std::is_void_v<Master> ? nullptr : master.data(),
            {first.data(), second.data()}};
  }

 private:
  static auto first_master(std::vector<bfloat16> const& start) {
    if constexpr (std::same_as<Master, float>) {
      return std::vector<float>(start.begin(), start.end());
    } else {
      return std::vector<bfloat16>(start.size());
    }
  }
};

}  // namespace test

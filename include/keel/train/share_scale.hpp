#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>

#include <keel/train/run_ref.hpp>

namespace keel {

/// Gives optimizers or engines one loss scale. Call it when each has taken its step, and before the
/// next backward pass. All go on with the state of the one whose next scale is the lowest, or among
/// equals, of one that overflowed. So an overflow in any of them, or in all, lowers the scale once.
/// It waits.
/// @throws std::invalid_argument if their scale policies differ in kind, or so as to give other
/// scales; or for an engine in the middle of an update.
template <Checkpointable... Runs>
  requires(sizeof...(Runs) >= 2)
void share_loss_scale(Runs&... runs) {
  using namespace detail;
  std::array<std::unique_ptr<RunState>, sizeof...(Runs)> const states{run_state(runs)...};
  auto const order = [](RunState const& state) {
    Outcome const last = state.last_outcome();
    return std::pair(last.next_loss_scale, !overflowed(last.cause));
  };
  RunState* leader = states[0].get();
  for (auto const& state : states)
    if (order(*state) < order(*leader)) leader = state.get();

  Counters const shared = leader->counters();
  for (auto const& state : states) {
    if (auto const kind = state->counters().at("scale.kind"); kind != shared.at("scale.kind"))
      refuse("a shared loss scale needs one kind of policy, not ", shared.at("scale.kind"), " and ",
             kind);
  }
  for (auto const& state : states)
    if (state.get() != leader) state->set_scale(shared, order(*leader).first);
}

}  // namespace keel

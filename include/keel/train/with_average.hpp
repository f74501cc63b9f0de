#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <keel/train/detail/recovery/snapshot.hpp>
#include <keel/train/detail/state/run_values.hpp>
#include <keel/train/run_ref.hpp>

namespace keel {
namespace detail {

/// Puts a run's average in the place of its weights, whose bytes wait on the host.
class AverageLoan {
 public:
  explicit AverageLoan(RunRef run) : run_(run) {
    std::unique_ptr<RunState> const state = run_state(run_);
    require_average(state->has_average(), "with_average");
    state->require_values("with_average");
    history_ = &state->history();
    scale_histories_ = state->scale_histories();
    make_room(*state);
    move_slices(*state, weights_of(*state), kept_.data(), false);

    std::vector<float> values;
    for (TensorSlice const& slice : state->trained_slices()) {
      slice.for_each_part([&](TensorSlice part) {
        values.resize(static_cast<std::size_t>(part.count));
        read_array(*state, part, part.average, values);
        part.average = {};
        write_weights(*state, part, values);
      });
    }
    history_->lends_average = true;
    state->finish_load(false);
  }

  void give_back() {
    history_->lends_average = false;
    std::unique_ptr<RunState> const state = run_state(run_);
    move_slices(*state, weights_of(*state), kept_.data(), true);
    // While it is set, no change counts as one that recovery's snapshots would undo.
    history_->lends_average = true;
    state->finish_load(false);
    history_->lends_average = false;
    state->set_scale_histories(scale_histories_);
  }

 private:
  /// With their masters, and no other state.
  static std::vector<TensorSlice> weights_of(RunState const& state) {
    std::vector<TensorSlice> slices = state.trained_slices();
    for (TensorSlice& slice : slices) {
      slice.slots = {};
      slice.average = {};
    }
    return slices;
  }

  /// Fails on all ranks or on none.
  void make_room(RunState& state) {
    std::size_t bytes = 0;
    for (TensorSlice const& slice : weights_of(state))
      slice.for_each_array([&](std::span<std::byte> array) { bytes += array.size(); });
    std::string lacking;
    try {
      kept_.resize(bytes);
    } catch (std::bad_alloc const&) {
      lacking = concat(bytes);
    }
    for (std::string const& theirs : state.all_gather(lacking)) {
      if (theirs.empty()) continue;
      throw OutOfMemory(std::stoull(theirs),
                        "with_average keeps each rank's weights and masters on its host");
    }
  }

  RunRef run_;
  RunHistory* history_;
  Counters scale_histories_;
  std::vector<std::byte> kept_;
};

}  // namespace detail

/// Collective, between steps. Calls `use` while the model's weights, and their fp8 copies, are the
/// run's `WeightAverage`, and returns its result. The run then goes on with the same bits as if
/// this had not been called, also if `use` has thrown. It waits, and meanwhile holds this rank's
/// weights and masters in host memory.
/// @throws std::invalid_argument if the run keeps no average. So do a step, a save and a load
/// inside `use`.
template <Checkpointable Run, std::invocable Use>
std::invoke_result_t<Use> with_average(Run& run, Use use) {
  detail::AverageLoan loan(run);
  auto const guarded = [&]() -> std::invoke_result_t<Use> {
    try {
      return use();
    } catch (...) {
      loan.give_back();
      throw;
    }
  };
  if constexpr (std::is_void_v<std::invoke_result_t<Use>>) {
    guarded();
    loan.give_back();
  } else {
    std::invoke_result_t<Use> result = guarded();
    loan.give_back();
    return result;
  }
}

}  // namespace keel

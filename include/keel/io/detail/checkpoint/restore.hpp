#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include <keel/cpu/detail/simd/dispatch.hpp>
#include <keel/io/detail/checkpoint/match.hpp>
#include <keel/io/detail/checkpoint/shard.hpp>
#include <keel/io/saturation.hpp>
#include <keel/train/detail/state/run_values.hpp>

namespace keel::detail::disk {

/// Puts matched state into a run, whether it comes from files or from another run.
class Restorer {
 public:
  Restorer(RunState& state, Match const& match)
      : state_(state), match_(match), saturation_(state) {}

  /// `part` lies in one of the match's slices. Threads may write different tensors at once.
  void write(TensorSlice part, int slot, std::span<float const> values) {
    if (slot != ArrayKey::weights) return write_array(state_, part, part.state_array(slot), values);
    if (match_.sources[part.tensor].has_average) part.average = {};
    bool fits = true;
    // Narrowed with baseline instructions, the weights take as long as all other copying.
    dispatch<Widths::narrowest>(is_supported(Isa::avx2) ? Isa::avx2 : Isa::scalar, [&](auto) {
      write_weights(state_, part, values);
      fits = part.weights.type == DType::f32 || all_fit(part.weights.type, values);
    });
    if (fits) return;
    std::scoped_lock const lock(counting_);
    saturation_.add(part.tensor, values);
  }

  /// Comes before any `write`. Zeroes the slots, and the parts of slots, that are not loaded, and
  /// all of an 8-bit one, whose blocks may be written in parts.
  void clear_slots() {
    std::vector<float> zeros;
    for (TensorSlice const& slice : state_.owned()) {
      for (int slot = 0; slot < state_.slots_of(slice.tensor); ++slot) {
        bool const overwritten = slot < match_.saved_slots(slice.tensor) &&
                                 !slice.slots[static_cast<std::size_t>(slot)].blocks;
        std::int64_t const loaded = overwritten ? match_.sources[slice.tensor].count : 0;
        auto const first = std::clamp<std::int64_t>(loaded - slice.offset, 0, slice.count);
        slice.part(first, slice.count - first).for_each_part([&](TensorSlice const& part) {
          zeros.resize(static_cast<std::size_t>(part.count));
          write(part, slot, zeros);
        });
      }
    }
  }

  /// Collective. Follows the writing of all arrays.
  LoadedCheckpoint finish() {
    state_.replicate_owned([](TensorSlice const&) { return true; });
    std::vector<std::int64_t> steps;
    for (Match::Source const& source : match_.sources) {
      if (source.held) state_.hold(steps.size());
      steps.push_back(source.has_state ? source.saved->steps : 0);
    }
    state_.set_steps(steps);
    state_.finish_load(true);
    state_.set_scale_histories(match_.scale_histories);
    state_.history().id = match_.run;
    state_.history().folder = {};
    state_.set_counters(match_.counters);
    LoadedCheckpoint loaded = match_.report;
    for (OutOfRange const& found : saturation_.total()) loaded.notes.push_back(to_string(found));
    return loaded;
  }

 private:
  RunState& state_;
  Match const& match_;
  Saturation saturation_;
  std::mutex counting_;
};

}  // namespace keel::detail::disk

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/manifest.hpp>
#include <keel/train/detail/state/compare_settings.hpp>
#include <keel/train/detail/state/run_state.hpp>

namespace keel::detail::disk {

/// This rank's model as a manifest lists it, with no shards yet.
inline SavedModel describe_model(RunState& state) {
  SavedModel model;
  std::vector<std::int64_t> const steps = state.steps();
  for (std::vector<std::string>& names : state.tensors().names()) {
    std::size_t const index = model.tensors.size();
    Tensor const& tensor = state.tensors().all()[index];
    model.tensors.push_back(
        {std::move(names), tensor.shape, name_of(tensor.weight_type), state.slots_of(index),
         steps[index], state.rule_kind(index) != state.rule_kind() ? state.rule_kind(index) : "",
         state.settings_of(index), state.is_held(index), state.averages(index)});
  }
  if (state.ranks_differ()) model.settings = lines_of(state.settings());
  model.scale_histories = state.scale_histories();
  return model;
}

/// A run's manifest, with no model yet.
inline Manifest describe_run(RunState& state, Counters counters) {
  if (state.history().id.empty()) state.history().id = random_word();
  Manifest manifest;
  manifest.run = state.history().id;
  manifest.counters = std::move(counters);
  manifest.settings = lines_of(state.settings());
  return manifest;
}

}  // namespace keel::detail::disk

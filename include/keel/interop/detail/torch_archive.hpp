#pragma once

#include <torch/serialize/archive.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <keel/train/detail/state/compare_settings.hpp>
#include <keel/train/detail/state/run_values.hpp>

// An optimizer's state in a LibTorch archive. docs/libtorch.md gives the format.
namespace keel::detail {

inline constexpr std::int64_t archive_version = 1;

/// The shape of a tensor's array: its full-precision weights, and then each slot.
inline std::vector<std::int64_t> archived_shape(RunState const& state, std::size_t tensor) {
  std::vector<std::int64_t> dims = state.tensors().all()[tensor].shape.dims;
  dims.insert(dims.begin(), 1 + state.slots_of(tensor));
  return dims;
}

inline std::span<float> archived_row(at::Tensor const& array, TensorSlice const& slice, int row) {
  return {array.data_ptr<float>() + row * slice.count, static_cast<std::size_t>(slice.count)};
}

/// The run's settings and each tensor's, a line for each.
inline std::string archived_settings(RunState const& state) {
  std::string text = state.settings();
  for (std::size_t i = 0; Tensor const& tensor : state.tensors().all()) {
    for (auto const& [name, value] : state.settings_of(i++))
      text += concat(name, " of '", tensor.name, "' = ", value, "\n");
  }
  return text;
}

inline void write_archive(RunState& state, torch::serialize::OutputArchive& archive) {
  c10::Dict<std::string, std::string> counters;
  for (auto const& [name, text] : state.counters()) counters.insert(name, text);
  counters.insert("settings", archived_settings(state));
  c10::Dict<std::string, std::int64_t> steps;
  c10::Dict<std::string, at::Tensor> arrays;
  std::vector<std::int64_t> const counts = state.steps();
  for (TensorSlice const& slice : state.trained_slices()) {
    at::Tensor const array = at::empty(archived_shape(state, slice.tensor), at::kFloat);
    read_weights(state, slice, archived_row(array, slice, 0));
    for (int i = 0; i < state.slots_of(slice.tensor); ++i)
      read_array(state, slice, slice.slots[static_cast<std::size_t>(i)],
                 archived_row(array, slice, 1 + i));
    std::string const& name = state.tensors().all()[slice.tensor].name;
    arrays.insert(name, array);
    steps.insert(name, counts[slice.tensor]);
    if (state.rule_kind(slice.tensor) != state.rule_kind())
      counters.insert("rule.kind of " + name, state.rule_kind(slice.tensor));
  }
  archive.write("keel_version", c10::IValue(archive_version));
  archive.write("counters", counters);
  archive.write("steps", steps);
  archive.write("arrays", arrays);
}

/// An archive that has been checked against a run.
class ArchiveReader {
 public:
  ArchiveReader(RunState& state, torch::serialize::InputArchive& archive)
      : state_(state), steps_(state.tensors().all().size()) {
    c10::IValue version;
    if (!archive.try_read("keel_version", version) || !version.isInt())
      refuse("this archive was not saved from a keel::TorchOptimizer");
    if (version.toInt() != archive_version)
      refuse("this archive has version ", version.toInt(), ", and this keel reads ",
             archive_version);
    for (auto const& item : table(archive, "counters", &c10::IValue::isString))
      counters_[item.key().toStringRef()] = item.value().toStringRef();
    notes = state.check(counters_);
    if (counters_.contains("settings"))
      note_settings(lines_of(counters_["settings"]), lines_of(archived_settings(state)), notes);
    match(table(archive, "arrays", &c10::IValue::isTensor).copy(),
          table(archive, "steps", &c10::IValue::isInt));
  }

  void load() {
    for (std::size_t i = 0; TensorSlice const& slice : state_.trained_slices()) {
      at::Tensor const& array = arrays_[i++];
      write_weights(state_, slice, archived_row(array, slice, 0));
      for (int slot = 0; slot < state_.slots_of(slice.tensor); ++slot)
        write_array(state_, slice, slice.slots[static_cast<std::size_t>(slot)],
                    archived_row(array, slice, 1 + slot));
    }
    state_.set_counters(counters_);
    state_.set_steps(steps_);
    state_.finish_load(true);
  }

  std::vector<std::string> notes;

 private:
  using Table = c10::impl::GenericDict;

  static Table table(torch::serialize::InputArchive& archive, std::string const& key,
                     bool (c10::IValue::*is_right)() const) {
    c10::IValue value;
    if (!archive.try_read(key, value) || !value.isGenericDict())
      refuse("this archive lacks its table of ", key);
    for (auto const& item : value.toGenericDict()) {
      if (!item.key().isString() || !(item.value().*is_right)())
        refuse("this archive's table of ", key, " has an entry of the type ",
               item.value().tagKind());
    }
    return value.toGenericDict();
  }

  void match(Table const& arrays, Table const& steps) {
    for (TensorSlice const& slice : state_.trained_slices()) {
      std::string const& name = state_.tensors().all()[slice.tensor].name;
      if (!arrays.contains(name) || !steps.contains(name))
        refuse("this archive has no state for '", name, "'");
      auto const own = counters_.find("rule.kind of " + name);
      std::string const& rule = own != counters_.end() ? own->second : counters_["rule.kind"];
      if (!state_.groups().of(slice.tensor).is_kind(rule)) {
        refuse("this archive holds the state of ", rule, ", not of ",
               state_.rule_kind(slice.tensor), ", for '", name, "'");
      }
      at::Tensor const array = arrays.at(name).toTensor();
      if (Shape const wanted = archived_shape(state_, slice.tensor); array.sizes() != wanted.dims) {
        refuse("the weights and slots of '", name, "' were saved as ",
               to_string(Shape(array.sizes().vec())), ", but are ", to_string(wanted));
      }
      arrays_.push_back(array.to(at::kCPU, at::kFloat).contiguous());
      if (!arrays_.back().isfinite().all().item<bool>())
        refuse("the saved weights or slots of '", name, "' are not all finite");
      steps_[slice.tensor] = steps.at(name).toInt();
      check_counter(concat("the step count of '", name, "'"), steps_[slice.tensor]);
      static_cast<void>(arrays.erase(name));
    }
    if (!arrays.empty())
      refuse("this archive has state for '", arrays.begin()->key().toStringRef(),
             "', which is not trained here");
  }

  RunState& state_;
  Counters counters_;
  std::vector<std::int64_t> steps_;
  std::vector<at::Tensor> arrays_;
};

inline std::vector<std::string> read_archive(RunState& state,
                                             torch::serialize::InputArchive& archive) {
  ArchiveReader reader(state, archive);
  reader.load();
  return reader.notes;
}

}  // namespace keel::detail

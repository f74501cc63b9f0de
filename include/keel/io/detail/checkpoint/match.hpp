#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/checkpoint_options.hpp>
#include <keel/io/detail/checkpoint/shard.hpp>
#include <keel/train/detail/state/compare_settings.hpp>
#include <keel/train/detail/state/run_state.hpp>

// A manifest beside the program that loads it: what fits, what starts fresh and what has changed.
namespace keel::detail::disk {

/// Whatever is left out starts fresh.
inline Counters counters_to_load(Counters counters, LoadOptions const& options) {
  auto const drop = [&](std::string_view start) {
    std::erase_if(counters, [&](auto const& entry) { return entry.first.starts_with(start); });
  };
  if (options.weights_only) return {};
  if (options.allow_other_data) drop("data.size");
  if (options.restart_data) drop("data.");
  if (options.restart_counters) drop("run.");
  // The guards know the old data's losses, by the old numbers of steps.
  if (options.restart_data || options.restart_counters) {
    for (char const* start : {"detector.", "run.rising_since", "run.flagged_at"}) drop(start);
  }
  if (options.restart_schedule && counters.contains("run.updates")) {
    counters["run.schedule_start"] = counters["run.updates"];
    drop("run.rate_cut");
  }
  return counters;
}

inline bool starts_new_run(LoadOptions const& options) {
  return options.weights_only || options.restart_data || options.restart_schedule ||
         options.restart_counters;
}

class Match {
 public:
  /// For each of the program's tensors.
  struct Source {
    SavedTensor const* saved = nullptr;
    std::int64_t count = 0;  ///< The elements, from its first, that are loaded.
    bool has_state = false;  ///< Otherwise its slots and its step count start fresh.
    bool held = false;
    bool has_average = false;  ///< Otherwise any average starts from the weights.
    int slots = 0;             ///< How many are loaded.
  };

  SavedModel const* model;
  std::vector<Source> sources;
  std::vector<TensorSlice> slices;  ///< Those that this rank is to read.
  Counters counters;
  Counters scale_histories;
  std::string run;          ///< Empty if this is to be a new one.
  LoadedCheckpoint report;  ///< With its notes and its lists of tensors.

  /// Refuses another model than the options allow. Messages call the manifest's run `origin`.
  Match(RunState const& state, std::string origin, Manifest const& manifest,
        LoadOptions const& options)
      : counters(counters_to_load(manifest.counters, options)),
        state_(state),
        origin_(std::move(origin)) {
    std::size_t const models = state.ranks_differ() ? static_cast<std::size_t>(state.world()) : 1;
    if (manifest.models.size() != models) {
      refuse("ranks that each hold a model of their own cannot be resized: ", origin_, " has ",
             manifest.models.size(), " such parts, and the program ", models);
    }
    model = &manifest.models[models > 1 ? static_cast<std::size_t>(state.rank()) : 0];
    report.step = manifest.step();
    pair_tensors(options);
    for (TensorSlice const& slice : state.owned()) {
      std::int64_t const count =
          (std::min)(slice.count, sources[slice.tensor].count - slice.offset);
      if (count > 0) slices.push_back(slice.part(0, count));
    }
    bool const same_model =
        report.missing.empty() && report.unused.empty() && report.resized.empty();
    if (same_model && !starts_new_run(options)) run = manifest.run;

    report.notes = state.check(counters);
    note_tensors("these are not loaded, and keep their values: ", report.missing);
    note_tensors("these are passed over, since the program lacks them: ", report.unused);
    note_tensors("these have another number of rows, and those in common are loaded: ",
                 report.resized);
    note_precision();
    if (options.weights_only) return;
    scale_histories = model->scale_histories;
    // Weights that are not all the saved ones get their scale from what they are.
    for (auto const* names : {&report.missing, &report.resized})
      for (std::string const& name : *names) scale_histories.erase(name + "/0");
    for (std::string& note : state.check_scale_histories(scale_histories))
      report.notes.push_back(std::move(note));
    note_fresh_slots(
        manifest.counters.contains("rule.kind") ? manifest.counters.at("rule.kind") : "unknown",
        manifest.counters.contains("outer.slots"));
    note_fresh_averages();
    note_tensor_settings(manifest.version);
    if (models == 1 && !model->shards.empty() && std::ssize(model->shards) != state.world()) {
      report.notes.push_back(
          concat("the number of ranks was ", model->shards.size(), " and is now ", state.world()));
    }
    std::vector<std::string> now = lines_of(state.settings());
    if (manifest.version == 1)
      std::erase_if(now, [](auto const& line) { return !is_in_version_1(line); });
    note_settings(model->settings.empty() ? manifest.settings : model->settings, now, report.notes);
  }

  /// How many of a tensor's slots are loaded.
  [[nodiscard]] int saved_slots(std::size_t tensor) const { return sources[tensor].slots; }

  /// Whether one of a tensor's arrays, as an `ArrayKey` numbers them, is loaded.
  [[nodiscard]] bool loads(std::size_t tensor, int slot) const {
    return slot == ArrayKey::average ? sources[tensor].has_average : slot < saved_slots(tensor);
  }

  template <std::invocable<int> Visit>
  void for_each_loaded(std::size_t tensor, Visit visit) const {
    for (int slot = ArrayKey::average; slot < max_slots; ++slot)
      if (loads(tensor, slot)) visit(slot);
  }

 private:
  /// The tensors that each change befalls.
  using Changes = std::map<std::string, std::vector<std::string>>;

  [[nodiscard]] std::vector<Tensor> const& tensors() const { return state_.tensors().all(); }

  void pair_tensors(LoadOptions const& options) {
    std::map<std::string_view, std::size_t> by_name;
    for (std::size_t i = 0; i < model->tensors.size(); ++i) {
      for (std::string const& name : model->tensors[i].names) by_name[name] = i;
    }
    std::vector<bool> skipped(tensors().size());
    for (std::string const& name : options.skip) {
      if (!state_.tensors().has(name))
        refuse("skip names '", name,
               "', which the program lacks; for a dropped tensor see allow_unused");
      skipped[state_.tensors().index_of(name)] = true;
    }
    std::vector<bool> used(model->tensors.size());
    std::vector<std::string> lacking;
    for (std::vector<std::string> const& names : state_.tensors().names()) {
      std::size_t const index = sources.size();
      Tensor const& tensor = tensors()[index];
      Source& source = sources.emplace_back();
      auto const name =
          std::ranges::find_if(names, [&](auto const& n) { return by_name.contains(n); });
      if (name != names.end()) used[by_name[*name]] = true;
      if (name != names.end() && !skipped[index]) {
        source = paired(tensor, model->tensors[by_name[*name]], options);
      } else {
        report.missing.push_back(tensor.name);
        if (!skipped[index] && !options.allow_missing) lacking.push_back(tensor.name);
      }
    }
    for (std::size_t i = 0; i < used.size(); ++i) {
      if (!used[i]) report.unused.push_back(model->tensors[i].names[0]);
    }
    // A load that finds nothing at all is a mistake in the names.
    if (report.missing.size() == sources.size()) lacking = report.missing;
    bool const extra = !report.unused.empty() && (!options.allow_unused || !lacking.empty());
    if (!lacking.empty() || extra) {
      refuse(origin_, " is of another model", lacking.empty() ? "" : "; it lacks ",
             some_of(lacking), extra ? "; the program lacks " + some_of(report.unused) : "",
             "; see the options allow_missing and allow_unused");
    }
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (tensors()[i].declared && sources[i].count < tensors()[i].count)
        state_.require_values(
            concat("a load that leaves values of '", tensors()[i].name, "' as they are").c_str());
    }
  }

  Source paired(Tensor const& tensor, SavedTensor const& saved, LoadOptions const& options) {
    if (saved.shape == tensor.shape) return {&saved, tensor.count};
    bool const resizable = differ_only_in_rows(saved.shape, tensor.shape);
    if (!resizable || !options.allow_resized) {
      refuse("'", tensor.name, "' has the shape ", to_string(saved.shape), " in ", origin_,
             ", but ", to_string(tensor.shape), " in the program; see the option",
             resizable ? "s allow_resized and skip" : " skip");
    }
    report.resized.push_back(tensor.name);
    return {&saved, (std::min)(tensor.count, checked_count(tensor.name, saved.shape))};
  }

  void note_tensors(std::string_view start, std::vector<std::string> const& names) {
    if (!names.empty()) report.notes.push_back(concat(start, some_of(names)));
  }

  /// `usual` is the saved rule of tensors that name none. With `had_outer`, each one's last slot is
  /// the momentum of local steps, which comes and goes without the rule's.
  void note_fresh_slots(std::string const& usual, bool had_outer) {
    Changes new_rules;
    std::vector<std::string> new_slots;
    std::size_t trained = 0;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (sources[i].saved == nullptr) continue;
      SavedTensor const& saved = *sources[i].saved;
      Tensor const& tensor = tensors()[i];
      std::string const& was = saved.rule.empty() ? usual : saved.rule;
      bool const same_rule = state_.groups().of(i).is_kind(was);
      std::int64_t const had = saved.slots - (had_outer && saved.slots > 0 ? 1 : 0);
      bool const same_slots = had == (tensor.options.frozen ? 0 : state_.groups().of(i).slots);
      sources[i].has_state = same_rule && same_slots;
      if (sources[i].has_state)
        sources[i].slots = static_cast<int>(least<std::int64_t>(saved.slots, state_.slots_of(i)));
      trained += tensor.options.frozen ? 0 : 1;
      if (!same_rule && !tensor.options.frozen) {
        new_rules[concat(was, " and is now ", state_.rule_kind(i))].push_back(tensor.name);
      } else if (!same_slots) {
        new_slots.push_back(tensor.name);
      }
    }
    for (auto const& [change, names] : new_rules) {
      report.notes.push_back(concat("the update rule was ", change,
                                    names.size() < trained ? " for " + some_of(names) : "",
                                    ", so its slots and step counts start fresh"));
    }
    note_tensors("slots and step counts start fresh where the number of slots has changed: ",
                 new_slots);
  }

  void note_fresh_averages() {
    std::vector<std::string> fresh;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (sources[i].saved == nullptr || !state_.averages(i)) continue;
      sources[i].has_average = sources[i].saved->average;
      if (!sources[i].has_average) fresh.push_back(tensors()[i].name);
    }
    note_tensors("the average starts from the weights where none was saved: ", fresh);
  }

  void note_precision() {
    Changes changes;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      char const* const now = name_of(tensors()[i].weight_type);
      if (sources[i].saved == nullptr || sources[i].saved->precision == now) continue;
      changes[concat("the precision was ", sources[i].saved->precision, " and is now ", now)]
          .push_back(tensors()[i].name);
    }
    for (auto const& [change, names] : changes) note_tensors(change + " for ", names);
  }

  void note_tensor_settings(std::int64_t version) {
    Changes changes;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      Source& source = sources[i];
      Tensor const& tensor = tensors()[i];
      if (source.saved == nullptr) continue;
      for (auto const& [name, now] : state_.settings_of(i)) {
        auto const was = source.saved->settings.find(name);
        if (was == source.saved->settings.end() || was->second == now) continue;
        changes[concat(name, " was ", was->second, " and is now ", now)].push_back(tensor.name);
      }
      if (tensor.options.frozen) continue;
      source.held = source.saved->held && !state_.finds_gradients && !state_.history().is_wanted(i);
      if (source.held) {
        changes["set_has_gradient is still false"].push_back(tensor.name);
      } else if (version > 1 && source.saved->held != state_.is_held(i)) {
        changes[source.saved->held ? "set_has_gradient was false and is now true"
                                   : "set_has_gradient was true and is now false"]
            .push_back(tensor.name);
      }
    }
    for (auto const& [change, names] : changes) note_tensors(change + " for ", names);
  }

  RunState const& state_;
  std::string origin_;
};

}  // namespace keel::detail::disk

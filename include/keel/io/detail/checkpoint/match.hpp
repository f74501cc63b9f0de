#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include <keel/io/detail/checkpoint/manifest.hpp>
#include <keel/train/detail/state/run_state.hpp>

// A manifest beside the program that loads it: what fits, what starts fresh and what has changed.
namespace keel::detail::disk {

inline std::vector<std::string> lines_of(std::string const& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

/// Pairs lines of the form "name = value" by their names.
inline void note_settings(std::vector<std::string> was, std::vector<std::string> const& now,
                          std::vector<std::string>& notes) {
  constexpr std::string_view equals = " = ";
  std::vector<std::string> added;
  for (std::string const& line : now) {
    auto const same = std::ranges::find(was, line);
    same == was.end() ? added.push_back(line) : static_cast<void>(was.erase(same));
  }
  std::string unpaired;
  for (std::string const& line : added) {
    std::string const name = line.substr(0, line.find(equals));
    auto const old = std::ranges::find_if(
        was, [&](std::string const& other) { return other.starts_with(concat(name, equals)); });
    if (old == was.end() || name == line) {
      unpaired += concat(unpaired.empty() ? "" : "; ", line);
      continue;
    }
    std::size_t const value = name.size() + equals.size();
    notes.push_back(concat(name, " was ", old->substr(value), " and is now ", line.substr(value)));
    was.erase(old);
  }
  std::string dropped;
  for (std::string const& line : was) dropped += concat(dropped.empty() ? "" : "; ", line);
  if (!dropped.empty()) notes.push_back("no longer set: " + dropped);
  if (!unpaired.empty()) notes.push_back("newly set: " + unpaired);
}

class Match {
 public:
  /// For each of the program's tensors.
  struct Source {
    SavedTensor const* saved;
    bool has_state;  ///< Otherwise its slots and its step count start fresh.
  };

  SavedModel const* model;
  std::vector<Source> sources;
  std::vector<TensorSlice> slices;  ///< Those that this rank is to read.
  std::vector<std::string> notes;

  /// Refuses a checkpoint of another model.
  Match(RunState const& state, Path const& path, Manifest const& manifest) : slices(state.owned()) {
    std::size_t const models = state.ranks_differ() ? static_cast<std::size_t>(state.world()) : 1;
    if (manifest.models.size() != models) {
      refuse("ranks that each hold a model of their own cannot be resized: ", quote(path), " has ",
             manifest.models.size(), " such parts, and the program ", models);
    }
    model = &manifest.models[models > 1 ? static_cast<std::size_t>(state.rank()) : 0];
    pair_tensors(state.tensors(), path);
    notes = state.check(manifest.counters);
    note_fresh_slots(state, rule_of(manifest.counters));
    note_precision(state.tensors());
    if (models == 1 && std::ssize(model->shards) != state.world()) {
      notes.push_back(
          concat("the number of ranks was ", model->shards.size(), " and is now ", state.world()));
    }
    note_settings(manifest.settings, lines_of(state.settings()), notes);
  }

 private:
  static std::string rule_of(Counters const& counters) {
    auto const found = counters.find("rule.kind");
    return found == counters.end() ? "unknown" : found->second;
  }

  void pair_tensors(TensorList const& tensors, Path const& path) {
    std::map<std::string_view, std::size_t> by_name;
    for (std::size_t i = 0; i < model->tensors.size(); ++i) {
      for (std::string const& name : model->tensors[i].names) by_name[name] = i;
    }
    std::vector<bool> used(model->tensors.size());
    std::vector<std::string> missing;
    for (std::size_t index = 0; std::vector<std::string> const& names : tensors.names()) {
      Tensor const& tensor = tensors.all()[index++];
      auto const name =
          std::ranges::find_if(names, [&](auto const& n) { return by_name.contains(n); });
      if (name == names.end()) {
        missing.push_back(tensor.name);
        continue;
      }
      SavedTensor const& saved = model->tensors[by_name[*name]];
      if (saved.shape != tensor.shape) {
        refuse("'", tensor.name, "' has the shape ", to_string(saved.shape), " in ", quote(path),
               ", but ", to_string(tensor.shape), " in the program");
      }
      used[by_name[*name]] = true;
      sources.push_back({&saved, true});
    }
    std::vector<std::string> extra;
    for (std::size_t i = 0; i < used.size(); ++i) {
      if (!used[i]) extra.push_back(model->tensors[i].names[0]);
    }
    if (missing.empty() && extra.empty()) return;
    refuse(quote(path), " is of another model", missing.empty() ? "" : "; it lacks ",
           some_of(missing), extra.empty() ? "" : "; the program lacks ", some_of(extra));
  }

  /// `usual` is the saved rule of tensors that name none.
  void note_fresh_slots(RunState const& state, std::string const& usual) {
    std::map<std::string, std::vector<std::string>> new_rules;
    std::vector<std::string> new_slots;
    std::size_t trained = 0;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      SavedTensor const& saved = *sources[i].saved;
      Tensor const& tensor = state.tensors().all()[i];
      std::string const& was = saved.rule.empty() ? usual : saved.rule;
      bool const same_rule = state.groups().of(i).is_kind(was);
      sources[i].has_state = same_rule && saved.slots == state.slots_of(i);
      trained += tensor.options.frozen ? 0 : 1;
      if (!same_rule && !tensor.options.frozen) {
        new_rules[concat(was, " and is now ", state.rule_kind(i))].push_back(tensor.name);
      } else if (saved.slots != state.slots_of(i)) {
        new_slots.push_back(tensor.name);
      }
    }
    for (auto const& [change, names] : new_rules) {
      notes.push_back(concat("the update rule was ", change,
                             names.size() < trained ? " for " + some_of(names) : "",
                             ", so its slots and step counts start fresh"));
    }
    if (!new_slots.empty()) {
      notes.push_back(concat("slots and step counts start fresh where the number of slots has ",
                             "changed: ", some_of(new_slots)));
    }
  }

  void note_precision(TensorList const& tensors) {
    std::map<std::string, std::vector<std::string>> changes;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      Tensor const& tensor = tensors.all()[i];
      std::string const& was = sources[i].saved->precision;
      if (was == name_of(tensor.weight_type)) continue;
      changes[concat(was, " and is now ", name_of(tensor.weight_type))].push_back(tensor.name);
    }
    for (auto const& [change, names] : changes)
      notes.push_back(concat("the precision was ", change, " for ", some_of(names)));
  }
};

}  // namespace keel::detail::disk

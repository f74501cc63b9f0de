#pragma once

// Loads pretrained weights. It needs nlohmann/json and POSIX: link keel::safetensors.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/safetensors/stored_weights.hpp>
#include <keel/io/saturation.hpp>
#include <keel/io/together.hpp>
#include <keel/train/detail/state/run_values.hpp>

namespace keel {

/// Settings of `load_weights`.
struct LoadWeightsOptions {
  /// A tensor's name in the file is `prefix`, then what `rename` makes of its name in the program.
  std::string prefix = {};
  std::function<std::string(std::string_view)> rename = {};  ///< Empty to keep the names.
  /// Whether a tensor that the file lacks keeps its values. Otherwise the load is refused.
  bool allow_missing = false;
  /// Whether a tensor may have more or fewer rows than the file's. Those in common are loaded.
  bool allow_resized = false;
  std::vector<std::string> skip = {};  ///< The program's tensors that keep their values.
};

/// What `load_weights` found. The same on every rank, unless ranks hold models of their own.
struct LoadedWeights {
  std::vector<std::string> missing;       ///< The program's tensors that the file lacks.
  std::vector<std::string> unused;        ///< The file's tensors that the program lacks.
  std::vector<OutOfRange> out_of_range;   ///< Tensors whose weights have saturated.
  std::vector<std::string> notes;         ///< All of these, in words.
  std::vector<std::string> resized = {};  ///< Tensors that have another number of rows.
};

namespace detail::disk {

class WeightsReader {
 public:
  LoadedWeights report;
  bool complete = true;  ///< Whether every element is loaded.

  /// Pairs the program's tensors with the file's.
  WeightsReader(RunState& state, Path const& path, LoadWeightsOptions const& options)
      : state_(state), set_(path) {
    std::set<std::string> used;
    std::set<std::size_t> skipped;
    for (std::string const& name : options.skip) skipped.insert(state.tensors().index_of(name));
    for (std::vector<std::string> const& names : state.tensors().names()) {
      Tensor const& tensor = state.tensors().all()[sources_.size()];
      bool const skip = skipped.contains(sources_.size());
      std::vector<StoredWeights>& found = sources_.emplace_back();
      for (std::string const& name : names) {
        std::string stored = options.prefix + (options.rename ? options.rename(name) : name);
        if (!set_.files().contains(stored)) continue;
        used.insert(stored);
        if (skip) {
          for (std::string const& scale : StoredWeights::scale_names(set_, stored))
            used.insert(scale);
          continue;
        }
        found.emplace_back(set_, std::move(stored));
        used.insert(found.back().scales().begin(), found.back().scales().end());
        check_shape(tensor, found, options.allow_resized);
      }
      if (found.empty()) report.missing.push_back(tensor.name);
      complete = complete && !found.empty() && found[0].count >= tensor.count;
    }
    for (auto const& [name, file] : set_.files()) {
      if (!used.contains(name)) report.unused.push_back(name);
    }
    if (!report.missing.empty())
      note(skipped.empty() ? " lacks " : " lacks, or is not to give, ", report.missing);
    if (!report.resized.empty()) note(" has another number of rows in ", report.resized);
    if (!report.unused.empty()) note(" has tensors that the program lacks: ", report.unused);
    // A load that finds nothing at all is a mistake in the names.
    if (report.missing.size() > skipped.size() && (!options.allow_missing || used.empty())) {
      refuse(report.notes[0], report.unused.empty() ? "" : ", but has ", some_of(report.unused),
             "; see the options prefix, rename and allow_missing");
    }
    check_bare_codes();
  }

  [[nodiscard]] bool has(TensorSlice const& slice) const { return !sources_[slice.tensor].empty(); }

  void verify(Saturation& saturation) {
    std::vector<float> twin;
    for_each_block([&](TensorSlice const& part, std::span<float const> values) {
      std::span<StoredWeights const> const sources = sources_[part.tensor];
      std::string const& name = sources[0].name;
      saturation.add(part.tensor, values);
      if (!state_.tensors().all()[part.tensor].options.frozen && !all_fit(DType::f32, values)) {
        auto const bad = std::ranges::find_if(
            values, [](float value) { return magnitude_bits(value) >= infinity_bits; });
        refuse_entry(set_.file_of(name), name, "has ", *bad, " at index ",
                     part.offset + (bad - values.begin()), ", as fp32");
      }
      for (StoredWeights const& other : sources.subspan(1)) {
        twin.resize(values.size());
        other.read(part.offset, twin);
        if (std::memcmp(twin.data(), values.data(), values.size_bytes()) != 0)
          differs(other.name, name);
      }
    });
  }

  void load() {
    for_each_block([&](TensorSlice const& part, std::span<float const> values) {
      write_weights(state_, part, values);
    });
  }

 private:
  void note(std::string_view what, std::vector<std::string> const& names) {
    report.notes.push_back(concat(quote(set_.path()), what, some_of(names)));
  }

  [[noreturn]] void differs(std::string const& name, std::string const& twin) const {
    refuse_entry(set_.file_of(name), name, "differs from ", excerpt(twin),
                 ", but the program ties them");
  }

  /// Of the last of a tensor's sources.
  void check_shape(Tensor const& tensor, std::span<StoredWeights const> found, bool allow_resized) {
    StoredWeights const& entry = found.back();
    bool const first = found.size() == 1;
    bool const other = first ? entry.shape != tensor.shape : entry.count != found[0].count;
    bool const resizable = first && differ_only_in_rows(entry.shape, tensor.shape);
    if (other && resizable && allow_resized) {
      report.resized.push_back(tensor.name);
    } else if (other) {
      refuse_entry(set_.file_of(entry.name), entry.name, "has the shape ", to_string(entry.shape),
                   ", but '", tensor.name, "' has ", to_string(tensor.shape), "; see the option",
                   resizable ? "s allow_resized and skip" : " skip");
    }
  }

  /// Some models are cast to fp8 with no scales at all. One with only some has lost the others.
  void check_bare_codes() {
    std::vector<std::string> bare;
    StoredWeights const* scaled = nullptr;
    for (std::vector<StoredWeights> const& found : sources_) {
      for (StoredWeights const& source : found) {
        if (source.is_bare()) bare.push_back(source.name);
        if (!source.scales().empty()) scaled = &source;
      }
    }
    if (bare.empty()) return;
    if (scaled != nullptr) {
      refuse_entry(set_.file_of(bare[0]), bare[0], "has 8 bits and no ",
                   excerpt(bare[0] + "_scale"), ", though ", excerpt(scaled->name),
                   " has its scales");
    }
    note(" has 8-bit matrices with no scales, which are loaded as they are: ", bare);
  }

  void for_each_block(std::function<void(TensorSlice const&, std::span<float const>)> const& take) {
    std::vector<float> values;
    for (TensorSlice const& slice : state_.owned()) {
      if (!has(slice)) continue;
      std::int64_t const stored = sources_[slice.tensor][0].count;
      slice.part(0, std::clamp<std::int64_t>(stored - slice.offset, 0, slice.count))
          .for_each_part([&](TensorSlice const& part) {
            values.resize(static_cast<std::size_t>(part.count));
            sources_[part.tensor][0].read(part.offset, values);
            take(part, values);
          });
    }
  }

  RunState& state_;
  SafetensorsSet set_;
  std::vector<std::vector<StoredWeights>> sources_;  ///< What the file has of each tensor.
};

inline LoadedWeights read_weights(RunState& state, Path const& path,
                                  LoadWeightsOptions const& options) {
  std::unique_ptr<WeightsReader> reader;
  Saturation saturation(state);
  together(state, [&] {
    reader = std::make_unique<WeightsReader>(state, path, options);
    reader->verify(saturation);
  });
  overwrite_together(state, [&] { reader->load(); });
  state.replicate_owned([&](TensorSlice const& slice) { return reader->has(slice); });
  LoadedWeights report = std::move(reader->report);
  state.finish_load(reader->complete);
  report.out_of_range = saturation.total();
  for (OutOfRange const& found : report.out_of_range) report.notes.push_back(to_string(found));
  return report;
}

}  // namespace detail::disk

/// Collective. Sets weights and masters from a safetensors file, a model.safetensors.index.json or
/// a folder with either. Each rank reads only its part. fp8 and fp4 codes are multiplied by their
/// scales. Slots and counters stay as they are.
/// @throws std::invalid_argument for a bad file, a missing tensor or scale, another shape, or a
/// value that is not finite; std::system_error if a file cannot be read. Both leave the run
/// unchanged.
template <Checkpointable Run>
[[nodiscard]] LoadedWeights load_weights(Run& run, std::filesystem::path const& path,
                                         LoadWeightsOptions const& options = {}) {
  return detail::disk::read_weights(*run_state(run), path, options);
}

}  // namespace keel

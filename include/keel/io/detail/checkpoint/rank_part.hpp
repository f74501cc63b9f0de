#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/checkpoint_folder.hpp>
#include <keel/io/detail/checkpoint/describe_run.hpp>
#include <keel/io/detail/checkpoint/shard.hpp>
#include <keel/train/detail/state/slice_values.hpp>

// What each rank writes of a checkpoint, and how those parts are made one.
namespace keel::detail::disk {

/// All that one rank saves, but for the values. It keeps nothing of the run's, so it can be written
/// while the run goes on.
class RankPart {
 public:
  /// `blob` is borrowed.
  RankPart(RunState& state, std::string_view blob)
      : file_(shard_names.name(state.rank(), state.world())),
        leads_model_(state.rank() == 0 || state.ranks_differ()),
        blob_(blob),
        model_(leads_model_ ? describe_model(state) : SavedModel{}),
        slices_(state.owned()) {
    std::vector<Tensor> const& tensors = state.tensors().all();
    for (Tensor const& tensor : tensors) require_utf8(tensor.name);
    std::vector<Array> narrow;  // They go last, so that all are aligned.
    for (std::size_t i = 0; i < slices_.size(); ++i) {
      TensorSlice const& slice = slices_[i];
      Tensor const& tensor = tensors[slice.tensor];
      auto const add = [&](int slot, DType type) {
        (type == DType::f32 ? arrays_ : narrow)
            .push_back({i, slot, type, tensor.name, tensor.options.frozen});
      };
      add(ArrayKey::weights, slice.master.data != nullptr ? DType::f32 : slice.weights.type);
      for (int slot = 0; slot < state.slots_of(slice.tensor); ++slot)
        add(slot, slice.slots[static_cast<std::size_t>(slot)].type);
      if (state.averages(slice.tensor)) add(ArrayKey::average, DType::f32);
    }
    arrays_.insert(arrays_.end(), narrow.begin(), narrow.end());
  }

  [[nodiscard]] std::string const& file() const { return file_; }
  [[nodiscard]] std::vector<TensorSlice> const& slices() const { return slices_; }

  /// Writes the shard, and returns what the manifest needs to know of it. `memory_of(i)` is the
  /// `Memory` with the values of `slices()[i]`.
  template <std::invocable<std::size_t> MemoryOf>
  [[nodiscard]] std::string write(Path const& partial, std::int64_t block_bytes,
                                  MemoryOf const& memory_of) const {
    std::string non_finite;
    std::vector<float> values;
    auto const block = [&](std::size_t index, std::int64_t first, std::int64_t count) {
      auto const size = static_cast<std::size_t>(count);
      if (index == arrays_.size())
        return bytes_of(blob_.substr(static_cast<std::size_t>(first), size));
      Array const& array = arrays_[index];
      TensorSlice const part = slices_[array.slice].part(first, count);
      auto const& memory = memory_of(array.slice);
      values.resize(size);
      array.slot == ArrayKey::weights ? read_precise(memory, part, values)
                                      : read_values(memory, part.state_array(array.slot), values);
      // A frozen tensor may be a mask of infinities.
      if (non_finite.empty() && !array.frozen && !all_fit(DType::f32, values))
        non_finite = array.tensor;
      return encode(array.type, values);
    };
    SavedModel model = model_;
    model.shards.push_back(write_shard(partial / file_, entries(), block_bytes, block));
    Json part = to_json(model);
    part["non_finite"] = non_finite;
    part["blob"] = leads_model_ || !blob_.empty() ? to_hex(hash_of(bytes_of(blob_))) : "";
    part["leads_model"] = leads_model_;
    return to_text(part);
  }

 private:
  struct Array {
    std::size_t slice;
    int slot;
    DType type;
    std::string tensor;
    bool frozen;
  };

  [[nodiscard]] std::vector<Entry> entries() const {
    std::vector<Entry> list;
    for (Array const& array : arrays_) {
      TensorSlice const& slice = slices_[array.slice];
      ArrayKey const key{array.tensor, array.slot, slice.offset};
      list.push_back({key.text(), stored_name(array.type), slice.count});
    }
    if (leads_model_ && !blob_.empty()) list.push_back({blob_key, "U8", blob_.size()});
    return list;
  }

  std::string file_;
  bool leads_model_;
  std::string_view blob_;
  SavedModel model_;
  std::vector<TensorSlice> slices_;
  std::vector<Array> arrays_;
};

/// Adds what each rank's `RankPart::write` returned to a manifest with no model, and gives notes.
inline std::vector<std::string> add_parts(Manifest& manifest, Path const& partial,
                                          std::span<std::string const> parts) {
  std::vector<std::string> notes;
  std::string blob;
  for (std::size_t rank = 0; rank < parts.size(); ++rank) {
    Json const tree = from_text(parts[rank]);
    JsonView const part(tree, partial);
    SavedModel model = model_from(part);
    if (rank == 0 || part["leads_model"].boolean()) {
      manifest.models.push_back(std::move(model));
      blob = part["blob"].text();
    } else {
      manifest.models[0].shards.push_back(model.shards[0]);
    }
    if (std::string const own = part["blob"].text(); !own.empty() && !blob.empty() && own != blob) {
      notes.push_back(concat("rank ", rank, " gave another blob than rank 0, whose blob is saved"));
      blob.clear();
    }
    if (std::string const name = part["non_finite"].text(); !name.empty() && manifest.finite) {
      notes.push_back(
          concat("'", name, "' is not finite, so a resume will pass over this checkpoint"));
      manifest.finite = false;
    }
  }
  return notes;
}

}  // namespace keel::detail::disk

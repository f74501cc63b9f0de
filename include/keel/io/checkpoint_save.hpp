#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/describe_run.hpp>
#include <keel/io/detail/checkpoint/run_folder.hpp>
#include <keel/io/detail/checkpoint/shard.hpp>
#include <keel/train/detail/state/run_values.hpp>

namespace keel {

/// What a save did. The same on every rank.
struct SavedCheckpoint {
  std::filesystem::path path;
  std::int64_t step = 0;                ///< The run's `attempts()`.
  std::vector<std::string> notes = {};  ///< Worth telling the user; usually none.
};

namespace detail::disk {

/// One save. Ranks write their shards into a hidden folder, which rank 0 completes and renames.
class CheckpointWriter {
 public:
  CheckpointWriter(RunState& state, std::string_view blob, Counters counters)
      : state_(state), blob_(blob), manifest_(describe_run(state, std::move(counters))) {}

  SavedCheckpoint save(Path const& folder, std::int64_t keep) {
    RunFolder run_folder(folder, state_.history());
    Path const partial =
        folder / from_first_rank(state_, [&] { return run_folder.begin().filename().string(); });
    try {
      auto const parts = gather(state_, [&] { return to_text(write_part(partial)); });
      Json const done = from_text(from_first_rank(state_, [&] {
        std::vector<std::string> notes = write_manifest(partial, parts);
        Path const path = run_folder.commit(partial, manifest_.step());
        run_folder.prune(manifest_, keep, notes);
        return to_text(Json::array({path.filename().string(), notes}));
      }));
      return {folder / done[0].get<std::string>(), manifest_.step(),
              done[1].get<std::vector<std::string>>()};
    } catch (...) {
      // A full disk gets its space back now, and not at the next save.
      if (state_.rank() == 0) try_discard(partial);
      throw;
    }
  }

 private:
  struct Array {
    TensorSlice slice;
    int slot;
    DType type;
  };

  [[nodiscard]] bool leads_model() const { return state_.rank() == 0 || state_.ranks_differ(); }

  [[nodiscard]] std::vector<Array> own_arrays() const {
    std::vector<Array> arrays;
    std::vector<Array> narrow;  // They go last, so that all are aligned.
    auto const add = [&](Array const& array) {
      (array.type == DType::f32 ? arrays : narrow).push_back(array);
    };
    for (TensorSlice const& slice : state_.owned()) {
      DType const type = slice.master.data != nullptr ? DType::f32 : slice.weights.type;
      add({slice, ArrayKey::weights, type});
      for (int slot = 0; slot < state_.slots_of(slice.tensor); ++slot)
        add({slice, slot, slice.slots[static_cast<std::size_t>(slot)].type});
    }
    arrays.insert(arrays.end(), narrow.begin(), narrow.end());
    return arrays;
  }

  /// Writes this rank's shard, and returns what the manifest needs to know of it.
  Json write_part(Path const& partial) {
    std::vector<Tensor> const& tensors = state_.tensors().all();
    for (Tensor const& tensor : tensors) require_utf8(tensor.name);
    std::vector<Array> const arrays = own_arrays();
    std::vector<Entry> entries;
    for (auto const& [slice, slot, type] : arrays) {
      ArrayKey const key{tensors[slice.tensor].name, slot, slice.offset};
      entries.push_back({key.text(), stored_name(type), slice.count});
    }
    if (leads_model() && !blob_.empty()) entries.push_back({blob_key, "U8", blob_.size()});

    std::string non_finite;
    std::vector<float> values;
    auto const block = [&](std::size_t index, std::int64_t first, std::int64_t count) {
      auto const size = static_cast<std::size_t>(count);
      if (index == arrays.size())
        return bytes_of(blob_.substr(static_cast<std::size_t>(first), size));
      auto const& [slice, slot, type] = arrays[index];
      TensorSlice const part = slice.part(first, count);
      values.resize(size);
      slot == ArrayKey::weights
          ? read_weights(state_, part, values)
          : read_array(state_, part, part.slots[static_cast<std::size_t>(slot)], values);
      // A frozen tensor may be a mask of infinities.
      Tensor const& tensor = tensors[slice.tensor];
      if (non_finite.empty() && !tensor.options.frozen && !all_fit(DType::f32, values))
        non_finite = tensor.name;
      return encode(type, values);
    };
    SavedModel model = leads_model() ? describe_model(state_) : SavedModel{};
    model.shards.push_back(write_shard(partial / shard_names.name(state_.rank(), state_.world()),
                                       std::move(entries), manifest_.block_bytes, block));
    Json part = to_json(model);
    part["non_finite"] = non_finite;
    part["blob"] = leads_model() || !blob_.empty() ? to_hex(hash_of(bytes_of(blob_))) : "";
    return part;
  }

  std::vector<std::string> write_manifest(Path const& partial,
                                          std::vector<std::string> const& parts) {
    std::vector<std::string> notes;
    std::string blob;
    for (std::size_t rank = 0; rank < parts.size(); ++rank) {
      Json const tree = from_text(parts[rank]);
      JsonView const part(tree, partial);
      SavedModel model = model_from(part);
      if (rank == 0 || state_.ranks_differ()) {
        manifest_.models.push_back(std::move(model));
        blob = part["blob"].text();
      } else {
        manifest_.models[0].shards.push_back(model.shards[0]);
      }
      if (std::string const own = part["blob"].text();
          !own.empty() && !blob.empty() && own != blob) {
        notes.push_back(
            concat("rank ", rank, " gave another blob than rank 0, whose blob is saved"));
        blob.clear();
      }
      if (std::string const name = part["non_finite"].text(); !name.empty() && manifest_.finite) {
        notes.push_back(
            concat("'", name, "' is not finite, so a resume will pass over this checkpoint"));
        manifest_.finite = false;
      }
    }
    check_shard_sizes(partial, manifest_);  // The ranks might not share a file system.
    File const file = File::create(partial / manifest_name);
    file.write(0, bytes_of(manifest_text(manifest_)));
    file.sync();
    File::folder(partial).sync();
    return notes;
  }

  RunState& state_;
  std::string_view blob_;
  Manifest manifest_;
};

}  // namespace detail::disk
}  // namespace keel

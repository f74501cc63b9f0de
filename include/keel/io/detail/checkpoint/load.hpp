#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/restore.hpp>

namespace keel::detail::disk {

/// Finds this rank's part of a checkpoint, whatever layout saved it, and reads that twice: once to
/// verify it, and once into the run.
class CheckpointReader {
 public:
  std::string blob;

  CheckpointReader(RunState& state, Path path, Match const& match, std::int64_t block_bytes)
      : state_(state), path_(std::move(path)), match_(match) {
    for (TensorSlice const& slice : match_.slices) {
      wanted_[match.sources[slice.tensor].saved->names[0]].push_back(&slice);
      lacking_ += slice.count * (1 + match_.saved_slots(slice.tensor));
    }
    // Under the layout that saved it, the first shard tried is the only one with any of this part.
    std::int64_t const shards = std::ssize(match.model->shards);
    std::int64_t const start = state.rank() * shards / state.world();
    for (std::int64_t i = 0; i < shards; ++i) {
      std::int64_t const number = (start + i) % shards;
      bool const own_to_check =
          number < (state.rank() + 1) * shards / state.world() && number >= start;
      if (lacking_ > 0 || own_to_check || number == 0)
        search(match.model->shards[static_cast<std::size_t>(number)], block_bytes, number == 0);
    }
    check_coverage();
  }

  void verify() const {
    for_each_block([](Transfer const&, TensorSlice const&, std::byte const*) {});
  }

  void load(Restorer& restorer) const {
    restorer.clear_slots();
    std::vector<float> values;
    for_each_block([&](Transfer const& transfer, TensorSlice const& part, std::byte const* bytes) {
      values.resize(static_cast<std::size_t>(part.count));
      decode(transfer.from.dtype, bytes, std::span(values));
      restorer.write(part, transfer.slot, values);
    });
  }

 private:
  /// Where an entry and a slice overlap.
  struct Transfer {
    CheckedEntry from;
    std::int64_t first;  ///< In the entry.
    TensorSlice to;
    int slot;
  };

  struct Visit {
    SavedShard const* shard;
    std::vector<Transfer> transfers;
  };

  void search(SavedShard const& shard, std::int64_t block_bytes, bool has_blob) {
    Visit visit{&shard, {}};
    for (CheckedEntry const& entry :
         read_shard_head(open_shard(path_, shard), shard, block_bytes)) {
      if (has_blob && entry.name == blob_key) read_blob(shard, entry);
      auto const key = ArrayKey::from(entry.name);
      auto const found = key ? wanted_.find(key->tensor) : wanted_.end();
      if (!key || found == wanted_.end()) continue;
      require_floats(path_ / shard.file, entry.name, entry.dtype);
      for (TensorSlice const* const slice : found->second) {
        std::int64_t const begin = (std::max)(key->offset, slice->offset);
        std::int64_t const end =
            (std::min)(key->offset + entry.count, slice->offset + slice->count);
        if (begin >= end || key->slot >= match_.saved_slots(slice->tensor)) continue;
        visit.transfers.push_back({entry, begin - key->offset,
                                   slice->part(begin - slice->offset, end - begin), key->slot});
        lacking_ -= end - begin;
      }
    }
    if (!visit.transfers.empty()) visits_.push_back(std::move(visit));
  }

  void read_blob(SavedShard const& shard, CheckedEntry const& entry) {
    BlockReader(open_shard(path_, shard)).read(entry, 0, entry.bytes, [&](auto bytes) {
      blob.append(reinterpret_cast<char const*>(bytes.data()), bytes.size());
    });
  }

  /// Each element that this rank holds comes from exactly one entry.
  void check_coverage() const {
    // Over each array, slices count down and transfers up, so all must cancel.
    std::map<std::tuple<std::size_t, int, std::int64_t>, int> edges;
    auto const add = [&](TensorSlice const& slice, int slot, int sign) {
      edges[{slice.tensor, slot, slice.offset}] += sign;
      edges[{slice.tensor, slot, slice.offset + slice.count}] -= sign;
    };
    for (TensorSlice const& slice : match_.slices) {
      for (int slot = ArrayKey::weights; slot < match_.saved_slots(slice.tensor); ++slot)
        add(slice, slot, -1);
    }
    for (Visit const& visit : visits_) {
      for (Transfer const& transfer : visit.transfers) add(transfer.to, transfer.slot, 1);
    }
    for (auto const& [edge, excess] : edges) {
      if (excess == 0) continue;
      auto const [tensor, slot, offset] = edge;
      refuse(excess < 0 ? "no shard has " : "more than one entry has ",
             excerpt(ArrayKey{state_.tensors().all()[tensor].name, slot, offset}.text()));
    }
  }

  void for_each_block(std::function<void(Transfer const&, TensorSlice const&,
                                         std::byte const*)> const& take) const {
    for (Visit const& visit : visits_) {
      BlockReader reader(open_shard(path_, *visit.shard));
      for (Transfer const& transfer : visit.transfers) {
        std::int64_t const size = stored_bits(transfer.from.dtype) / 8;
        std::int64_t done = 0;
        reader.read(
            transfer.from, transfer.first * size, (transfer.first + transfer.to.count) * size,
            [&](std::span<std::byte const> bytes) {
              take(transfer, transfer.to.part(done, std::ssize(bytes) / size), bytes.data());
              done += std::ssize(bytes) / size;
            });
      }
    }
  }

  RunState& state_;
  Path path_;
  Match const& match_;
  std::map<std::string_view, std::vector<TensorSlice const*>> wanted_;
  std::int64_t lacking_ = 0;
  std::vector<Visit> visits_;
};

}  // namespace keel::detail::disk

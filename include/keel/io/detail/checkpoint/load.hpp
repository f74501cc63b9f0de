#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/restore.hpp>
#include <keel/io/detail/checkpoint/staged_ranges.hpp>

namespace keel::detail::disk {

/// Finds this rank's part of a checkpoint, whatever layout saved it, verifies it and loads it.
class CheckpointReader {
 public:
  std::string blob;

  CheckpointReader(RunState& state, Path path, Match const& match, std::int64_t block_bytes)
      : state_(state), path_(std::move(path)), match_(match), staged_(path_) {
    for (TensorSlice const& slice : match_.slices) {
      wanted_[match.sources[slice.tensor].saved->names[0]].push_back(&slice);
      match_.for_each_loaded(slice.tensor, [&](int /*slot*/) { lacking_ += slice.count; });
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
    for (Visit& visit : visits_) {
      for (Transfer& transfer : visit.transfers)
        transfer.range = staged_.add(*visit.shard, transfer.from, transfer.begin(), transfer.end());
    }
    staging_bytes_ = staged_.lay_out();
  }

  [[nodiscard]] std::int64_t staging_bytes() const { return staging_bytes_; }

  /// `staging` is empty, or has `staging_bytes()`.
  void verify(Staging staging) { staged_.verify(std::move(staging)); }

  void load(Restorer& restorer, int threads) const {
    restorer.clear_slots();
    std::vector<std::vector<Transfer const*>> const tasks = make_tasks();
    // A device is written only from the caller's thread, whose current one it is.
    bool const on_host = std::ranges::all_of(
        match_.slices, [&](TensorSlice const& slice) { return state_.is_on_host(slice); });
    in_parallel(tasks.size(), on_host ? threads : 1, [&](std::size_t task) {
      StagedRanges::Reader reader(staged_);
      std::vector<float> scratch;
      for (Transfer const* const transfer : tasks[task]) {
        std::int64_t done = 0;
        reader.read(transfer->range, [&](std::span<std::byte const> bytes) {
          std::int64_t const count = std::ssize(bytes) / transfer->element_bytes();
          restorer.write(transfer->to.part(done, count), transfer->slot,
                         floats_of(transfer->from, bytes.data(), count, scratch));
          done += count;
        });
      }
    });
  }

 private:
  /// Where an entry and a slice overlap.
  struct Transfer {
    CheckedEntry from;
    std::int64_t first;  ///< In the entry.
    TensorSlice to;
    int slot;
    std::size_t range = 0;  ///< Among the staged ones.

    [[nodiscard]] std::int64_t element_bytes() const { return stored_bits(from.dtype) / 8; }
    [[nodiscard]] std::int64_t begin() const { return first * element_bytes(); }
    [[nodiscard]] std::int64_t end() const { return (first + to.count) * element_bytes(); }
  };

  struct Visit {
    SavedShard const* shard;
    std::vector<Transfer> transfers;
  };

  void search(SavedShard const& shard, std::int64_t block_bytes, bool has_blob) {
    Visit visit{&shard, {}};
    File const file = open_shard(path_, shard);
    for (CheckedEntry const& entry : read_shard_head(file, shard, block_bytes)) {
      if (has_blob && entry.name == blob_key) read_blob(file, entry);
      auto const key = ArrayKey::from(entry.name);
      auto const found = key ? wanted_.find(key->tensor) : wanted_.end();
      if (!key || found == wanted_.end()) continue;
      require_floats(path_ / shard.file, entry.name, entry.dtype);
      for (TensorSlice const* const slice : found->second) {
        std::int64_t const begin = (std::max)(key->offset, slice->offset);
        std::int64_t const end =
            (std::min)(key->offset + entry.count, slice->offset + slice->count);
        if (begin >= end || !match_.loads(slice->tensor, key->slot)) continue;
        visit.transfers.push_back({entry, begin - key->offset,
                                   slice->part(begin - slice->offset, end - begin), key->slot});
        lacking_ -= end - begin;
      }
    }
    if (!visit.transfers.empty()) visits_.push_back(std::move(visit));
  }

  void read_blob(File const& file, CheckedEntry const& entry) {
    BlockReader(file).read(entry, 0, entry.bytes, [&](auto bytes) {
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
    for (TensorSlice const& slice : match_.slices)
      match_.for_each_loaded(slice.tensor, [&](int slot) { add(slice, slot, -1); });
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

  /// Whole tensors, so that the arrays of each are written in order, and no 8-bit block by two
  /// threads. Small ones go together, as a task may have to allocate a block.
  [[nodiscard]] std::vector<std::vector<Transfer const*>> make_tasks() const {
    constexpr std::int64_t task_bytes = 1 << 22;
    std::vector<std::vector<Transfer const*>> tensors(match_.sources.size());
    for (Visit const& visit : visits_) {
      for (Transfer const& transfer : visit.transfers)
        tensors[transfer.to.tensor].push_back(&transfer);
    }
    std::vector<std::vector<Transfer const*>> tasks(1);
    std::int64_t bytes = 0;
    for (auto const& transfers : tensors) {
      if (bytes >= task_bytes) tasks.emplace_back();
      if (tasks.back().empty()) bytes = 0;
      for (Transfer const* const transfer : transfers) {
        tasks.back().push_back(transfer);
        bytes += transfer->end() - transfer->begin();
      }
    }
    return tasks;
  }

  /// Lies in `scratch`, unless the bytes serve as they are.
  static std::span<float const> floats_of(Entry const& entry, std::byte const* bytes,
                                          std::int64_t count, std::vector<float>& scratch) {
    auto const size = static_cast<std::size_t>(count);
    if (entry.dtype == "F32" && reinterpret_cast<std::uintptr_t>(bytes) % alignof(float) == 0)
      return {reinterpret_cast<float const*>(bytes), size};
    scratch.resize(size);
    decode(entry.dtype, bytes, std::span(scratch));
    return scratch;
  }

  RunState& state_;
  Path path_;
  Match const& match_;
  std::map<std::string_view, std::vector<TensorSlice const*>> wanted_;
  std::int64_t lacking_ = 0;
  std::vector<Visit> visits_;
  StagedRanges staged_;
  std::int64_t staging_bytes_ = 0;
};

}  // namespace keel::detail::disk

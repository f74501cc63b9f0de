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
#include <keel/io/detail/checkpoint/staged_ranges.hpp>

namespace keel::detail::disk {

/// Finds this rank's part of a checkpoint, whatever layout saved it. It verifies that part as it
/// reads it into staging memory, or with none reads it twice: to verify it, and into the run.
class CheckpointReader {
 public:
  std::string blob;

  CheckpointReader(RunState& state, Path path, Match const& match, std::int64_t block_bytes)
      : state_(state), path_(std::move(path)), match_(match) {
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
  }

  [[nodiscard]] std::int64_t staging_bytes() const { return staged_.bytes(); }

  /// `staging` is empty, or has `staging_bytes()`.
  void verify(Staging staging) {
    if (staging.size() > 0) return staged_.fill(path_, std::move(staging));
    for_each_block([](Transfer const&, TensorSlice const&, std::byte const*) {});
  }

  void load(Restorer& restorer, int threads) const {
    restorer.clear_slots();
    if (!staged_.filled()) {
      std::vector<float> scratch;
      return for_each_block(writer(restorer, scratch));
    }
    // A tensor is one task, so its arrays are written in order, and no 8-bit block by two threads.
    std::vector<std::vector<Transfer const*>> tasks(match_.sources.size());
    bool on_host = true;
    for (Visit const& visit : visits_) {
      for (Transfer const& transfer : visit.transfers) {
        tasks[transfer.to.tensor].push_back(&transfer);
        on_host = on_host && state_.is_on_host(transfer.to);
      }
    }
    // A device is written only from the caller's thread, whose current one it is.
    bool const shared = on_host && staged_.bytes() >= 1 << 20;
    in_parallel(tasks.size(), shared ? threads : 1, [&](std::size_t task) {
      std::vector<float> scratch;
      Take const write = writer(restorer, scratch);
      for (Transfer const* const transfer : tasks[task])
        staged_.read(transfer->range, in_parts(*transfer, write));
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

  /// Takes the stored bytes of a part of a transfer's slice.
  using Take = std::function<void(Transfer const&, TensorSlice const&, std::byte const*)>;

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
        if (begin >= end || !match_.loads(slice->tensor, key->slot)) continue;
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

  static Take writer(Restorer& restorer, std::vector<float>& scratch) {
    return [&](Transfer const& transfer, TensorSlice const& part, std::byte const* bytes) {
      auto const count = static_cast<std::size_t>(part.count);
      if (transfer.from.dtype == "F32" &&
          reinterpret_cast<std::uintptr_t>(bytes) % alignof(float) == 0)
        return restorer.write(part, transfer.slot, {reinterpret_cast<float const*>(bytes), count});
      scratch.resize(count);
      decode(transfer.from.dtype, bytes, std::span(scratch));
      restorer.write(part, transfer.slot, scratch);
    };
  }

  /// Follows a transfer's bytes as they come, in order.
  static std::function<void(std::span<std::byte const>)> in_parts(Transfer const& transfer,
                                                                  Take const& take) {
    return [&, done = std::int64_t{0}](std::span<std::byte const> bytes) mutable {
      std::int64_t const count = std::ssize(bytes) / transfer.element_bytes();
      take(transfer, transfer.to.part(done, count), bytes.data());
      done += count;
    };
  }

  void for_each_block(Take const& take) const {
    for (Visit const& visit : visits_) {
      BlockReader reader(open_shard(path_, *visit.shard));
      for (Transfer const& transfer : visit.transfers)
        reader.read(transfer.from, transfer.begin(), transfer.end(), in_parts(transfer, take));
    }
  }

  RunState& state_;
  Path path_;
  Match const& match_;
  std::map<std::string_view, std::vector<TensorSlice const*>> wanted_;
  std::int64_t lacking_ = 0;
  std::vector<Visit> visits_;
  StagedRanges staged_;
};

}  // namespace keel::detail::disk

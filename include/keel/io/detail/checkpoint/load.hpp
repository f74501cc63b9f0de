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

#include <keel/io/detail/checkpoint/in_parallel.hpp>
#include <keel/io/detail/checkpoint/restore.hpp>
#include <keel/io/detail/checkpoint/staging.hpp>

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
  }

  [[nodiscard]] std::int64_t staging_bytes() const { return staging_bytes_; }

  /// `staging` is empty, or has `staging_bytes()`.
  void verify(Staging staging, int threads) {
    staging_ = std::move(staging);
    // A thread takes as long to start as a few blocks to read.
    threads_ = static_cast<int>(std::clamp<std::int64_t>(staging_bytes_ >> 20, 1, threads));
    if (staging_.size() == 0)
      return for_each_block([](Transfer const&, TensorSlice const&, std::byte const*) {});
    for (Visit const& visit : visits_) stage(visit);
  }

  void load(Restorer& restorer) const {
    restorer.clear_slots();
    std::vector<float> scratch;
    if (staging_.size() == 0) {
      return for_each_block(
          [&](Transfer const& transfer, TensorSlice const& part, std::byte const* bytes) {
            restorer.write(part, transfer.slot, transfer.floats(bytes, part.count, scratch));
          });
    }
    // A tensor is one task, so its arrays are written in order, and no 8-bit block by two threads.
    std::vector<std::vector<Transfer const*>> tasks(match_.sources.size());
    bool on_host = true;
    for (Visit const& visit : visits_) {
      for (Transfer const& transfer : visit.transfers) {
        tasks[transfer.to.tensor].push_back(&transfer);
        on_host = on_host && transfer.to.on_host;
      }
    }
    // A device is written only from the caller's thread, whose current one it is.
    in_parallel(tasks.size(), on_host ? threads_ : 1, [&](std::size_t task) {
      for (Transfer const* const transfer : tasks[task]) unstage(*transfer, restorer);
    });
  }

 private:
  /// Where an entry and a slice overlap.
  struct Transfer {
    CheckedEntry from;
    std::int64_t first;  ///< In the entry.
    TensorSlice to;
    int slot;
    std::int64_t staged_at = 0;  ///< Where `blocks()` lie in the staging memory.

    [[nodiscard]] std::int64_t element_bytes() const { return stored_bits(from.dtype) / 8; }

    /// The range of the entry's bytes that are needed to verify it.
    [[nodiscard]] std::pair<std::int64_t, std::int64_t> blocks() const {
      std::int64_t const block = from.block_bytes;
      return {
          first * element_bytes() / block * block,
          (std::min)(ceil_div((first + to.count) * element_bytes(), block) * block, from.bytes)};
    }

    [[nodiscard]] std::span<float const> floats(std::byte const* bytes, std::int64_t count,
                                                std::vector<float>& scratch) const {
      auto const size = static_cast<std::size_t>(count);
      if (from.dtype == "F32") return {reinterpret_cast<float const*>(bytes), size};
      scratch.resize(size);
      decode(from.dtype, bytes, std::span(scratch));
      return scratch;
    }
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
        if (begin >= end || !match_.loads(slice->tensor, key->slot)) continue;
        visit.transfers.push_back({entry, begin - key->offset,
                                   slice->part(begin - slice->offset, end - begin), key->slot,
                                   staging_bytes_});
        auto const [start, stop] = visit.transfers.back().blocks();
        constexpr std::int64_t cache_line = 64;
        staging_bytes_ += ceil_div(stop - start, cache_line) * cache_line;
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

  /// Each thread reads a stretch of its own from end to end, so that the system reads ahead of it.
  void stage(Visit const& visit) const {
    std::vector<std::pair<Transfer const*, std::int64_t>> blocks;
    for (Transfer const& transfer : visit.transfers) {
      for (auto [at, stop] = transfer.blocks(); at < stop; at += transfer.from.block_bytes)
        blocks.emplace_back(&transfer, at);
    }
    auto const stretches = static_cast<std::size_t>(threads_);
    in_parallel(stretches, threads_, [&](std::size_t stretch) {
      File const file = open_shard(path_, *visit.shard);
      std::size_t const end = blocks.size() * (stretch + 1) / stretches;
      for (std::size_t i = blocks.size() * stretch / stretches; i < end; ++i) {
        auto const [transfer, at] = blocks[i];
        read_block(file, transfer->from, at, staged(*transfer, at));
      }
    });
  }

  void unstage(Transfer const& transfer, Restorer& restorer) const {
    std::vector<float> scratch;
    transfer.to.for_each_part([&](TensorSlice const& part) {
      std::int64_t const first = transfer.first + part.offset - transfer.to.offset;
      std::byte const* const bytes = staged(transfer, first * transfer.element_bytes());
      restorer.write(part, transfer.slot, transfer.floats(bytes, part.count, scratch));
    });
  }

  [[nodiscard]] std::byte* staged(Transfer const& transfer, std::int64_t byte_of_entry) const {
    return staging_.data() + transfer.staged_at + (byte_of_entry - transfer.blocks().first);
  }

  void for_each_block(std::function<void(Transfer const&, TensorSlice const&,
                                         std::byte const*)> const& take) const {
    for (Visit const& visit : visits_) {
      BlockReader reader(open_shard(path_, *visit.shard));
      for (Transfer const& transfer : visit.transfers) {
        std::int64_t const size = transfer.element_bytes();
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
  std::int64_t staging_bytes_ = 0;
  Staging staging_;
  int threads_ = 1;
};

}  // namespace keel::detail::disk

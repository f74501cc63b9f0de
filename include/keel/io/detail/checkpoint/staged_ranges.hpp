#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/in_parallel.hpp>
#include <keel/io/detail/checkpoint/shard.hpp>
#include <keel/io/detail/checkpoint/staging.hpp>
#include <keel/io/detail/file/direct_file.hpp>

namespace keel::detail::disk {

/// Ranges of shards' entries, read once into host memory and verified there.
class StagedRanges {
 public:
  /// Plans for bytes [begin, end) of an entry, and returns the range's number. It borrows `shard`
  /// and `entry`.
  std::size_t add(SavedShard const& shard, CheckedEntry const& entry, std::int64_t begin,
                  std::int64_t end) {
    ranges_.push_back({begin, end, pieces_.size()});
    std::int64_t const block = entry.block_bytes;
    std::int64_t const length = ceil_div(piece_bytes, block) * block;
    std::int64_t const stop = (std::min)(ceil_div(end, block) * block, entry.bytes);
    for (std::int64_t at = begin / block * block; at < stop; at += length) {
      Piece piece{&shard, &entry, at, (std::min)(at + length, stop), bytes_};
      // A large one lies as it does in the file's pages, and shares none with another.
      if (piece.is_large()) piece.place = DirectFile::aligned(bytes_) + piece.lead();
      bytes_ = piece.place + piece.size();
      bytes_ = piece.is_large() ? DirectFile::aligned(bytes_) : ceil_div(bytes_, word) * word;
      pieces_.push_back(piece);
    }
    return ranges_.size() - 1;
  }

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] bool filled() const { return staging_.size() > 0; }

  /// Each reader goes through a stretch of its own, so that the system can read ahead of it.
  /// @pre `staging` has `bytes()`.
  void fill(Path const& checkpoint, Staging staging) {
    staging_ = std::move(staging);
    auto const readers = std::clamp<std::int64_t>(bytes_ / piece_bytes, 1, most_readers);
    auto const start_of = [&](std::size_t reader) {
      auto const share = ceil_div(bytes_, readers) * static_cast<std::int64_t>(reader);
      return std::ranges::lower_bound(pieces_, share, {}, &Piece::place);
    };
    in_parallel(static_cast<std::size_t>(readers), most_readers, [&](std::size_t reader) {
      for (auto at = start_of(reader), end = start_of(reader + 1); at != end;) {
        SavedShard const* const shard = at->shard;
        File const file = open_shard(checkpoint, *shard);
        DirectFile const direct(file.path());
        for (; at != end && at->shard == shard; ++at) fetch(file, direct, *at);
      }
    });
  }

  /// Passes a range to `take`, in parts of a block at most.
  void read(std::size_t number, std::function<void(std::span<std::byte const>)> const& take) const {
    for (auto [at, end, index] = ranges_[number]; at < end;) {
      Piece const& piece = pieces_[index];
      std::int64_t const block = piece.entry->block_bytes;
      std::int64_t const next = (std::min)((at / block + 1) * block, end);
      take({address(piece, at), address(piece, next)});
      at = next;
      if (at == piece.end) ++index;
    }
  }

 private:
  // Readers mostly wait, and a disk is only busy with several long requests before it.
  static constexpr int most_readers = 8;
  static constexpr std::int64_t piece_bytes = 1 << 21;
  static constexpr std::int64_t word = 8;

  struct Range {
    std::int64_t begin;
    std::int64_t end;
    std::size_t first_piece;
  };

  /// Whole blocks of an entry, which are read at once.
  struct Piece {
    SavedShard const* shard;
    CheckedEntry const* entry;
    std::int64_t begin;
    std::int64_t end;
    std::int64_t place;  ///< In the staging memory.

    [[nodiscard]] std::int64_t size() const { return end - begin; }
    [[nodiscard]] std::int64_t position() const { return entry->position + begin; }
    [[nodiscard]] std::int64_t lead() const { return position() % DirectFile::alignment; }
    [[nodiscard]] bool is_large() const { return size() >= piece_bytes / 4; }
  };

  [[nodiscard]] std::byte* address(Piece const& piece, std::int64_t byte_of_entry) const {
    return staging_.data() + piece.place + (byte_of_entry - piece.begin);
  }

  void fetch(File const& file, DirectFile const& direct, Piece const& piece) const {
    CheckedEntry const& entry = *piece.entry;
    std::int64_t const lead = piece.lead();
    bool const here =
        piece.is_large() && direct.try_read(piece.position() - lead, lead + piece.size(),
                                            address(piece, piece.begin) - lead);
    for (std::int64_t at = piece.begin; at < piece.end; at += entry.block_bytes) {
      std::span const block(address(piece, at), entry.size_of_block(at));
      if (!here) file.read(entry.position + at, block);
      check_block(file, entry, at, block);
    }
  }

  std::vector<Range> ranges_;
  std::vector<Piece> pieces_;
  std::int64_t bytes_ = 0;
  Staging staging_;
};

}  // namespace keel::detail::disk

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/in_parallel.hpp>
#include <keel/io/detail/checkpoint/shard.hpp>
#include <keel/io/detail/checkpoint/staging.hpp>
#include <keel/io/detail/file/direct_file.hpp>

namespace keel::detail::disk {

/// Ranges of shards' entries, to be verified first and read afterwards. Those that are staged in
/// host memory in between are read from their files once, and the others twice.
class StagedRanges {
 public:
  using Take = std::function<void(std::span<std::byte const>)>;

  explicit StagedRanges(Path checkpoint) : checkpoint_(std::move(checkpoint)) {}

  /// Plans for bytes [begin, end) of an entry, and returns the range's number. It borrows `shard`
  /// and `entry`.
  std::size_t add(SavedShard const& shard, CheckedEntry const& entry, std::int64_t begin,
                  std::int64_t end) {
    if (held_.size() < most_held && !held_.contains(&shard)) held_.emplace(&shard, open(shard));
    ranges_.push_back({begin, end, pieces_.size()});
    std::int64_t const block = entry.block_bytes;
    std::int64_t const length = ceil_div(piece_bytes, block) * block;
    std::int64_t const stop = (std::min)(ceil_div(end, block) * block, entry.bytes);
    for (std::int64_t at = begin / block * block; at < stop; at += length) {
      pieces_.push_back({&shard, &entry, at, (std::min)(at + length, stop), total_});
      total_ += pieces_.back().size();
    }
    return ranges_.size() - 1;
  }

  /// Follows the last `add`, and returns the staging memory that it wants. Long pieces that the
  /// page cache holds stay there, since new memory costs more to touch than they do to read again.
  [[nodiscard]] std::int64_t lay_out() {
    std::int64_t bytes = 0;
    for_each_shard(pieces_, [&](SavedShard const& shard, std::span<Piece> pieces) {
      DirectFile const file(checkpoint_ / shard.file);
      for (Piece& piece : pieces) {
        if (piece.is_large() && file.is_cached(piece.position() + piece.size() / 2)) continue;
        // A large one lies as it does in the file's pages, and shares none with another.
        piece.place = piece.is_large() ? DirectFile::aligned(bytes) + piece.lead() : bytes;
        bytes = piece.place + piece.size();
        bytes = piece.is_large() ? DirectFile::aligned(bytes) : ceil_div(bytes, word) * word;
      }
    });
    return bytes;
  }

  /// Each reader goes through a stretch of its own, so that the system can read ahead of it.
  /// @pre `staging` is empty, or as `lay_out` asked.
  void verify(Staging staging) {
    staging_ = std::move(staging);
    auto const readers = std::clamp<std::int64_t>(total_ / piece_bytes, 1, most_readers);
    auto const start_of = [&](std::size_t reader) {
      auto const share = ceil_div(total_, readers) * static_cast<std::int64_t>(reader);
      return std::ranges::lower_bound(pieces_, share, {}, &Piece::before);
    };
    in_parallel(static_cast<std::size_t>(readers), most_readers, [&](std::size_t reader) {
      for_each_shard({start_of(reader), start_of(reader + 1)},
                     [&](SavedShard const& shard, std::span<Piece> some) { verify(shard, some); });
    });
  }

  /// One thread's way through the ranges.
  class Reader {
   public:
    explicit Reader(StagedRanges const& ranges) : all_(ranges) {}

    /// Passes a range to `take`, in parts of a block at most.
    void read(std::size_t number, Take const& take) {
      for (auto [at, end, index] = all_.ranges_[number]; at < end;) {
        Piece const& piece = all_.pieces_[index];
        std::int64_t const block = piece.entry->block_bytes;
        std::int64_t const next = (std::min)((at / block + 1) * block, end);
        all_.is_staged(piece) ? take({all_.address(piece, at), all_.address(piece, next)})
                              : blocks_of(*piece.shard).read(*piece.entry, at, next, take);
        at = next;
        if (at == piece.end) ++index;
      }
    }

   private:
    BlockReader& blocks_of(SavedShard const& shard) {
      if (std::exchange(open_, &shard) == &shard && blocks_) return *blocks_;
      file_ = all_.open(shard);
      return blocks_.emplace(*file_);
    }

    StagedRanges const& all_;
    SavedShard const* open_ = nullptr;
    std::shared_ptr<File const> file_;
    std::optional<BlockReader> blocks_;
  };

 private:
  // Readers mostly wait, and a disk is only busy with several long requests before it.
  static constexpr int most_readers = 8;
  static constexpr std::size_t most_held = 64;  // A process may often open only 1,024 files.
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
    std::int64_t before;      ///< The bytes of all earlier pieces.
    std::int64_t place = -1;  ///< In the staging memory, if it has one.

    [[nodiscard]] std::int64_t size() const { return end - begin; }
    [[nodiscard]] std::int64_t position() const { return entry->position + begin; }
    [[nodiscard]] std::int64_t lead() const { return position() % DirectFile::alignment; }
    [[nodiscard]] bool is_large() const { return size() >= piece_bytes / 4; }
  };

  static void for_each_shard(
      std::span<Piece> pieces,
      std::function<void(SavedShard const&, std::span<Piece>)> const& visit) {
    for (auto at = pieces.begin(); at != pieces.end();) {
      auto const end = std::find_if(at, pieces.end(),
                                    [&](Piece const& next) { return next.shard != at->shard; });
      visit(*at->shard, {at, end});
      at = end;
    }
  }

  [[nodiscard]] std::shared_ptr<File const> open(SavedShard const& shard) const {
    auto const held = held_.find(&shard);
    if (held != held_.end()) return held->second;
    return std::make_shared<File const>(open_shard(checkpoint_, shard));
  }

  [[nodiscard]] bool is_staged(Piece const& piece) const {
    return piece.place >= 0 && staging_.size() > 0;
  }

  [[nodiscard]] std::byte* address(Piece const& piece, std::int64_t byte_of_entry) const {
    return staging_.data() + piece.place + (byte_of_entry - piece.begin);
  }

  void verify(SavedShard const& shard, std::span<Piece const> pieces) const {
    std::shared_ptr<File const> const file = open(shard);
    BlockReader blocks(*file);
    DirectFile const direct(file->path());
    for (Piece const& piece : pieces) {
      is_staged(piece) ? fetch(*file, direct, piece)
                       : blocks.read(*piece.entry, piece.begin, piece.end, [](auto /*bytes*/) {});
    }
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

  Path checkpoint_;
  /// An open file can still be read after another run has pruned it.
  std::map<SavedShard const*, std::shared_ptr<File const>> held_;
  std::vector<Range> ranges_;
  std::vector<Piece> pieces_;
  std::int64_t total_ = 0;
  Staging staging_;
};

}  // namespace keel::detail::disk

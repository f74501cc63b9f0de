#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/checkpoint/manifest.hpp>
#include <keel/io/detail/safetensors/layout.hpp>
#include <keel/math/detail/step/state_format.hpp>

// One rank's file. Its first entry has a checksum for each block of the others, so that a reader
// can verify the part that it needs without reading the rest.
namespace keel::detail::disk {

inline constexpr char const* checksums_key = "checksums";
inline constexpr char const* blob_key = "blob";

/// Which elements an entry holds.
struct ArrayKey {
  static constexpr int average = StateField::average;
  static constexpr int weights = -1;

  std::string_view tensor;
  int slot = weights;
  std::int64_t offset = 0;

  [[nodiscard]] std::string field() const {
    if (slot == average) return "average";
    return slot == weights ? "weights" : concat("slot", slot);
  }
  [[nodiscard]] std::string text() const { return concat(tensor, "/", field(), "@", offset); }

  /// Reads from the right, because a tensor's name may hold anything.
  static std::optional<ArrayKey> from(std::string_view text) {
    std::size_t const slash = text.rfind('/');
    std::size_t const at = text.rfind('@');
    if (slash == std::string_view::npos || at == std::string_view::npos) return {};
    ArrayKey key{text.substr(0, slash)};
    char const* const end = text.data() + text.size();
    if (text.substr(slash).starts_with("/average")) key.slot = average;
    if (text.substr(slash).starts_with("/slot"))
      std::from_chars(text.data() + slash + 5, end, key.slot);
    std::from_chars(text.data() + at + 1, end, key.offset);
    bool const sane = key.slot >= average && key.offset >= 0 && key.offset <= max_elements;
    return sane && key.text() == text ? std::optional(key) : std::nullopt;
  }
};

/// Gives `count` elements of entry number `index`, from `first`, as they are to be stored.
using BlockSource = std::function<std::span<std::byte const>(std::size_t index, std::int64_t first,
                                                             std::int64_t count)>;

/// Writes one-dimensional entries a block at a time, and flushes them to the disk.
inline SavedShard write_shard(Path const& path, std::vector<Entry> entries,
                              std::int64_t block_bytes, BlockSource const& source) {
  auto const block_of = [&](Entry const& entry) {
    return block_bytes * 8 / stored_bits(entry.dtype);
  };
  std::int64_t blocks = 0;
  for (Entry const& entry : entries) blocks += ceil_div(entry.shape.dims[0], block_of(entry));
  entries.insert(entries.begin(), Entry{checksums_key, "U64", blocks});
  std::string head = lay_out(entries);

  File const file = File::create(path);
  for (std::size_t i = 1; i < entries.size(); ++i) {
    Entry const& entry = entries[i];
    std::int64_t const block = block_of(entry);
    for (std::int64_t first = 0; first < entry.count; first += block) {
      auto const bytes = source(i - 1, first, (std::min)(block, entry.count - first));
      std::uint64_t const hash = hash_of(bytes);
      head.append(reinterpret_cast<char const*>(&hash), sizeof hash);
      file.write(entry.position + first / block * block_bytes, bytes);
    }
  }
  file.write(0, bytes_of(head));
  file.sync();
  return {path.filename().string(), entries.back().position + entries.back().bytes,
          std::ssize(head), to_hex(hash_of(bytes_of(head)))};
}

/// An entry with the checksums of its blocks.
struct CheckedEntry : Entry {
  std::int64_t block_bytes = 0;
  std::vector<std::uint64_t> checksums;

  [[nodiscard]] std::size_t size_of_block(std::int64_t start) const {
    return static_cast<std::size_t>((std::min)(block_bytes, bytes - start));
  }
};

/// Verifies a shard's head, and lists its entries in the order of their data.
inline std::vector<CheckedEntry> read_shard_head(File const& file, SavedShard const& shard,
                                                 std::int64_t block_bytes) {
  // The longest header, and checksums for 2 TB in blocks of the usual size.
  constexpr std::int64_t most = max_header_bytes + (1 << 26);
  if (shard.head_bytes > most)
    refuse(quote(file.path()), " has a head of ", shard.head_bytes, " bytes; the limit is ", most);
  std::string const head = file.text(0, shard.head_bytes);
  if (to_hex(hash_of(bytes_of(head))) != shard.checksum) {
    refuse(quote(file.path()),
           " does not match the manifest's checksum: it has changed, or is from another save");
  }
  Layout layout(file);
  Entry const* const table = layout.find(checksums_key);
  if (table == nullptr || table->position + table->bytes != shard.head_bytes)
    refuse(quote(file.path()), " has no checksums that end at byte ", shard.head_bytes);
  auto rest = bytes_of(head).last(static_cast<std::size_t>(table->bytes));

  std::ranges::sort(layout.entries, {}, &Entry::position);
  std::vector<CheckedEntry> entries;
  for (Entry& entry : layout.entries) {
    if (entry.name == checksums_key || entry.bytes == 0) continue;
    auto const blocks = static_cast<std::size_t>(ceil_div(entry.bytes, block_bytes));
    if (blocks > rest.size() / 8) refuse_entry(file.path(), entry.name, "has no checksums");
    std::vector<std::uint64_t> checksums(blocks);
    std::memcpy(checksums.data(), rest.data(), blocks * 8);
    rest = rest.subspan(blocks * 8);
    entries.push_back({std::move(entry), block_bytes, std::move(checksums)});
  }
  return entries;
}

/// Refuses `block` unless it is the one that begins at byte `start` of the entry.
inline void check_block(File const& file, CheckedEntry const& entry, std::int64_t start,
                        std::span<std::byte const> block) {
  if (hash_of(block) != entry.checksums[static_cast<std::size_t>(start / entry.block_bytes)]) {
    refuse_entry(file.path(), entry.name, "does not match its checksum in the ", block.size(),
                 " bytes from ", entry.position + start);
  }
}

/// Reads a shard's data through one block of memory, and hands on nothing that it has not verified.
/// It borrows the file.
class BlockReader {
 public:
  explicit BlockReader(File const& file) : file_(&file) {}
  explicit BlockReader(File&&) = delete;

  /// Passes bytes [begin, end) of an entry to `take`, a block at a time.
  void read(CheckedEntry const& entry, std::int64_t begin, std::int64_t end,
            std::function<void(std::span<std::byte const>)> const& take) {
    while (begin < end) {
      std::int64_t const skip = begin % entry.block_bytes;
      fetch(entry, begin - skip);
      std::int64_t const size = (std::min)(std::ssize(block_) - skip, end - begin);
      take({block_.data() + skip, static_cast<std::size_t>(size)});
      begin += size;
    }
  }

 private:
  void fetch(CheckedEntry const& entry, std::int64_t start) {
    std::int64_t const position = entry.position + start;
    if (std::exchange(held_, -1) != position) {
      block_.resize(entry.size_of_block(start));
      file_->read(position, block_);
      check_block(*file_, entry, start, block_);
    }
    held_ = position;
  }

  File const* file_;
  std::vector<std::byte> block_;
  std::int64_t held_ = -1;
};

}  // namespace keel::detail::disk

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

#include <keel/core/shape.hpp>
#include <keel/io/detail/file/file.hpp>
#include <keel/io/detail/safetensors/header.hpp>
#include <keel/io/detail/safetensors/stored_floats.hpp>

namespace keel::detail::disk {

/// A file starts with the length of its header.
inline constexpr std::int64_t length_bytes = 8;

/// A tensor of a safetensors file, and where it lies.
struct Entry {
  std::string name;
  std::string dtype;
  Shape shape;
  std::int64_t count = 0;
  std::int64_t position = 0;  ///< From the start of the file.
  std::int64_t bytes = 0;
};

template <Printable... Parts>
[[noreturn]] void refuse_entry(Path const& file, std::string_view name, Parts const&... parts) {
  refuse("tensor ", excerpt(name), " in ", quote(file), " ", parts...);
}

inline void require_floats(Path const& file, std::string_view name, std::string_view dtype) {
  if (!is_convertible_float(dtype))
    refuse_entry(file, name, "is ", dtype, ", but only floats of 8 to 64 bits can be converted");
}

/// A safetensors file's header, read and checked against the file's size.
class Layout {
 public:
  std::vector<Entry> entries;  ///< In order of name.
  std::map<std::string, std::string, std::less<>> metadata;

  explicit Layout(File const& file) : path_(file.path().string()) {
    std::string const text = header_text(file);
    start_ = length_bytes + std::ssize(text);
    data_bytes_ = file.size() - start_;
    HeaderParser header(path_, text);
    entries.reserve(header.entries.size());
    for (auto const& [name, entry] : header.entries) entries.push_back(checked(name, entry));
    check_coverage();
    metadata = std::move(header.metadata);
  }

  /// Null if there is none of that name.
  [[nodiscard]] Entry const* find(std::string_view name) const {
    auto const found = std::ranges::lower_bound(entries, name, std::less<>{}, &Entry::name);
    return found != entries.end() && found->name == name ? &*found : nullptr;
  }

 private:
  template <Printable... Parts>
  [[noreturn]] void fail(std::string_view tensor, Parts const&... parts) const {
    refuse_entry(path_, tensor, parts...);
  }

  [[nodiscard]] std::string header_text(File const& file) const {
    std::int64_t const size = file.size();
    if (size < length_bytes)
      refuse("'", path_, "' has ", size, " bytes, too few for a safetensors file");
    std::uint64_t length = 0;
    file.read(0, std::as_writable_bytes(std::span(&length, 1)));
    if (length > max_header_bytes) {
      refuse("'", path_, "' is not a safetensors file: its header would have ",
             std::to_string(length), " bytes, and the limit is ", max_header_bytes);
    }
    if (std::cmp_greater(length, size - length_bytes)) {
      refuse("'", path_, "' is cut short: its header has ", length, " bytes, but only ",
             size - length_bytes, " follow");
    }
    return file.text(length_bytes, static_cast<std::int64_t>(length));
  }

  [[nodiscard]] Entry checked(std::string const& name, HeaderEntry const& entry) const {
    if (!entry.dtype) fail(name, "has no dtype");
    if (!entry.shape) fail(name, "has no shape");
    if (!entry.offsets) fail(name, "has no data_offsets");
    std::int64_t const bits = stored_bits(*entry.dtype);
    if (bits == 0) fail(name, "has the unknown dtype ", excerpt(*entry.dtype));
    if (entry.offsets->size() != 2)
      fail(name, "has ", entry.offsets->size(), " data_offsets, not 2");
    std::int64_t const begin = entry.offsets->front();
    std::int64_t const end = entry.offsets->back();
    if (begin > end) fail(name, "ends at byte ", end, ", before it begins at ", begin);
    if (end > data_bytes_)
      fail(name, "ends at byte ", end, ", but the data is cut short at ", data_bytes_);
    Shape const shape(*entry.shape);
    std::int64_t const count = checked_count(concat(name.substr(0, 200), "' in '", path_), shape);
    if (count * bits % 8 != 0) {
      fail(name, "has ", count, " elements of ", bits, " bits, which do not fill whole bytes");
    }
    if (count * bits / 8 != end - begin) {
      fail(name, "has ", end - begin, " bytes, but ", *entry.dtype, " of the shape ",
           to_string(shape), " takes ", count * bits / 8);
    }
    return {name, *entry.dtype, shape, count, start_ + begin, end - begin};
  }

  /// Each byte of the data belongs to exactly one tensor.
  void check_coverage() const {
    std::vector<std::tuple<std::int64_t, std::int64_t, std::string_view>> ranges;
    ranges.reserve(entries.size());
    for (Entry const& entry : entries)
      ranges.emplace_back(entry.position - start_, entry.bytes, entry.name);
    std::ranges::sort(ranges);
    std::int64_t covered = 0;
    std::string_view previous;
    for (auto const& [begin, size, name] : ranges) {
      if (begin > covered) fail(name, "begins at byte ", begin, ", after a gap from ", covered);
      if (begin < covered)
        fail(name, "begins at byte ", begin, ", so it overlaps ", excerpt(previous));
      covered += size;
      previous = name;
    }
    if (covered < data_bytes_)
      refuse("'", path_, "' has ", data_bytes_ - covered, " bytes after its last tensor");
  }

  std::string path_;
  std::int64_t start_ = 0;
  std::int64_t data_bytes_ = 0;
};

/// Places entries end to end, given their names, types and shapes, and returns the bytes that go
/// before the first. All are aligned if wider types come first.
inline std::string lay_out(std::span<Entry> entries) {
  // transformers refuses a file that does not say whose conventions it follows.
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  std::int64_t end = 0;
  for (Entry& entry : entries) {
    if (header.contains(entry.name))
      refuse("a safetensors file cannot have the name ", excerpt(entry.name), " twice");
    if (entry.shape.dims.size() > max_tensor_rank)
      refuse(excerpt(entry.name), " has more than ", max_tensor_rank, " dimensions");
    entry.count = checked_count(entry.name, entry.shape);
    entry.bytes = entry.count * stored_bits(entry.dtype) / 8;
    entry.position = std::exchange(end, end + entry.bytes);
    header[entry.name] = {{"dtype", entry.dtype},
                          {"shape", entry.shape.dims},
                          {"data_offsets", {entry.position, end}}};
  }
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  std::uint64_t const length = text.size();
  if (length > max_header_bytes)
    refuse("the header would have ", length, " bytes, and the limit is ", max_header_bytes);
  text.insert(0, reinterpret_cast<char const*>(&length), sizeof length);
  for (Entry& entry : entries) entry.position += std::ssize(text);
  return text;
}

}  // namespace keel::detail::disk

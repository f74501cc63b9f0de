#pragma once

// Reads safetensors files. It needs nlohmann/json and POSIX: link keel::safetensors.

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <keel/core/element.hpp>
#include <keel/core/shape.hpp>
#include <keel/io/mapped_file.hpp>
#include <keel/io/safetensors_header.hpp>

namespace keel {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

/// One tensor of an open `SafetensorsFile`.
struct StoredTensor {
  std::string name;
  std::string dtype;  ///< As the format spells it: "F32", "BF16", "I64" and so on.
  Shape shape;
  std::int64_t count = 0;            ///< Elements.
  std::span<std::byte const> bytes;  ///< Row-major, in the mapping, and with no alignment.
};

namespace detail {

/// The bits in an element, or 0 for an unknown type.
inline std::int64_t stored_bits(std::string_view dtype) {
  constexpr std::pair<std::string_view, int> known[] = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
      {"F8_E8M0", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},        {"BF16", 16},
      {"U32", 32},    {"I32", 32},    {"F32", 32},    {"U64", 64},        {"I64", 64},
      {"F64", 64},    {"C64", 64}};
  for (auto const& [name, bits] : known) {
    if (name == dtype) return bits;
  }
  return 0;
}

template <std::convertible_to<double> From, Element To>
void convert_stored(std::byte const* from, std::span<To> to) {
  for (To& element : to) {
    From value;
    std::memcpy(&value, from, sizeof value);
    from += sizeof value;
    auto const converted = static_cast<Native<To>>(value);
    std::memcpy(static_cast<void*>(&element), &converted, sizeof converted);
  }
}

}  // namespace detail

/// A safetensors file, mapped into memory. The file must not change while it is open.
class SafetensorsFile {
 public:
  using Metadata = std::map<std::string, std::string, std::less<>>;

  /// Checks the whole header, and reads none of the data.
  ///
  /// @throws std::system_error if the file cannot be opened or mapped.
  /// @throws std::invalid_argument if it is not a valid safetensors file.
  explicit SafetensorsFile(std::filesystem::path const& path) : path_(path.string()), file_(path_) {
    std::string_view const text = header_text();
    detail::HeaderParser header(path_, text);
    auto const data = file_.bytes().subspan(length_bytes + text.size());
    tensors_.reserve(header.entries.size());
    for (auto const& [name, entry] : header.entries) tensors_.push_back(checked(name, entry, data));
    check_coverage(data);
    metadata_ = std::move(header.metadata);
  }

  /// In order of name.
  [[nodiscard]] std::span<StoredTensor const> tensors() const { return tensors_; }
  [[nodiscard]] Metadata const& metadata() const { return metadata_; }

  /// Null if there is no such tensor.
  [[nodiscard]] StoredTensor const* find(std::string_view name) const {
    auto const found = std::ranges::lower_bound(tensors_, name, std::less<>{}, &StoredTensor::name);
    return found != tensors_.end() && found->name == name ? &*found : nullptr;
  }

  /// @throws std::invalid_argument if there is no such tensor.
  [[nodiscard]] StoredTensor const& at(std::string_view name) const {
    StoredTensor const* const tensor = find(name);
    if (tensor == nullptr) detail::refuse("'", path_, "' has no tensor named '", name, "'");
    return *tensor;
  }

  /// Copies an F16, BF16, F32 or F64 tensor to host memory, rounding to nearest even.
  ///
  /// @throws std::invalid_argument if it has another type, or another shape than `shape`.
  template <Element T>
  void read(std::string_view name, T* to, Shape const& shape) const {
    using namespace detail;
    StoredTensor const& tensor = floating(name);
    if (tensor.shape != shape) {
      fail(name, "has the shape ", to_string(tensor.shape), ", not ", to_string(shape));
    }
    if (tensor.count == 0) return;
    if (to == nullptr) fail(name, "cannot be read to a null pointer");
    std::span const out(to, static_cast<std::size_t>(tensor.count));
    if (tensor.dtype == "F16") convert_stored<half>(tensor.bytes.data(), out);
    if (tensor.dtype == "BF16") convert_stored<bfloat16>(tensor.bytes.data(), out);
    if (tensor.dtype == "F32") convert_stored<float>(tensor.bytes.data(), out);
    if (tensor.dtype == "F64") convert_stored<double>(tensor.bytes.data(), out);
  }

  /// The same into a new vector, whatever the shape.
  template <Element T>
  [[nodiscard]] std::vector<T> read(std::string_view name) const {
    StoredTensor const& tensor = floating(name);
    std::vector<T> values(static_cast<std::size_t>(tensor.count));
    read(name, values.data(), tensor.shape);
    return values;
  }

 private:
  static constexpr std::size_t length_bytes = 8;

  template <detail::Printable... Parts>
  [[noreturn]] void fail(std::string_view tensor, Parts const&... parts) const {
    detail::refuse("tensor ", detail::excerpt(tensor), " in '", path_, "' ", parts...);
  }

  [[nodiscard]] StoredTensor const& floating(std::string_view name) const {
    StoredTensor const& tensor = at(name);
    for (char const* const dtype : {"F16", "BF16", "F32", "F64"}) {
      if (tensor.dtype == dtype) return tensor;
    }
    fail(name, "is ", tensor.dtype, ", but only F16, BF16, F32 and F64 can be converted");
  }

  [[nodiscard]] std::string_view header_text() const {
    using namespace detail;
    auto const bytes = file_.bytes();
    if (bytes.size() < length_bytes) {
      refuse("'", path_, "' has ", bytes.size(), " bytes, too few for a safetensors file");
    }
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data(), length_bytes);
    if (length > max_header_bytes) {
      refuse("'", path_, "' is not a safetensors file: its header would have ",
             std::to_string(length), " bytes, and the limit is ", max_header_bytes);
    }
    if (length > bytes.size() - length_bytes) {
      refuse("'", path_, "' is cut short: its header has ", length, " bytes, but only ",
             bytes.size() - length_bytes, " follow");
    }
    return {reinterpret_cast<char const*>(bytes.data()) + length_bytes, length};
  }

  [[nodiscard]] StoredTensor checked(std::string const& name, detail::HeaderEntry const& entry,
                                     std::span<std::byte const> data) const {
    using namespace detail;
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
    if (end > std::ssize(data)) {
      fail(name, "ends at byte ", end, ", but the data is cut short at ", data.size());
    }
    Shape const shape(*entry.shape);
    std::int64_t const count = checked_count(concat(name.substr(0, 200), "' in '", path_), shape);
    if (count * bits % 8 != 0) {
      fail(name, "has ", count, " elements of ", bits, " bits, which do not fill whole bytes");
    }
    if (count * bits / 8 != end - begin) {
      fail(name, "has ", end - begin, " bytes, but ", *entry.dtype, " of the shape ",
           to_string(shape), " takes ", count * bits / 8);
    }
    return {name, *entry.dtype, shape, count,
            data.subspan(static_cast<std::size_t>(begin), static_cast<std::size_t>(end - begin))};
  }

  /// Each byte of the data belongs to exactly one tensor.
  void check_coverage(std::span<std::byte const> data) const {
    std::vector<std::tuple<std::int64_t, std::int64_t, std::string_view>> ranges;
    ranges.reserve(tensors_.size());
    for (StoredTensor const& tensor : tensors_) {
      ranges.emplace_back(tensor.bytes.data() - data.data(), std::ssize(tensor.bytes), tensor.name);
    }
    std::ranges::sort(ranges);
    std::int64_t covered = 0;
    std::string_view previous;
    for (auto const& [begin, size, name] : ranges) {
      if (begin > covered) fail(name, "begins at byte ", begin, ", after a gap from ", covered);
      if (begin < covered) {
        fail(name, "begins at byte ", begin, ", so it overlaps ", detail::excerpt(previous));
      }
      covered += size;
      previous = name;
    }
    if (covered < std::ssize(data)) {
      detail::refuse("'", path_, "' has ", std::ssize(data) - covered,
                     " bytes after its last tensor");
    }
  }

  std::string path_;
  detail::MappedFile file_;
  std::vector<StoredTensor> tensors_;
  Metadata metadata_;
};

}  // namespace keel

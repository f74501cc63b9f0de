#pragma once

// Reads safetensors files. It needs nlohmann/json and POSIX: link keel::safetensors.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/core/element.hpp>
#include <keel/core/shape.hpp>
#include <keel/io/detail/file/mapped_file.hpp>
#include <keel/io/detail/safetensors/layout.hpp>
#include <keel/io/detail/safetensors/stored_floats.hpp>

namespace keel {

/// One tensor of an open `SafetensorsFile`.
struct StoredTensor {
  std::string name;
  std::string dtype;  ///< As the format spells it: "F32", "BF16", "I64" and so on.
  Shape shape;
  std::int64_t count = 0;            ///< Elements.
  std::span<std::byte const> bytes;  ///< Row-major, in the mapping, and with no alignment.
};

/// A safetensors file, mapped into memory. The file must not change while it is open.
class SafetensorsFile {
 public:
  using Metadata = std::map<std::string, std::string, std::less<>>;

  /// Checks the whole header, and reads none of the data.
  /// @throws std::system_error if the file cannot be opened or mapped.
  /// @throws std::invalid_argument if it is not a valid safetensors file.
  explicit SafetensorsFile(std::filesystem::path const& path) : path_(path.string()) {
    auto const file = detail::disk::File::open(path);
    detail::disk::Layout layout(file);
    file_ = detail::MappedFile(file);
    tensors_.reserve(layout.entries.size());
    for (detail::disk::Entry& entry : layout.entries) {
      tensors_.push_back({std::move(entry.name), std::move(entry.dtype), std::move(entry.shape),
                          entry.count,
                          file_.bytes().subspan(static_cast<std::size_t>(entry.position),
                                                static_cast<std::size_t>(entry.bytes))});
    }
    metadata_ = std::move(layout.metadata);
  }

  /// In order of name.
  [[nodiscard]] std::span<StoredTensor const> tensors() const { return tensors_; }

  /// The header's `__metadata__`; empty if it has none.
  [[nodiscard]] Metadata const& metadata() const { return metadata_; }

  /// Null if there is no such tensor.
  [[nodiscard]] StoredTensor const* find(std::string_view name) const {
    auto const found = std::ranges::lower_bound(tensors_, name, std::less<>{}, &StoredTensor::name);
    return found != tensors_.end() && found->name == name ? &*found : nullptr;
  }

  /// The tensor of that name, which lasts as long as this object.
  /// @throws std::invalid_argument if there is none.
  [[nodiscard]] StoredTensor const& at(std::string_view name) const {
    StoredTensor const* const tensor = find(name);
    if (tensor == nullptr) detail::refuse("'", path_, "' has no tensor named '", name, "'");
    return *tensor;
  }

  /// Copies a tensor of floats to the host array `to`, rounding to nearest even. No scale is
  /// applied.
  /// @throws std::invalid_argument if it is missing, or has another type or another shape than
  /// `shape`.
  template <Element T>
  void read(std::string_view name, T* to, Shape const& shape) const {
    using namespace detail::disk;
    StoredTensor const& tensor = floating(name);
    check_destination(tensor, to, shape);
    std::span const values(to, static_cast<std::size_t>(tensor.count));
    tensor.dtype == "F4" ? decode_fp4(tensor.bytes.data(), 0, values)
                         : decode(tensor.dtype, tensor.bytes.data(), values);
  }

  /// The same into a new vector, whatever the shape.
  template <Element T>
  [[nodiscard]] std::vector<T> read(std::string_view name) const {
    StoredTensor const& tensor = floating(name);
    std::vector<T> values(static_cast<std::size_t>(tensor.count));
    read(name, values.data(), tensor.shape);
    return values;
  }

  /// Copies the codes of a tensor that is stored in `Code`'s format, or as `U8`, to a host array of
  /// `e4m3`, `e5m2`, `e8m0` or `e2m1x2`. `shape` is the file's, which for `F4` counts elements and
  /// not pairs.
  /// @throws std::invalid_argument if it is missing, or has another type or another shape.
  template <detail::disk::SmallCode Code>
  void read(std::string_view name, Code* to, Shape const& shape) const {
    StoredTensor const& tensor = coded(name, detail::disk::stored_name<Code>());
    check_destination(tensor, to, shape);
    std::ranges::copy(tensor.bytes, reinterpret_cast<std::byte*>(to));
  }

  /// The same into a new vector, whatever the shape.
  template <detail::disk::SmallCode Code>
  [[nodiscard]] std::vector<Code> read(std::string_view name) const {
    StoredTensor const& tensor = coded(name, detail::disk::stored_name<Code>());
    std::vector<Code> codes(tensor.bytes.size());
    read(name, codes.data(), tensor.shape);
    return codes;
  }

 private:
  template <detail::Printable... Parts>
  [[noreturn]] void fail(std::string_view tensor, Parts const&... parts) const {
    detail::disk::refuse_entry(path_, tensor, parts...);
  }

  [[nodiscard]] StoredTensor const& floating(std::string_view name) const {
    StoredTensor const& tensor = at(name);
    if (tensor.dtype != "F4") detail::disk::require_floats(path_, name, tensor.dtype);
    return tensor;
  }

  [[nodiscard]] StoredTensor const& coded(std::string_view name, std::string_view dtype) const {
    StoredTensor const& tensor = at(name);
    if (tensor.dtype != dtype && tensor.dtype != "U8")
      fail(name, "is ", tensor.dtype, ", not ", dtype);
    return tensor;
  }

  void check_destination(StoredTensor const& tensor, void const* to, Shape const& shape) const {
    using namespace detail;
    if (tensor.shape != shape)
      fail(tensor.name, "has the shape ", to_string(tensor.shape), ", not ", to_string(shape));
    if (to == nullptr && tensor.count > 0) fail(tensor.name, "cannot be read to a null pointer");
  }

  std::string path_;
  detail::MappedFile file_;
  std::vector<StoredTensor> tensors_;
  Metadata metadata_;
};

}  // namespace keel

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/safetensors/file_set.hpp>

namespace keel::detail::disk {

/// Which scale an element has, where each covers `height` x `width` of the last two dimensions.
struct ScaleBlocks {
  std::int64_t rows = 1;  ///< Of each matrix.
  std::int64_t cols = 1;
  std::int64_t height = 1;
  std::int64_t width = 1;

  [[nodiscard]] std::int64_t down() const { return ceil_div(rows, height); }
  [[nodiscard]] std::int64_t across() const { return ceil_div(cols, width); }

  /// The number of a row's first scale. Rows are counted through all matrices.
  [[nodiscard]] std::int64_t first_of(std::int64_t row) const {
    return (row / rows * down() + row % rows / height) * across();
  }

  /// The layout that gives scales of that shape. Two that give the same shape are the same.
  static std::optional<ScaleBlocks> find(Shape const& weights, std::int64_t count,
                                         Entry const& scales) {
    if (count == 0) return ScaleBlocks{};
    if (scales.count == 1) return ScaleBlocks{1, count, 1, count};
    std::vector<std::int64_t> dims = weights.dims;
    std::size_t const rank = dims.size();
    if (rank == 0) return std::nullopt;
    std::int64_t const rows = rank > 1 ? dims[rank - 2] : 1;
    std::int64_t const cols = dims.back();
    ScaleBlocks const by_row{rows, cols, 1, cols};
    if (std::ranges::equal(scales.shape.dims, std::span(dims).first(rank - 1))) return by_row;
    for (ScaleBlocks const blocks : {by_row,
                                     {rows, cols, rows, cols},
                                     {rows, cols, 1, 16},
                                     {rows, cols, 1, 32},
                                     {rows, cols, 1, 128},
                                     {rows, cols, 128, 128}}) {
      if (rank > 1) dims[rank - 2] = blocks.down();
      dims.back() = blocks.across();
      if (dims == scales.shape.dims) return blocks;
    }
    return std::nullopt;
  }
};

/// A floating-point tensor of a set of files, or the codes and scales that stand for one.
class StoredWeights {
 public:
  std::string name;
  Shape shape;
  std::int64_t count = 0;

  /// The names under which checkpoints keep the scales of `name`. All of them multiply.
  static std::vector<std::string> scale_names(SafetensorsSet const& set, std::string const& name) {
    std::vector<std::string> names{name + "_scale", name + "_scale_inv", name + "_scale_2"};
    std::erase_if(names, [&](std::string const& other) { return !set.files().contains(other); });
    return names;
  }

  /// Checks all but the values.
  StoredWeights(SafetensorsSet& set, std::string stored) : name(std::move(stored)), set_(&set) {
    Entry const& entry = set.entry(name);
    shape = entry.shape;
    count = entry.count;
    type_ = entry.dtype;
    if (stored_bits(type_) <= 8) scales_ = scale_names(set, name);
    // Writers that predate F4 store its pairs as bytes. Integer codes have wider scales.
    if (type_ == "U8" && !shape.dims.empty() && !scales_.empty() &&
        stored_bits(set.entry(scales_[0]).dtype) == 8) {
      type_ = "F4";
      shape.dims.back() *= 2;
      count *= 2;
    }
    if (type_ != "F4") require_floats(set.file_of(name), name, type_);
    if (type_ == "F4" || !scales_.empty()) check_scales();
  }

  [[nodiscard]] std::span<std::string const> scales() const { return scales_; }

  /// Whether it is a matrix of 8-bit floats with no scales.
  [[nodiscard]] bool is_bare() const {
    return stored_bits(type_) == 8 && scales_.empty() && shape.dims.size() > 1;
  }

  /// Its values, from number `first`.
  void read(std::int64_t first, std::span<float> values) const {
    set_->read(name, type_, first, values);
    if (scales_.empty() || values.empty()) return;
    std::int64_t const end = first + std::ssize(values);
    std::vector<float> factors;
    // A row at a time would be a system call for every few bytes.
    std::int64_t const lowest = blocks_.first_of(first / blocks_.cols);
    factors.resize(static_cast<std::size_t>(blocks_.first_of((end - 1) / blocks_.cols) +
                                            blocks_.across() - lowest));
    read_scales(scales_[0], lowest, factors);
    float whole = 1;
    if (scales_.size() > 1) read_scales(scales_[1], 0, {&whole, 1});
    for (std::int64_t at = first; at < end;) {
      std::int64_t const column = at % blocks_.cols;
      std::int64_t const length =
          (std::min)({blocks_.width - column % blocks_.width, blocks_.cols - column, end - at});
      float const factor = factors[static_cast<std::size_t>(blocks_.first_of(at / blocks_.cols) +
                                                            column / blocks_.width - lowest)];
      for (float& value :
           values.subspan(static_cast<std::size_t>(at - first), static_cast<std::size_t>(length)))
        value = (value * factor) * whole;
      at += length;
    }
  }

 private:
  template <Printable... Parts>
  [[noreturn]] void fail(std::string const& tensor, Parts const&... parts) const {
    refuse_entry(set_->file_of(tensor), tensor, parts...);
  }

  void check_scales() {
    std::string const second = name + "_scale_2";
    if (scales_.empty() || scales_[0] == second)
      fail(name, "is ", type_, ", and means nothing without ", excerpt(name + "_scale"));
    if (scales_.size() > 1 && scales_[1] != second)
      fail(name, "has both ", excerpt(scales_[0]), " and ", excerpt(scales_[1]));
    for (std::string const& scale : scales_)
      require_floats(set_->file_of(scale), scale, type_of(scale));
    Entry const& first = set_->entry(scales_[0]);
    if (type_ == "F4" && first.dtype == "F8_E4M3" && scales_.size() == 1)
      fail(name, "is NVFP4, and means nothing without ", excerpt(second));
    if (scales_.size() > 1 && set_->entry(second).count != 1)
      fail(second, "has the shape ", to_string(set_->entry(second).shape),
           ", but must be one number");
    auto const blocks = ScaleBlocks::find(shape, count, first);
    if (!blocks) {
      fail(first.name, "has the shape ", to_string(first.shape), ", but weights of ",
           to_string(shape), " need one scale, or one for each row, for each 16, 32 or 128 ",
           "elements of a row, or for each 128 x 128");
    }
    blocks_ = *blocks;
  }

  /// Writers that predate F8_E8M0 store its codes as bytes.
  [[nodiscard]] std::string_view type_of(std::string const& scale) const {
    std::string_view const stored = set_->entry(scale).dtype;
    return stored == "U8" && scales_.size() == 1 ? "F8_E8M0" : stored;
  }

  void read_scales(std::string const& scale, std::int64_t first, std::span<float> factors) const {
    set_->read(scale, type_of(scale), first, factors);
    for (float const factor : factors) {
      if (magnitude_bits(factor) >= infinity_bits || factor < 0)
        fail(scale, "has ", factor, " at index ", first,
             ", but a scale is finite and not negative");
      ++first;
    }
  }

  SafetensorsSet* set_;
  std::string type_;
  std::vector<std::string> scales_;  ///< Those of the blocks, and then perhaps one over them all.
  ScaleBlocks blocks_;
};

}  // namespace keel::detail::disk

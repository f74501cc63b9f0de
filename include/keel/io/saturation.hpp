#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <keel/io/detail/file/json_file.hpp>
#include <keel/io/detail/safetensors/stored_floats.hpp>
#include <keel/train/detail/state/run_state.hpp>

namespace keel {

/// Loaded values that a tensor's 16-bit weights cannot hold. The weights saturate, and fp32 masters
/// keep the values.
struct OutOfRange {
  std::string name;
  DType type = DType::f16;  ///< Of the weights.
  std::int64_t count = 0;
  float largest = 0;  ///< In magnitude.
};

/// The finding in words, on one line.
inline std::string to_string(OutOfRange const& found) {
  return detail::concat("'", found.name, "' has ", found.count,
                        found.count == 1 ? " value" : " values", " outside ", name_of(found.type),
                        "'s range, up to ", found.largest, ", so its weights saturate there");
}

namespace detail::disk {

/// Counts the finite values that will saturate as they are loaded.
class Saturation {
 public:
  explicit Saturation(RunState& state) : state_(state) {}

  void add(std::size_t tensor, std::span<float const> values) {
    DType const type = state_.tensors().all()[tensor].weight_type;
    if (type == DType::f32 || all_fit(type, values)) return;
    for (float const value : values) {
      if (saturates(value, type)) tallies_[tensor].add(1, magnitude_bits(value));
    }
  }

  /// Collective. Over all ranks that hold this model.
  [[nodiscard]] std::vector<OutOfRange> total() {
    std::map<std::size_t, ElementSummary> sums = tallies_;
    if (!state_.ranks_differ()) {
      Json mine = Json::array();
      for (auto const& [tensor, summary] : sums)
        mine.push_back({tensor, summary.count, summary.largest});
      sums.clear();
      for (std::string const& text : state_.all_gather(mine.dump())) {
        for (Json const& row : from_text(text))
          sums[row[0].get<std::size_t>()].add(row[1].get<std::int64_t>(),
                                              row[2].get<std::uint32_t>());
      }
    }
    std::vector<OutOfRange> found;
    for (auto const& [index, summary] : sums) {
      Tensor const& tensor = state_.tensors().all()[index];
      found.push_back(
          {tensor.name, tensor.weight_type, summary.count, bit_cast<float>(summary.largest)});
    }
    return found;
  }

 private:
  struct ElementSummary {
    std::int64_t count = 0;
    std::uint32_t largest = 0;

    void add(std::int64_t more, std::uint32_t bits) {
      count += more;
      largest = (std::max)(largest, bits);
    }
  };

  RunState& state_;
  std::map<std::size_t, ElementSummary> tallies_;
};

}  // namespace detail::disk
}  // namespace keel

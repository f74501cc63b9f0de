#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/core/parameters.hpp>
#include <keel/policy/detail/counters.hpp>
#include <keel/policy/detail/delayed_scales.hpp>

// Delayed scales as checkpoints and snapshots hold them. A scale follows from its history, so that
// is all they keep: "NAME/0" is the newest magnitude.
namespace keel::detail {

template <Memory M>
Counters save_histories(M const& memory, ScaleTable const& table, TensorList const& tensors) {
  std::vector<std::uint32_t> const all =
      fetch(memory, table.histories, table.size * table.policy.history);
  Counters saved;
  for (std::int32_t scale = 0; scale < table.size; ++scale) {
    WriteFields const write{saved, tensors.scaled(scale).name + '/'};
    std::uint32_t const* const history = all.data() + scale * table.policy.history;
    for (int age = 0; age < table.history_length(scale) && history[age] != 0; ++age)
      write(concat(age), magnitude_value(history[age]));
    // Weights that were zeros before their last update have an empty history, not a missing one.
    if (scale < table.weights && *history == 0) write("0", 0.0);
  }
  return saved;
}

/// Laid out as the table's. One that was not saved is empty.
inline std::vector<std::uint32_t> read_histories(Counters const& saved, ScaleTable const& table,
                                                 TensorList const& tensors) {
  std::vector<std::uint32_t> all(static_cast<std::size_t>(table.size * table.policy.history));
  for (std::int32_t scale = 0; scale < table.size; ++scale) {
    ReadFields const read{saved, tensors.scaled(scale).name + '/'};
    std::uint32_t* const history = all.data() + scale * table.policy.history;
    for (int age = 0; age < table.history_length(scale); ++age) {
      double amax = 0;
      read(concat(age), amax);
      if (amax == 0) break;
      check_setting(concat("the saved history of '", tensors.scaled(scale).name, "'"), amax,
                    amax > 0 && amax <= magnitude_value(largest_bits(DType::f32)),
                    "a float above 0");
      history[age] = round_to_odd(amax);  // Exact for a float, even a subnormal one.
    }
  }
  return all;
}

/// Sets the histories, and the scales that follow from them, and clears the counts. Weights with
/// no saved history keep theirs.
template <Memory M>
void load_histories(M const& memory, ScaleTable const& table, TensorList const& tensors,
                    Counters const& saved) {
  auto const size = static_cast<std::size_t>(table.size);
  std::vector<std::uint32_t> histories = read_histories(saved, table, tensors);
  std::vector<std::uint32_t> const present =
      fetch(memory, table.histories, table.weights * table.policy.history);
  std::vector<TensorScale> scales(size);
  std::ranges::fill(std::as_writable_bytes(std::span(scales)), std::byte{});  // Padding too.
  std::vector<std::uint32_t> largest(size);
  ScaleTable const host{{scales.data()}, largest.data(), histories.data(),
                        table.size,      table.weights,  table.policy};
  for (std::int32_t scale = 0; scale < table.size; ++scale) {
    if (scale < table.weights && !saved.contains(tensors.scaled(scale).name + "/0"))
      *host.history(scale) = present[static_cast<std::size_t>(scale * table.policy.history)];
    host.largest[scale] = tensors.scaled(scale).largest;
    host.follow_history(scale);
  }
  std::vector<CastCounts> const none(size);
  memory.upload(table.scales, scales.data(), size * sizeof(TensorScale));
  memory.upload(table.counts, none.data(), size * sizeof(CastCounts));
  memory.upload(table.largest, largest.data(), size * sizeof(std::uint32_t));
  memory.upload(table.histories, histories.data(), histories.size() * sizeof(std::uint32_t));
}

}  // namespace keel::detail

#pragma once

#include <cstdint>
#include <string>

#include <keel/core/detail/random.hpp>
#include <keel/policy/detail/describe.hpp>

namespace keel {

/// The samples that a run draws from. A *position* counts samples from the start of the run,
/// through all epochs, and means the same at any world size.
struct Dataset {
  std::int64_t size = 0;    ///< Samples in an epoch, or 0 for an endless stream.
  std::int64_t epochs = 0;  ///< 0 for no limit.
  bool shuffle = false;     ///< A new order in each epoch, computed per index with no table.
  std::uint64_t seed = 0;   ///< Decides the order, and `sample_seed`.

  [[nodiscard]] std::string describe() const {
    return describe_settings(
        "Dataset", {{"size", size}, {"epochs", epochs}, {"shuffle", shuffle}, {"seed", seed}});
  }
  constexpr void validate() const {
    detail::check_at_least("Dataset.size", size, 0);
    detail::check_at_least("Dataset.epochs", epochs, 0);
    if (size == 0 && (shuffle || epochs > 0)) {
      detail::refuse("Dataset.size is 0, but shuffling and epochs need the number of samples");
    }
  }

  /// The epoch of a position, counted from 0.
  [[nodiscard]] KEEL_HD constexpr std::int64_t epoch(std::int64_t position) const {
    return size > 0 ? position / size : 0;
  }

  /// Samples from `position` to the end of its epoch; 0 once the last epoch is over.
  [[nodiscard]] KEEL_HD constexpr std::int64_t left_in_epoch(std::int64_t position) const {
    if (size == 0) return INT64_MAX - position;
    return epochs > 0 && epoch(position) >= epochs ? 0 : size - position % size;
  }

  /// The index in the data set of the sample at a position.
  [[nodiscard]] KEEL_HD constexpr std::int64_t sample(std::int64_t position) const {
    if (!shuffle) return size > 0 ? position % size : position;
    std::uint64_t const key = detail::mix(seed, static_cast<std::uint64_t>(epoch(position)));
    return static_cast<std::int64_t>(detail::permute(static_cast<std::uint64_t>(position % size),
                                                     static_cast<std::uint64_t>(size), key));
  }

  /// Random bits that belong to a position, for the model's dropout.
  [[nodiscard]] KEEL_HD constexpr std::uint64_t sample_seed(std::int64_t position) const {
    return detail::mix(~seed, static_cast<std::uint64_t>(position));
  }
};

}  // namespace keel

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <keel/policy/batch_size.hpp>

// Plans are pure functions of a policy, a position and a world size. They need no engine.
namespace keel {

/// Consecutive positions that one forward and backward pass takes.
struct MicroBatch {
  std::int64_t index = 0;  ///< Within its update. It runs on rank `index % world`.
  std::int64_t first = 0;  ///< The position of its first sample.
  std::int64_t count = 0;  ///< Its samples.
  Dataset data = {};

  /// The index in the data set of its `i`th sample.
  [[nodiscard]] KEEL_HD constexpr std::int64_t sample(std::int64_t i) const {
    return data.sample(first + i);
  }
  /// That sample's own random bits, for the model's dropout.
  [[nodiscard]] KEEL_HD constexpr std::uint64_t seed(std::int64_t i) const {
    return data.sample_seed(first + i);
  }
};

/// The samples of one update, and one rank's share of them. It never crosses an epoch's end, so an
/// epoch's last window may be short, unless the policy has `drop_last`.
struct Window {
  std::int64_t first = 0;              ///< The position of its first sample.
  std::int64_t samples = 0;            ///< On all ranks; 0 once the last epoch is over.
  std::int64_t micro_batches = 0;      ///< On all ranks.
  std::int64_t rounds = 0;             ///< Passes of the busiest rank.
  std::vector<MicroBatch> share = {};  ///< This rank's micro-batches.

  /// The position of the next update.
  [[nodiscard]] constexpr std::int64_t end() const { return first + samples; }

  /// The samples in `share`.
  [[nodiscard]] constexpr std::int64_t share_samples() const {
    std::int64_t count = 0;
    for (MicroBatch const& batch : share) count += batch.count;
    return count;
  }
};

namespace detail {

template <BatchSizePolicy P>
constexpr void validate_plan(P const& policy) {
  detail::validate(policy);
  policy.data.validate();
}

/// `position`, or the start of the next epoch if too few samples are left in this one.
template <BatchSizePolicy P>
constexpr std::int64_t next_whole_window(P const& policy, std::int64_t position, int world) {
  while (std::int64_t const left = policy.data.left_in_epoch(position)) {
    std::int64_t const wanted = policy.window_size(position, left, world);
    if (wanted <= left || policy.data.size == 0) break;
    if (left == policy.data.size)
      refuse("drop_last would leave out all ", left, " samples, since an update takes ", wanted);
    position += left;
  }
  return position;
}

/// `plan_window` for a policy that has been validated, which may read a whole data set's lengths.
template <BatchSizePolicy P>
constexpr Window cut_window(P const& policy, std::int64_t position, int world, int rank,
                            std::int64_t most_micro_batches = max_window) {
  if (drops_last(policy)) position = next_whole_window(policy, position, world);
  Window window{position};
  std::int64_t const available = policy.data.left_in_epoch(position);
  if (available == 0) return window;
  window.samples = least<std::int64_t>(policy.window_size(position, available, world), available);
  check_batch("the batch policy's window", window.samples);
  for (std::int64_t at = position; at < window.end(); ++window.micro_batches) {
    if (window.micro_batches == most_micro_batches) {
      refuse("an update of ", window.samples, " samples has more than ", most_micro_batches,
             " micro-batches, which fp32 cannot sum accurately; make them larger");
    }
    std::int64_t const left = window.end() - at;
    auto const count = least<std::int64_t>(policy.micro_size(at, left), left);
    check_batch("the batch policy's micro-batch", count);
    if (window.micro_batches % world == rank) {
      window.share.push_back({window.micro_batches, at, count, policy.data});
    }
    at += count;
  }
  window.rounds = ceil_div(window.micro_batches, world);
  return window;
}

constexpr void check_rank(int rank, int world) {
  check_at_least("the world size", world, 1);
  if (rank < 0 || rank >= world) refuse("rank ", rank, " is outside a world of ", world);
}

}  // namespace detail

/// The update that starts at `position`, with `rank`'s share of it.
template <BatchSizePolicy P>
constexpr Window plan_window(P const& policy, std::int64_t position, int world = 1, int rank = 0) {
  detail::validate_plan(policy);
  detail::check_at_least("the position", position, 0);
  detail::check_rank(rank, world);
  return detail::cut_window(policy, position, world, rank);
}

/// Says how many ranks a window leaves idle, and which world sizes would waste nothing. Empty if no
/// rank is ever idle.
inline std::string idle_warning(Window const& window, int world) {
  std::int64_t const idle = window.rounds * world - window.micro_batches;
  if (idle == 0) return {};
  std::string low;
  std::string high;
  for (std::int64_t size = 1; size * size <= window.micro_batches; ++size) {
    std::int64_t const partner = window.micro_batches / size;
    if (partner * size != window.micro_batches) continue;
    low += detail::concat(size > 1 ? ", " : "", size);
    if (partner != size) high.insert(0, detail::concat(", ", partner));
  }
  return detail::concat("a global batch of ", window.samples, " samples makes ",
                        window.micro_batches, " micro-batches, so ", idle, " of ", world,
                        " ranks are idle", window.rounds > 1 ? " in the last round" : "",
                        "; world sizes that waste nothing: ", low, high);
}

}  // namespace keel

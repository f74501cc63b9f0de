#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <keel/policy/dataset.hpp>

namespace keel {

/// Says how many samples go into the update, and the micro-batch, that start at a position. Either
/// answer is cut to the `available` samples, and must be at least 1. If an optional `drop_last`
/// is true, an update that would be cut short by its epoch's end is left out.
template <class P>
concept BatchSizePolicy =
    std::copyable<P> && requires(P const policy, std::int64_t position, std::int64_t available) {
      { policy.data } -> std::convertible_to<Dataset>;
      { policy.window_size(position, available, 1) } -> std::convertible_to<std::int64_t>;
      { policy.micro_size(position, available) } -> std::convertible_to<std::int64_t>;
    };

namespace detail {

/// The most samples in one update. A plan lists an update's micro-batches, so it has to end.
inline constexpr std::int64_t max_window = std::int64_t{1} << 30;

template <BatchSizePolicy P>
constexpr bool drops_last([[maybe_unused]] P const& policy) {
  if constexpr (requires { policy.drop_last(); }) {
    return policy.drop_last();
  } else if constexpr (requires { policy.drop_last; }) {
    return policy.drop_last;
  } else {
    return false;
  }
}

constexpr void check_batch(std::string_view name, std::int64_t value) {
  if (value < 1 || value > max_window) refuse(name, " must be between 1 and 2^30, but is ", value);
}

}  // namespace detail

/// Every rank runs `steps` micro-batches an update, so the global batch follows the world size.
struct FixedAccumulation {
  std::int64_t steps = 1;
  std::int64_t micro = 1;  ///< Samples in a micro-batch.
  Dataset data = {};
  bool drop_last = false;  ///< Leave out an epoch's last update if it would be short.

  [[nodiscard]] std::string describe() const {
    return describe_settings("FixedAccumulation", {{"steps", steps}, {"micro", micro}});
  }
  constexpr void validate() const {
    detail::check_batch("FixedAccumulation.steps", steps);
    detail::check_batch("FixedAccumulation.micro", micro);
    detail::check_batch("FixedAccumulation.steps times micro", steps * micro);
  }
  [[nodiscard]] constexpr std::int64_t window_size(std::int64_t /*position*/,
                                                   std::int64_t /*available*/, int world) const {
    return steps * micro * world;
  }
  [[nodiscard]] constexpr std::int64_t micro_size(std::int64_t /*position*/,
                                                  std::int64_t /*available*/) const {
    return micro;
  }
};

/// Every update has exactly `samples`, on any number of ranks.
struct LockedGlobalBatch {
  std::int64_t samples = 0;
  std::int64_t micro = 1;  ///< The most samples in a micro-batch.
  Dataset data = {};
  bool drop_last = false;  ///< Leave out an epoch's last update if it would be short.

  [[nodiscard]] std::string describe() const {
    return describe_settings("LockedGlobalBatch", {{"samples", samples}, {"micro", micro}});
  }
  constexpr void validate() const {
    detail::check_batch("LockedGlobalBatch.samples", samples);
    detail::check_batch("LockedGlobalBatch.micro", micro);
  }
  [[nodiscard]] constexpr std::int64_t window_size(std::int64_t /*position*/,
                                                   std::int64_t /*available*/,
                                                   int /*world*/) const {
    return samples;
  }
  [[nodiscard]] constexpr std::int64_t micro_size(std::int64_t /*position*/,
                                                  std::int64_t /*available*/) const {
    return micro;
  }
};

/// A locked global batch that grows from `start` to `samples`, by `increment` at a time, evenly
/// over the run's first `ramp_samples` samples.
struct RampUp {
  std::int64_t start = 0;
  std::int64_t samples = 0;
  std::int64_t increment = 1;
  std::int64_t ramp_samples = 0;
  std::int64_t micro = 1;  ///< The most samples in a micro-batch.
  Dataset data = {};
  bool drop_last = false;  ///< Leave out an epoch's last update if it would be short.

  [[nodiscard]] std::string describe() const {
    return describe_settings("RampUp", {{"start", start},
                                        {"samples", samples},
                                        {"increment", increment},
                                        {"ramp_samples", ramp_samples},
                                        {"micro", micro}});
  }
  constexpr void validate() const {
    detail::check_batch("RampUp.start", start);
    detail::check_batch("RampUp.samples", samples);
    detail::check_at_least("RampUp.samples", samples, start);
    detail::check_batch("RampUp.increment", increment);
    detail::check_at_least("RampUp.ramp_samples", ramp_samples, 1);
    detail::check_batch("RampUp.micro", micro);
  }
  [[nodiscard]] constexpr std::int64_t window_size(std::int64_t position,
                                                   std::int64_t /*available*/,
                                                   int /*world*/) const {
    if (position >= ramp_samples) return samples;
    __extension__ using Wide = __int128;
    Wide const rises = detail::ceil_div(samples - start, increment);
    return start + static_cast<std::int64_t>(rises * position / ramp_samples) * increment;
  }
  [[nodiscard]] constexpr std::int64_t micro_size(std::int64_t /*position*/,
                                                  std::int64_t /*available*/) const {
    return micro;
  }
};

/// For samples of varying length: an update takes as many as fit in `tokens`, and a micro-batch as
/// many as fit in `micro_tokens`.
struct TokenBudget {
  std::int64_t tokens = 0;
  std::int64_t micro_tokens = 0;
  std::span<std::int32_t const> lengths = {};  ///< Of each sample in the data set. Borrowed.
  bool padded = false;  ///< A micro-batch costs its longest sample times its size.
  Dataset data = {};    ///< Its `size` is that of `lengths`.

  [[nodiscard]] std::string describe() const {
    std::uint64_t digest = 0;
    for (std::int32_t const length : lengths)
      digest = detail::mix(digest, static_cast<std::uint64_t>(length));
    return describe_settings("TokenBudget", {{"tokens", tokens},
                                             {"micro_tokens", micro_tokens},
                                             {"padded", padded},
                                             {"lengths (digest)", digest}});
  }
  constexpr void validate() const {
    detail::check_at_least("TokenBudget.micro_tokens", micro_tokens, 1);
    detail::check_at_least("TokenBudget.tokens", tokens, micro_tokens);
    if (lengths.empty() || std::ssize(lengths) != data.size) {
      detail::refuse("TokenBudget has ", lengths.size(), " lengths, and its data.size is ",
                     data.size, "; both must be the number of samples");
    }
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      if (lengths[i] >= 0 && lengths[i] <= micro_tokens) continue;
      detail::refuse("sample ", i, " has ", lengths[i], " tokens, but TokenBudget.micro_tokens is ",
                     micro_tokens);
    }
  }
  [[nodiscard]] constexpr std::int64_t window_size(std::int64_t position, std::int64_t available,
                                                   int /*world*/) const {
    return fitting(position, available, tokens, false);
  }
  [[nodiscard]] constexpr std::int64_t micro_size(std::int64_t position,
                                                  std::int64_t available) const {
    return fitting(position, available, micro_tokens, padded);
  }

 private:
  [[nodiscard]] constexpr std::int64_t fitting(std::int64_t position, std::int64_t available,
                                               std::int64_t budget, bool pad) const {
    std::int64_t count = 0;
    for (std::int64_t sum = 0, longest = 0; count < available; ++count) {
      std::int64_t const length = lengths[static_cast<std::size_t>(data.sample(position + count))];
      sum += length;
      longest = detail::greatest(longest, length);
      if ((pad ? longest * (count + 1) : sum) > budget) break;
    }
    return count;
  }
};

static_assert(BatchSizePolicy<FixedAccumulation> && BatchSizePolicy<LockedGlobalBatch> &&
              BatchSizePolicy<RampUp> && BatchSizePolicy<TokenBudget>);

}  // namespace keel

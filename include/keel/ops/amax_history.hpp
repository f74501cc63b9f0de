#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/core/scaling.hpp>

namespace keel {
namespace detail {

/// A back-end task that ends one period of an `AmaxHistory`.
struct AdvanceHistory {
  struct State {
    TensorScale scale;
    CastCounts counts;
    CastCounts last;
  };

  State* state;
  std::uint32_t* history;
  int length;
  int margin;
  std::uint32_t largest;

  KEEL_HD void once() const {
    CastCounts const seen = state->last = state->counts;
    state->counts = {};
    if (seen.elements == 0 || seen.non_finite > 0) return;
    std::uint32_t const top =
        push_amax(history, length, static_cast<std::uint32_t>(seen.amax_bits));
    if (top > 0) state->scale = scale_for(largest, top, margin);
  }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

}  // namespace detail

/// The settings of an `AmaxHistory`.
struct AmaxHistoryOptions {
  int length = 16;  ///< The steps that are remembered, up to 4,096.
  int margin = 0;   ///< The largest of them is scaled to the format's largest / 2^margin.
};

/// A delayed scale that no optimizer owns. It lives in the back end's memory, and starts at 1.
template <Fp8Type Code, Backend B>
class AmaxHistory {
 public:
  /// @throws std::invalid_argument for a `length` outside [1, 4096] or a `margin` outside [0, 32].
  explicit AmaxHistory(B backend, AmaxHistoryOptions options = {})
      : device_(backend),
        options_(checked(options)),
        memory_(device_, sizeof(State) + history_bytes(), detail::Lifetime::state) {
    device_.zero(memory_.data(), memory_.bytes());
    device_.store(&state()->scale, TensorScale{1, 1});
  }

  /// For `DelayedFp8`. The addresses never change.
  [[nodiscard]] DelayedScale<Code> scale() const { return {&state()->scale, &state()->counts}; }

  /// Enters the largest value that casts have met since the last call, and chooses the next scale,
  /// so finish with their codes first. If they met a non-finite value, or there was no cast, the
  /// history and the scale stay. It only enqueues, and can be captured.
  void advance() {
    device_.decide(detail::AdvanceHistory{state(), history(), options_.length, options_.margin,
                                          detail::FormatOf<Code>::largest},
                   0);
  }

  /// What casts met before the last `advance`. Waits.
  [[nodiscard]] CastCounts last_counts() const { return detail::fetch(device_, &state()->last); }

  /// The history, newest first: all that a checkpoint needs. Waits.
  [[nodiscard]] std::vector<float> amaxes() const {
    std::vector<float> values(static_cast<std::size_t>(options_.length));
    device_.download(values.data(), history(), history_bytes());
    return values;
  }

  /// Takes what `amaxes` gave, and chooses the scale from it.
  /// @throws std::invalid_argument for another length, or a negative or non-finite value.
  void restore(std::span<float const> values) {
    using namespace detail;
    if (std::ssize(values) != options_.length)
      refuse("AmaxHistory has ", options_.length, " entries, but was given ", values.size());
    std::uint32_t top = 0;
    for (float const& value : values) {
      std::uint32_t const bits = load_bits(&value);
      if (bits >= infinity_bits) refuse("an amax must be finite and not negative, but is ", value);
      top = greatest(top, bits);
    }
    State fresh{{1, 1}, {}, {}};
    if (top > 0) fresh.scale = scale_for(FormatOf<Code>::largest, top, options_.margin);
    device_.upload(state(), &fresh, sizeof fresh);
    device_.upload(history(), values.data(), history_bytes());
  }

 private:
  using State = detail::AdvanceHistory::State;

  static AmaxHistoryOptions checked(AmaxHistoryOptions options) {
    detail::check_setting("AmaxHistory's length", options.length,
                          options.length >= 1 && options.length <= 4096, "from 1 to 4096");
    detail::check_setting("AmaxHistory's margin", options.margin,
                          options.margin >= 0 && options.margin <= 32, "from 0 to 32");
    return options;
  }

  [[nodiscard]] std::size_t history_bytes() const {
    return static_cast<std::size_t>(options_.length) * sizeof(std::uint32_t);
  }
  [[nodiscard]] State* state() const { return static_cast<State*>(memory_.data()); }
  [[nodiscard]] std::uint32_t* history() const {
    return reinterpret_cast<std::uint32_t*>(state() + 1);
  }

  detail::Device<B> device_;
  AmaxHistoryOptions options_;
  detail::Buffer<B> memory_;
};

}  // namespace keel

#pragma once

#include <cstdint>
#include <string>

#include <keel/policy/detector.hpp>

namespace keel {
namespace detail {

KEEL_HD inline double distance(double a, double b) { return a > b ? a - b : b - a; }

/// A running level and spread in which no value counts for more than three spreads, so that one
/// outlier moves neither far.
struct RobustLevel {
  double level;
  double spread;  ///< The mean distance from the level.
  std::int64_t count;

  /// `size` is that of a usual value. One that is `repeated` does not show that there is less
  /// noise.
  KEEL_HD void add(double value, std::int64_t window, double size, bool repeated) {
    double const share = 1 / static_cast<double>(least(++count, window));
    double step = value - level;
    if (count > 4) {
      // The second term lets a series that has been constant move at all.
      double const limit = 3 * spread + 0.01 * size;
      if (limit > 0) step = detail::least(detail::greatest(step, -limit), limit);
    }
    level += share * step;
    if (count > 1 && !(repeated && distance(step, 0) < spread))
      spread += share * (distance(step, 0) - spread);
  }

  /// For values that are sizes themselves.
  KEEL_HD void add(double value, std::int64_t window) { add(value, window, level, false); }

  /// Whether `value` is above the level both by so many spreads and by `margin`.
  [[nodiscard]] KEEL_HD bool is_exceeded(double value, double deviations, double margin) const {
    return value - level > detail::greatest(deviations * spread, margin);
  }

  void fields(FieldVisitor auto&& field) {
    field("level", level);
    field("spread", spread);
    field("count", count);
  }
};

/// What a rise of the loss is measured against. The loss's own value will not do, because its zero
/// is arbitrary. `noise` is 0 if it is not known, and `progress` is how far the loss has fallen.
KEEL_HD inline double size_of_loss(double given, double noise, double progress) {
  constexpr double usual = 2;  // Of a cross-entropy.
  double const estimate = noise > 0 ? least(100 * noise, usual) : usual;
  return greatest(given > 0 ? given : estimate, progress / 3);
}

inline std::string describe_loss_size(char const* type, double size) {
  return size > 0 ? describe_settings(type, {{"loss_size", size}}) : "";
}

}  // namespace detail

/// Skips a step whose loss or gradient norm is far above its recent level. Adding a constant to
/// every loss changes no verdict.
struct SpikeGuard {
  double deviations = 7;         ///< A spike is so many mean deviations above the level.
  double loss_factor = 1.3;      ///< The rise is also at least this, less 1, times the loss's size.
  double norm_factor = 5;        ///< A norm is also at least this multiple of its level.
  std::int64_t window = 32;      ///< The steps that the level follows.
  std::int64_t warmup = 16;      ///< The steps to see before judging any.
  std::int64_t adopt_after = 5;  ///< After so many spikes in a row, the next is the new level.
  double loss_size = 0;  ///< How large the loss usually is; 0 to estimate that from its changes.

  /// The recent levels, and the spikes in a row.
  struct State {
    detail::RobustLevel loss;
    detail::RobustLevel norm;
    std::int64_t in_a_row;
    double first;  ///< The loss's level after the warm-up.
    double last;

    void fields(FieldVisitor auto&& field) {
      loss.fields(detail::within("loss.", field));
      norm.fields(detail::within("norm.", field));
      field("first", first);
      field("last", last);
      field("in_a_row", in_a_row);
    }
  };

  [[nodiscard]] static char const* name() { return "SpikeGuard"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"deviations", deviations},
                                      {"loss_factor", loss_factor},
                                      {"norm_factor", norm_factor},
                                      {"window", window},
                                      {"warmup", warmup},
                                      {"adopt_after", adopt_after}}) +
           detail::describe_loss_size(name(), loss_size);
  }
  void validate() const {
    using detail::check_at_least, detail::check_setting;
    check_setting("SpikeGuard.deviations", deviations, deviations > 0, "above 0");
    check_setting("SpikeGuard.loss_factor", loss_factor, loss_factor >= 1, "at least 1");
    check_setting("SpikeGuard.norm_factor", norm_factor, norm_factor >= 1, "at least 1");
    check_at_least("SpikeGuard.window", window, 2);
    check_at_least("SpikeGuard.warmup", warmup, 2);
    check_at_least("SpikeGuard.adopt_after", adopt_after, 1);
    check_setting("SpikeGuard.loss_size", loss_size, loss_size >= 0, "at least 0");
  }
  [[nodiscard]] static State start() { return {}; }

  [[nodiscard]] KEEL_HD Finding inspect(State& state, StepFacts const& facts) const {
    double const size =
        detail::size_of_loss(loss_size, state.loss.spread, state.first - state.loss.level);
    bool const loss_spike =
        facts.has_loss && state.loss.count >= warmup &&
        state.loss.is_exceeded(facts.loss, deviations, (loss_factor - 1) * size);
    bool const norm_spike =
        state.norm.count >= warmup &&
        state.norm.is_exceeded(facts.grad_norm, deviations, (norm_factor - 1) * state.norm.level);
    Finding finding;
    if (loss_spike || norm_spike) {
      if (++state.in_a_row <= adopt_after) {
        return loss_spike ? Finding(Cause::loss_spike, state.loss.level)
                          : Finding(Cause::norm_spike, state.norm.level);
      }
      // The old spread says nothing of the new level, so both are learnt afresh.
      if (loss_spike) state.loss = {};
      if (norm_spike) state.norm = {};
      finding.adopted = true;
    }
    state.in_a_row = 0;
    if (facts.has_loss) {
      bool const repeated = facts.loss == state.last;
      // A loss that has been constant has shown nothing of its noise.
      if (state.loss.count > 1 && state.loss.spread == 0 && !repeated) state.loss = {};
      state.loss.add(facts.loss, window, size, repeated);
      if (state.loss.count <= warmup) state.first = state.loss.level;
      state.last = facts.loss;
    }
    if (facts.grad_norm > 0) state.norm.add(facts.grad_norm, window);
    return finding;
  }
};

/// Reports a loss that has stayed well above its best level. It skips nothing, and needs steps to
/// be given their loss. Adding a constant to every loss changes no verdict.
struct DivergenceGuard {
  double rise = 0.15;       ///< The level must be above the best by this share of the loss's size.
  double deviations = 2.5;  ///< Also by so many of the usual changes from step to step.
  std::int64_t patience = 8;       ///< Both must hold for so many steps in a row.
  std::int64_t window = 16;        ///< The steps that the level follows.
  std::int64_t adopt_after = 200;  ///< After so many reports in a row, the level is the new usual.
  double loss_size = 0;  ///< How large the loss usually is; 0 to estimate that from its changes.

  /// The loss's level now, and the ones that it is held against.
  struct State {
    detail::RobustLevel loss;
    detail::RobustLevel noise;  ///< Of the change from step to step, while the loss is not rising.
    double last;
    double first;             ///< The level after the first window.
    double best;              ///< It creeps up to a level that stays above it.
    double usual;             ///< The best since the last adoption.
    std::int64_t quiet_step;  ///< The last at which the level was near the best.
    std::int64_t in_a_row;

    void fields(FieldVisitor auto&& field) {
      loss.fields(detail::within("loss.", field));
      noise.fields(detail::within("noise.", field));
      field("last", last);
      field("first", first);
      field("best", best);
      field("usual", usual);
      field("quiet_step", quiet_step);
      field("in_a_row", in_a_row);
    }
  };

  [[nodiscard]] static char const* name() { return "DivergenceGuard"; }
  [[nodiscard]] std::string describe() const {
    return describe_settings(name(), {{"rise", rise},
                                      {"deviations", deviations},
                                      {"patience", patience},
                                      {"window", window},
                                      {"adopt_after", adopt_after}}) +
           detail::describe_loss_size(name(), loss_size);
  }
  void validate() const {
    using detail::check_at_least, detail::check_setting;
    check_setting("DivergenceGuard.rise", rise, rise > 0, "above 0");
    check_setting("DivergenceGuard.deviations", deviations, deviations >= 0, "at least 0");
    check_at_least("DivergenceGuard.patience", patience, 1);
    check_at_least("DivergenceGuard.window", window, 2);
    check_at_least("DivergenceGuard.adopt_after", adopt_after, 1);
    check_setting("DivergenceGuard.loss_size", loss_size, loss_size >= 0, "at least 0");
  }
  [[nodiscard]] static State start() { return {}; }

  [[nodiscard]] KEEL_HD Finding inspect(State& state, StepFacts const& facts) const {
    if (!facts.has_loss) return {};
    // A few changes, or none, say little of the noise.
    double const noise = state.noise.count >= 4 ? state.noise.level : 0;
    double const size = detail::size_of_loss(loss_size, noise, state.first - state.usual);
    bool const repeated = state.loss.count > 0 && facts.loss == state.last;
    state.loss.add(facts.loss, window, size, repeated);
    double const level = state.loss.level;
    if (state.loss.count <= window) state.first = state.best = state.usual = level;
    state.best = detail::least(state.best, level);
    state.usual = detail::least(state.usual, level);

    double const climb = rise * size;
    double const margin = detail::greatest(climb, deviations * noise);
    // A diverging loss grows noisy, which must not raise the bar that it has to pass.
    std::int64_t const noise_window = 4 * detail::least(window, std::int64_t{1} << 60);
    if (state.loss.count > 1 && !repeated &&
        (state.noise.count < noise_window || level <= state.usual + climb))
      state.noise.add(detail::distance(facts.loss, state.last), noise_window);
    state.last = facts.loss;

    Finding finding;
    if (level <= state.best + margin / 4) {
      state.quiet_step = facts.step;
    } else {
      // The level trails the loss by a window.
      finding.rising_since = detail::greatest<std::int64_t>(state.quiet_step - window, 1);
      // A level that has settled higher is no climb, and must not date all later trouble.
      if (facts.step - state.quiet_step > adopt_after)
        state.best += (level - state.best) / (5 * static_cast<double>(adopt_after));
    }
    state.in_a_row = level > state.usual + margin ? state.in_a_row + 1 : 0;
    if (state.in_a_row - patience >= adopt_after) {
      state.usual = level;
      state.in_a_row = 0;
      finding.adopted = true;
    } else if (state.in_a_row >= patience) {
      finding.cause = Cause::divergence;
      finding.usual = state.usual;
    }
    return finding;
  }
};

static_assert(OverflowDetector<SpikeGuard> && OverflowDetector<DivergenceGuard>);

}  // namespace keel

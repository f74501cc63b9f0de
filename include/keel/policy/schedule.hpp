#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include <keel/math/elementary.hpp>
#include <keel/policy/detail/describe.hpp>

namespace keel {

/// Gives the factor by which every group's rate is multiplied in an update. Updates count from 0,
/// and skipped steps do not count. A resume says when an optional `total` has been reached.
///
/// An optional `decaying_from(update)` lets `start_decay` be called: it returns the schedule to
/// follow once the decay has been started at that update.
///
/// In most models below the factor rises in a line from `start` to 1 over `warmup` updates, then
/// decays to `floor` at update `total`, and stays there. `total` has no default.
template <class P>
concept Schedule =
    std::is_trivially_copyable_v<P> && requires(P const policy, std::int64_t update) {
      { policy.rate_factor(update) } -> std::convertible_to<double>;
    };

/// What a schedule counts; see `Counted`.
enum class ScheduleUnit : std::uint8_t { updates, samples, tokens };

/// The enumerator's name.
constexpr char const* name_of(ScheduleUnit unit) {
  if (unit == ScheduleUnit::samples) return "samples";
  return unit == ScheduleUnit::tokens ? "tokens" : "updates";
}

namespace detail {

/// The point at `fraction` of the way from `low` to 1.
KEEL_HD inline double towards_one(double low, double fraction) {
  return math::fma(1 - low, fraction, low);
}

KEEL_HD inline double ratio(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(greatest<std::int64_t>(whole, 1));
}

/// Half a cosine wave from 1 down to `floor`, after `done` of its `length` updates.
KEEL_HD inline double cosine_factor(double floor, std::int64_t done, std::int64_t length) {
  double const progress = ratio(done, length);
  return progress >= 1 ? floor : towards_one(floor, (1 + math::cospi_unit(progress)) / 2);
}

template <class S>
concept WarmsUp = requires(S schedule) { schedule.warmup + schedule.start; };

template <WarmsUp S>
KEEL_HD double warmup_factor(S const& schedule, std::int64_t update) {
  return towards_one(schedule.start, ratio(update, schedule.warmup));
}

template <WarmsUp S>
void check_schedule(std::string_view name, S const& schedule, std::int64_t least_warmup = 0) {
  check_at_least(concat(name, ".warmup"), schedule.warmup, least_warmup);
  check_setting(concat(name, ".start"), schedule.start, schedule.start >= 0, "at least 0");
  if constexpr (requires { schedule.total; }) {
    check_at_least(concat(name, ".total"), schedule.total, 1);
    check_setting(concat(name, ".floor"), schedule.floor,
                  schedule.floor >= 0 && schedule.floor <= 1,
                  "a fraction of the peak rate, between 0 and 1");
  }
}

/// A schedule's `total`, or 0 if it has none. Its factors tell nothing here, since a user's may
/// come from a table on the device.
template <Schedule S>
std::int64_t schedule_end([[maybe_unused]] S const& schedule) {
  if constexpr (requires { requires std::integral<decltype(schedule.total())>; }) {
    return static_cast<std::int64_t>(schedule.total());
  } else if constexpr (requires { requires std::integral<decltype(S::total)>; }) {
    return static_cast<std::int64_t>(schedule.total);
  } else {
    return 0;
  }
}

KEEL_DETAIL_ANY_SPACE
template <Schedule S>
KEEL_HD ScheduleUnit schedule_unit([[maybe_unused]] S const& schedule) {
  if constexpr (requires { requires std::same_as<decltype(schedule.counts()), ScheduleUnit>; }) {
    return schedule.counts();
  } else {
    return ScheduleUnit::updates;
  }
}

template <class S>
concept DecaysOnCall = requires(S const schedule, std::int64_t update) {
  { schedule.decaying_from(update) } -> Schedule;
};

/// A schedule that holds another may know only at run time.
template <Schedule S>
bool can_start_decay([[maybe_unused]] S const& schedule) {
  if constexpr (DecaysOnCall<S> && requires { schedule.can_start_decay(); }) {
    return schedule.can_start_decay();
  } else {
    return DecaysOnCall<S>;
  }
}

}  // namespace detail

/// The full rate, after a warm-up if there is one. The default.
struct ConstantRate {
  std::int64_t warmup = 0;
  double start = 0;

  [[nodiscard]] std::string describe() const {
    return describe_settings("ConstantRate", {{"warmup", warmup}, {"start", start}});
  }
  void validate() const { detail::check_schedule("ConstantRate", *this); }

  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    return update < warmup ? detail::warmup_factor(*this, update) : 1;
  }
};

/// Follows transformers' linear schedule.
struct LinearDecay {
  std::int64_t warmup = 0;
  std::int64_t total = 0;
  double floor = 0;
  double start = 0;

  [[nodiscard]] std::string describe() const {
    return describe_settings(
        "LinearDecay", {{"warmup", warmup}, {"start", start}, {"total", total}, {"floor", floor}});
  }
  void validate() const { detail::check_schedule("LinearDecay", *this); }

  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    if (update < warmup) return detail::warmup_factor(*this, update);
    if (update >= total) return floor;
    return detail::towards_one(floor, detail::ratio(total - update, total - warmup));
  }
};

/// Follows transformers' cosine schedule, but holds its floor where that one climbs again.
struct CosineDecay {
  std::int64_t warmup = 0;
  std::int64_t total = 0;
  double floor = 0;
  double start = 0;

  [[nodiscard]] std::string describe() const {
    return describe_settings(
        "CosineDecay", {{"warmup", warmup}, {"start", start}, {"total", total}, {"floor", floor}});
  }
  void validate() const { detail::check_schedule("CosineDecay", *this); }

  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    if (update < warmup) return detail::warmup_factor(*this, update);
    return detail::cosine_factor(floor, update - warmup, total - warmup);
  }
};

/// Follows fairseq's `polynomial_decay`.
struct PolynomialDecay {
  std::int64_t warmup = 0;
  std::int64_t total = 0;
  double floor = 0;
  double start = 0;
  double power = 1;

  [[nodiscard]] std::string describe() const {
    return describe_settings("PolynomialDecay", {{"warmup", warmup},
                                                 {"start", start},
                                                 {"total", total},
                                                 {"floor", floor},
                                                 {"power", power}});
  }
  void validate() const {
    detail::check_schedule("PolynomialDecay", *this);
    detail::check_setting("PolynomialDecay.power", power, power >= 0 && power <= 1024,
                          "between 0 and 1024");
  }

  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    if (warmup > 0 && update <= warmup) return detail::warmup_factor(*this, update);
    if (update >= total) return floor;
    double const remaining = detail::ratio(total - update, total - warmup);
    return detail::towards_one(floor, math::pow_unit(remaining, power));
  }
};

/// Follows fairseq's `inverse_sqrt`: sqrt(warmup / update) after a warm-up, which it must have.
struct InverseSqrtDecay {
  std::int64_t warmup = 0;
  double start = 0;

  [[nodiscard]] std::string describe() const {
    return describe_settings("InverseSqrtDecay", {{"warmup", warmup}, {"start", start}});
  }
  void validate() const { detail::check_schedule("InverseSqrtDecay", *this, 1); }

  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    if (update < warmup) return detail::warmup_factor(*this, update);
    return math::sqrt(detail::ratio(warmup, update));
  }
};

/// Follows transformers' `get_wsd_schedule`: rises from `floor` to 1 over `warmup` updates, stays
/// for `stable`, and falls to `floor` over `decay`. `start_decay` ends the stable part early.
struct WarmupStableDecay {
  /// The shape of a fall, as x goes from 0 to 1. A rise is its mirror image.
  enum class Curve : std::uint8_t {
    linear,          ///< 1 - x
    cosine,          ///< (1 + cos(pi x)) / 2
    one_minus_sqrt,  ///< 1 - sqrt(x)
  };

  /// As `stable`: until `start_decay` is called. No length may be greater.
  static constexpr std::int64_t open_ended = std::int64_t{1} << 61;

  std::int64_t warmup = 0;
  std::int64_t stable = open_ended;
  std::int64_t decay = 0;
  double floor = 0;
  Curve warmup_curve = Curve::linear;
  Curve decay_curve = Curve::cosine;

  [[nodiscard]] std::string describe() const {
    std::string const length = stable == open_ended ? "open_ended" : std::to_string(stable);
    return describe_settings("WarmupStableDecay", {{"warmup", warmup},
                                                   {"stable", length},
                                                   {"decay", decay},
                                                   {"floor", floor},
                                                   {"warmup_curve", curve_name(warmup_curve)},
                                                   {"decay_curve", curve_name(decay_curve)}});
  }
  void validate() const {
    check_length("WarmupStableDecay.warmup", warmup);
    check_length("WarmupStableDecay.stable", stable);
    check_length("WarmupStableDecay.decay", decay);
    detail::check_setting("WarmupStableDecay.floor", floor, floor >= 0 && floor <= 1,
                          "a fraction of the peak rate, between 0 and 1");
  }

  /// The update at which its decay ends, or 0 while it is open-ended.
  [[nodiscard]] std::int64_t total() const {
    return stable == open_ended ? 0 : warmup + stable + decay;
  }

  /// Not with a `decay` of 0, which would drop to the floor at once.
  [[nodiscard]] bool can_start_decay() const { return decay > 0; }

  /// The same schedule with a decay that starts at `update`, unless its own starts earlier. Within
  /// the warm-up, it falls from the level that has been reached.
  [[nodiscard]] KEEL_HD WarmupStableDecay decaying_from(std::int64_t update) const {
    WarmupStableDecay early = *this;
    early.stable = detail::least(stable, update - warmup);
    return early;
  }

  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    std::int64_t const risen = detail::least(update, warmup + stable);
    double level = risen < warmup ? height(warmup_curve, detail::ratio(warmup - risen, warmup)) : 1;
    if (std::int64_t const fallen = update - warmup - stable; fallen >= 0)
      level *= fallen < decay ? height(decay_curve, detail::ratio(fallen, decay)) : 0;
    return detail::towards_one(floor, level);
  }

 private:
  KEEL_HD static double height(Curve curve, double x) {
    if (curve == Curve::cosine) return (1 + math::cospi_unit(x)) / 2;
    return 1 - (curve == Curve::linear ? x : math::sqrt(x));
  }

  static char const* curve_name(Curve curve) {
    if (curve == Curve::cosine) return "cosine";
    return curve == Curve::linear ? "linear" : "one_minus_sqrt";
  }

  static void check_length(char const* name, std::int64_t length) {
    if (length < 0 || length > open_ended)
      detail::refuse(name, " must be between 0 and 2^61, but is ", length);
  }
};

/// Any schedule with its lengths in samples or tokens: it is given the number of those in the steps
/// applied so far, in place of the number of updates. An `Optimizer` needs `set_batch` for that.
template <Schedule S>
struct Counted {
  ScheduleUnit unit = ScheduleUnit::updates;
  S schedule = {};

  [[nodiscard]] std::string describe() const {
    if (unit == ScheduleUnit::updates) return detail::describe(schedule);
    return detail::describe(schedule) + describe_settings("Counted", {{"unit", name_of(unit)}});
  }
  void validate() const {
    detail::validate(schedule);
    if (ScheduleUnit const own = detail::schedule_unit(schedule);
        own != ScheduleUnit::updates && own != unit) {
      detail::refuse("Counted.unit is ", name_of(unit), ", but its schedule already counts ",
                     name_of(own));
    }
  }

  /// Its `unit`.
  [[nodiscard]] KEEL_HD ScheduleUnit counts() const { return unit; }
  /// The count at which its schedule ends, or 0 if it has no end.
  [[nodiscard]] std::int64_t total() const { return detail::schedule_end(schedule); }
  /// Whether its schedule allows `start_decay`.
  [[nodiscard]] bool can_start_decay() const { return detail::can_start_decay(schedule); }

  /// Its schedule's.
  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD auto decaying_from(std::int64_t count) const
    requires detail::DecaysOnCall<S>
  {
    return schedule.decaying_from(count);
  }

  KEEL_DETAIL_ANY_SPACE
  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t count) const {
    return schedule.rate_factor(count);
  }
};

template <Schedule S>
Counted(ScheduleUnit, S) -> Counted<S>;

static_assert(Schedule<ConstantRate> && Schedule<LinearDecay> && Schedule<CosineDecay> &&
              Schedule<PolynomialDecay> && Schedule<InverseSqrtDecay> &&
              Schedule<WarmupStableDecay> && Schedule<Counted<ConstantRate>>);

}  // namespace keel

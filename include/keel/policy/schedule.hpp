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
/// In the models below the factor rises in a line from `start` to 1 over `warmup` updates, then
/// decays to `floor` at update `total`, and stays there. `total` has no default.
template <class P>
concept Schedule =
    std::is_trivially_copyable_v<P> && requires(P const policy, std::int64_t update) {
      { policy.rate_factor(update) } -> std::convertible_to<double>;
    };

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

static_assert(Schedule<ConstantRate> && Schedule<LinearDecay> && Schedule<CosineDecay> &&
              Schedule<PolynomialDecay> && Schedule<InverseSqrtDecay>);

}  // namespace keel

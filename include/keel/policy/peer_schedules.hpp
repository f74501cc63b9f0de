#pragma once

#include <cstdint>
#include <string>

#include <keel/policy/detail/describe.hpp>
#include <keel/policy/schedule.hpp>

// Schedules that follow other trainers' update for update, oddities included.
namespace keel {

/// DeepSpeed's `WarmupLR`, `WarmupDecayLR` and `WarmupCosineLR`. They lag one update, so updates 0
/// and 1 both use `start`, except that the cosine one begins at 0.
struct DeepSpeedSchedule {
  /// What follows the warm-up, which picks one of the three.
  enum class Decay : std::uint8_t { none, linear, cosine };

  Decay decay = Decay::none;
  std::int64_t warmup = 0;  ///< 1 counts as 2. With 0, which DeepSpeed refuses, there is none.
  std::int64_t total = 0;   ///< A decay needs it.
  double floor = 0;         ///< The factor that a decay ends at.
  double start = 0;         ///< The factor that the warm-up begins at.
  bool log_warmup = true;   ///< Whether the rise is logarithmic, or a line.

  [[nodiscard]] std::string describe() const {
    char const* const decays[] = {"none", "linear", "cosine"};
    return describe_settings("DeepSpeedSchedule", {{"decay", decays[static_cast<int>(decay)]},
                                                   {"warmup", warmup},
                                                   {"total", total},
                                                   {"floor", floor},
                                                   {"start", start},
                                                   {"log_warmup", log_warmup}});
  }

  void validate() const {
    detail::check_at_least("DeepSpeedSchedule.warmup", warmup, 0);
    detail::check_at_least("DeepSpeedSchedule.total", total, decay == Decay::none ? 0 : 1);
    detail::check_setting("DeepSpeedSchedule.floor", floor, floor >= 0, "at least 0");
    detail::check_setting("DeepSpeedSchedule.start", start, start >= 0, "at least 0");
  }

  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    std::int64_t const rise = warmup == 1 ? 2 : warmup;
    auto const lagged = detail::greatest<std::int64_t>(update - 1, 0);
    if (lagged < rise) {
      if (update == 0 && decay == Decay::cosine) return 0;
      return detail::towards_one(start, log_warmup ? math::log2i(lagged + 1) / math::log2i(rise)
                                                   : detail::ratio(lagged, rise));
    }
    if (decay == Decay::none) return 1;
    if (decay == Decay::linear) {
      if (lagged >= total) return floor;
      return detail::towards_one(floor, detail::ratio(total - lagged, total - rise));
    }
    return detail::cosine_factor(floor, update - rise, total - rise);
  }
};

static_assert(Schedule<DeepSpeedSchedule>);

}  // namespace keel

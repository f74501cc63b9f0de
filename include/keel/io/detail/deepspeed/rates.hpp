#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include <keel/io/detail/deepspeed/source.hpp>

// The learning rates, on which the optimizer and the scheduler both have a say.
namespace keel::detail::deepspeed {

/// Where the file has no optimizer, the program's values take its place.
inline double read_parameter(Source& source, std::string_view name, double implied,
                             void (*check)(std::string_view, double), Field<double> field) {
  std::string const key = concat("optimizer.params.", name);
  auto const usual = source.options.defaults.*field;
  if (source.has("optimizer.type") || !usual || source.options.overrides.*field) {
    return source.real(key, implied, check, field);
  }
  check(key, *usual);
  return source.record(key, Found{*usual, Origin::program});
}

class Rates {
 public:
  /// Muon's, and the other tensors': the order of DeepSpeed's groups.
  using Halves = std::array<double, 2>;

  Rates(Source& source, std::string_view scheduler) : source_(source), scheduler_(scheduler) {}

  /// The peak rate of an optimizer that has one.
  double read_peak() {
    std::optional<double> const peak = schedulers_peak();
    std::optional<double> const own = source_.written<double>(lr_key);
    if (peak) check_coefficient(max_key, *peak);
    if (peak && !source_.options.overrides.lr) {
      Origin const origin = source_.has(max_key) ? Origin::file : Origin::implied;
      lr_ = source_.record(lr_key, Found{*peak, origin});
      if (own != peak && (own || origin == Origin::implied)) warn_replaced(lr_key, *peak);
    } else {
      lr_ = read_parameter(source_, "lr", usual_lr, check_coefficient, &DeepSpeedValues::lr);
      if (peak && peak != lr_ && source_.has(max_key)) {
        source_.overridden(max_key, to_json(*peak), to_json(lr_));
      }
    }
    files_peak_ = peak.value_or(own.value_or(lr_));
    return lr_;
  }

  /// Muon's two peaks. Each is the scheduler's, or else its own key's, or else `lr`.
  Halves read_halves() {
    constexpr std::array keys{"optimizer.params.muon_lr", "optimizer.params.adam_lr"};
    constexpr Halves usual{0.02, 3e-4};
    bool const listed = absolute() && is_pair(max_key);
    bool const replaced = listed || schedulers_peak();
    bool const overridden = source_.options.overrides.lr.has_value();
    std::array const own{source_.written<double>(keys[0]), source_.written<double>(keys[1])};

    std::optional<Found<double>> shared;
    if (replaced ? !listed : !(own[0] && own[1]) && (overridden || source_.has(lr_key))) {
      shared = {read_peak(), Origin::implied};
      if (source_.config.settings.back().origin == Origin::unresolved)
        shared->origin = Origin::unresolved;
    } else if (overridden) {
      source_.config.ignored.emplace_back("the program's lr: the file gives both of Muon's rates");
    }

    Halves peaks{};
    for (std::size_t half = 0; half < 2; ++half) {
      std::optional<double> const its = own[half];
      Found rate = shared.value_or(Found{usual[half], Origin::implied});
      if (listed) {
        rate = {read_member(max_key, half), Origin::file};
      } else if (its && !replaced) {
        rate = {*its, Origin::file};
      }
      check_coefficient(keys[half], rate.value);
      peaks[half] = source_.record(keys[half], rate);
      files_halves_[half] = shared && (replaced || !its) ? files_peak_ : rate.value;
      if (its && its != files_halves_[half]) warn_replaced(keys[half], files_halves_[half]);
    }
    halves_ = true;
    lr_ = peaks[0];
    files_peak_ = files_halves_[0];
    return peaks;
  }

  /// A fraction of the file's own peak, so an overriding rate moves the whole schedule.
  double read_lowest_ratio() {
    if (halves_ && is_pair(min_key)) {
      Halves const lowest{read_member(min_key, 0), read_member(min_key, 1)};
      for (std::size_t half = 0; half < 2; ++half)
        source_.record(concat(min_key, "[", half, "]"), Found{lowest[half], Origin::file});
      return common_ratio(lowest);
    }
    Found lowest = source_.find(min_key, 0.0);
    check_coefficient(min_key, lowest.value);
    double const ratio =
        halves_ ? common_ratio({lowest.value, lowest.value}) : ratio_of(lowest.value, files_peak_);
    if (ratio > 0 && lr_ != files_peak_) lowest = {ratio * lr_, Origin::implied};
    check_coefficient(min_key, lowest.value);
    source_.record(min_key, lowest);
    return ratio;
  }

 private:
  static constexpr char const* lr_key = "optimizer.params.lr";
  static constexpr char const* min_key = "scheduler.params.warmup_min_lr";
  static constexpr char const* max_key = "scheduler.params.warmup_max_lr";
  static constexpr double usual_lr = 1e-3;

  /// These two give rates, not ratios, and the optimizer's gives way to them.
  [[nodiscard]] bool absolute() const {
    return scheduler_ == "WarmupLR" || scheduler_ == "WarmupDecayLR";
  }

  std::optional<double> schedulers_peak() {
    if (scheduler_ == "WarmupDecayLR" && !source_.has(max_key)) return usual_lr;
    return absolute() ? source_.written<double>(max_key) : std::nullopt;
  }

  void warn_replaced(std::string_view key, double peak) {
    source_.warn("the peak rate is ", peak, ", from ", max_key,
                 source_.has(max_key) ? "" : " by default", "; as in DeepSpeed, ", key,
                 " has no effect");
  }

  /// Whether a key has a value for each half.
  bool is_pair(std::string_view key) {
    JsonNode const* const node = source_.read(key);
    if (node == nullptr || node->kind != JsonNode::Kind::list) return false;
    if (node->members.size() == 2) return true;
    refuse(key, " must be one rate, or Muon's and then Adam's, but is ", node->shown());
  }

  double read_member(std::string_view list, std::size_t half) {
    std::string const key = concat(list, "[", half, "]");
    auto const rate = convert<double>(key, source_.peek(list)->members[half]);
    check_coefficient(key, rate);
    return rate;
  }

  static double ratio_of(double lowest, double peak) {
    if (lowest > 0 && peak <= 0) refuse(min_key, " is ", lowest, ", but the peak rate is ", peak);
    return lowest > 0 ? lowest / peak : 0;
  }

  /// One schedule serves all groups.
  [[nodiscard]] double common_ratio(Halves const& lowest) const {
    double const muon = ratio_of(lowest[0], files_halves_[0]);
    double const adam = ratio_of(lowest[1], files_halves_[1]);
    if (std::abs(muon - adam) <= 1e-9 * muon) return muon;
    refuse(min_key, " is ", muon, " of Muon's peak rate and ", adam,
           " of Adam's, but keel's groups share a schedule; give 0, or two rates in proportion");
  }

  Source& source_;
  std::string_view scheduler_;
  double lr_ = 0;
  double files_peak_ = 0;  ///< Before any override.
  bool halves_ = false;
  Halves files_halves_{};
};

}  // namespace keel::detail::deepspeed

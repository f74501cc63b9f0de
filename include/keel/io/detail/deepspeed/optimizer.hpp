#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include <keel/io/detail/deepspeed/source.hpp>

// The optimizer and the scheduler, which share the learning rate, and clipping.
namespace keel::detail::deepspeed {

class Optimization {
 public:
  /// Reads the two types alone: one that keel lacks is a better error than its parameters.
  explicit Optimization(Source& source)
      : source_(source),
        optimizer_(read_type("optimizer", {"Adam", "AdamW", "SGD", "Lion"})),
        scheduler_(read_type("scheduler", {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"})) {}

  void read() {
    DeepSpeedOptions const& options = source_.options;
    source_.config.steps = options.overrides.total_steps ? options.overrides.total_steps
                                                         : options.defaults.total_steps;
    read_rule();
    std::visit([](auto const& rule) { rule.validate(); }, source_.config.rule);
    source_.config.schedule = scheduler_.empty() ? AnySchedule(programs_warmup()) : read_schedule();
    read_clip();
  }

 private:
  using Values = DeepSpeedValues;
  using Decay = DeepSpeedSchedule::Decay;

  static constexpr char const* lr_key = "optimizer.params.lr";
  static constexpr char const* max_key = "scheduler.params.warmup_max_lr";
  static constexpr double usual_lr = 1e-3;

  std::string_view read_type(std::string_view section,
                             std::initializer_list<std::string_view> names) {
    std::string_view const type = source_.choice(concat(section, ".type"), names);
    JsonNode const* const params = source_.peek(concat(section, ".params"));
    if (type.empty() && params != nullptr) {
      source_.warn(section, " has params but no type, so DeepSpeed ignores them",
                   section == "optimizer" ? "; keel gives them to AdamW" : ", and so does keel");
    }
    return type;
  }

  /// Where the file has no optimizer, the program's values take its place.
  double setting(std::string_view name, double implied, void (*check)(std::string_view, double),
                 Field<double> field) {
    std::string const key = concat("optimizer.params.", name);
    auto const usual = source_.options.defaults.*field;
    if (!optimizer_.empty() || !usual || source_.options.overrides.*field) {
      return source_.real(key, implied, check, field);
    }
    check(key, *usual);
    return source_.record(key, Found{*usual, Origin::program});
  }

  void list_unused(std::string_view name, Field<double> field) {
    if (source_.options.overrides.*field)
      source_.config.ignored.push_back(
          concat("the program's ", name, ": ", optimizer_, " has no such setting"));
  }

  void read_rule() {
    bool const l2 =
        optimizer_ == "Adam" && source_.written<bool>("optimizer.params.adam_w_mode") == false;
    bool const adamw = optimizer_.empty() || (optimizer_.starts_with("Adam") && !l2);
    source_.record_word("optimizer.type", adamw ? "AdamW" : optimizer_,
                        optimizer_.empty() ? Origin::implied : Origin::file);
    read_rate();
    // DeepSpeed's own optimizers have no decay unless it is asked for; PyTorch's AdamW has.
    bool const torch = adamw && source_.written<bool>("optimizer.params.torch_adam") == true;
    double const decay =
        setting("weight_decay", torch || optimizer_.empty() ? AdamW{}.weight_decay : 0,
                check_coefficient, &Values::weight_decay);
    auto& rule = source_.config.rule;
    if (optimizer_ == "SGD") {
      list_unused("beta1", &Values::beta1);
      list_unused("beta2", &Values::beta2);
      list_unused("eps", &Values::eps);
      rule = Sgd{lr_, source_.real("optimizer.params.momentum", 0, check_beta), decay,
                 source_.flag("optimizer.params.nesterov", false)};
      return;
    }
    JsonNode const* const betas = source_.read("optimizer.params.betas");
    if (betas != nullptr && betas->members.size() != 2 && betas->word() != "auto") {
      refuse("optimizer.params.betas must be a list of 2 numbers, but is ", betas->shown());
    }
    double const beta1 = setting("betas[0]", 0.9, check_beta, &Values::beta1);
    double const beta2 = setting("betas[1]", 0.999, check_beta, &Values::beta2);
    if (optimizer_ == "Lion") {
      list_unused("eps", &Values::eps);
      rule = Lion{lr_, beta1, beta2, decay};
      return;
    }
    double const eps = setting("eps", 1e-8, check_coefficient, &Values::eps);
    if (l2) {
      rule = Adam{lr_, beta1, beta2, eps, decay};
      return;
    }
    rule = AdamW{lr_, beta1, beta2, eps, decay};
    if (optimizer_.empty())
      source_.warn("the file names no optimizer, so it is AdamW with lr ", lr_);
    if (optimizer_ == "Adam" && decay > 0 && !source_.has("optimizer.params.adam_w_mode")) {
      source_.warn("optimizer.type Adam means AdamW, as in DeepSpeed; for L2 decay, set ",
                   "optimizer.params.adam_w_mode to false");
    }
  }

  /// `WarmupLR` and `WarmupDecayLR` give rates, not ratios, and the optimizer's gives way to them.
  void read_rate() {
    bool const absolute = scheduler_ == "WarmupLR" || scheduler_ == "WarmupDecayLR";
    std::optional<double> peak = absolute ? source_.written<double>(max_key) : std::nullopt;
    if (scheduler_ == "WarmupDecayLR" && !source_.has(max_key)) peak = usual_lr;
    std::optional<double> const own = source_.written<double>(lr_key);
    if (peak) check_coefficient(max_key, *peak);
    if (peak && !source_.options.overrides.lr) {
      Origin const origin = source_.has(max_key) ? Origin::file : Origin::implied;
      lr_ = source_.record(lr_key, Found{*peak, origin});
      if (own != peak && (own || origin == Origin::implied)) {
        source_.warn("the peak rate is ", *peak, ", from ", max_key,
                     origin == Origin::implied ? " by default" : "", "; as in DeepSpeed, ", lr_key,
                     " has no effect");
      }
    } else {
      lr_ = setting("lr", usual_lr, check_coefficient, &Values::lr);
      if (peak && peak != lr_ && source_.has(max_key)) {
        source_.overridden(max_key, to_json(*peak), to_json(lr_));
      }
    }
    files_peak_ = peak.value_or(own.value_or(lr_));
  }

  /// With no scheduler in the file, an overriding warm-up is a line from 0.
  ConstantRate programs_warmup() {
    if (!source_.options.overrides.warmup_steps) return {};
    return {.warmup = source_.whole("scheduler.params.warmup_num_steps", 0, 0, max_whole,
                                    &Values::warmup_steps)};
  }

  /// DeepSpeed warns of a type that it does not know, and takes the logarithmic one.
  bool read_log_warmup() {
    constexpr char const* key = "scheduler.params.warmup_type";
    JsonNode const* const node = source_.read(key);
    std::string const type = node != nullptr ? node->word() : "auto";
    bool const known = type == "log" || type == "linear";
    if (!known && type != "auto") {
      source_.warn(key, " is ", node->shown(),
                   ", which is neither log nor linear; as in DeepSpeed, it is log");
    } else if (type == "linear" && node->text != type) {
      source_.warn(key, " is ", node->shown(),
                   ", which keel takes as linear, but DeepSpeed as log");
    }
    source_.record_word(key, known ? type : "log", known ? Origin::file : Origin::implied);
    return type != "linear";
  }

  DeepSpeedSchedule read_schedule() {
    source_.record_word("scheduler.type", scheduler_, Origin::file);
    DeepSpeedSchedule schedule;
    constexpr char const* warmup_key = "scheduler.params.warmup_num_steps";
    schedule.warmup = source_.whole(warmup_key, 1000, 0, max_whole, &Values::warmup_steps);
    bool const warmup_known = source_.config.settings.back().origin != Origin::unresolved;
    schedule.log_warmup = read_log_warmup();
    if (scheduler_ == "WarmupCosineLR") {
      schedule.decay = Decay::cosine;
      schedule.start = source_.real("scheduler.params.warmup_min_ratio", 0, check_coefficient);
      schedule.floor = source_.real("scheduler.params.cos_min_ratio", 1e-4, check_coefficient);
    } else {
      schedule.decay = scheduler_ == "WarmupLR" ? Decay::none : Decay::linear;
      schedule.floor = schedule.start = read_lowest_ratio();
    }
    if (schedule.decay != Decay::none) schedule.total = read_total();
    schedule.validate();
    if (auto const steps = source_.config.steps;
        warmup_known && steps && schedule.warmup >= *steps) {
      source_.warn("the warm-up of ", schedule.warmup, " steps (", warmup_key,
                   ") lasts the whole run of ", *steps, ", so the rate never reaches its peak");
    }
    return schedule;
  }

  /// A fraction of the file's own peak, so an overriding rate moves the whole schedule.
  double read_lowest_ratio() {
    constexpr char const* key = "scheduler.params.warmup_min_lr";
    Found lowest = source_.find(key, 0.0);
    check_coefficient(key, lowest.value);
    if (lowest.value > 0 && files_peak_ <= 0) {
      refuse(key, " is ", lowest.value, ", but the peak rate is ", files_peak_);
    }
    double const ratio = lowest.value > 0 ? lowest.value / files_peak_ : 0;
    if (ratio > 0 && lr_ != files_peak_) lowest = {ratio * lr_, Origin::implied};
    check_coefficient(key, lowest.value);
    source_.record(key, lowest);
    return ratio;
  }

  std::int64_t read_total() {
    constexpr char const* key = "scheduler.params.total_num_steps";
    auto& steps = source_.config.steps;
    Found total = source_.find(key, steps.value_or(1), &Values::total_steps);
    // DeepSpeed has no default for it.
    if (total.origin == Origin::implied)
      total.origin = steps ? Origin::program : Origin::unresolved;
    if (total.value < 1 && total.origin == Origin::file) {
      source_.warn(key, " is ", total.value,
                   ", so the rate falls to its floor right after the warm-up");
      return source_.record(key, Found<std::int64_t>{1, Origin::implied});
    }
    check_range(key, total.value, 1, max_whole);
    if (total.origin != Origin::unresolved) steps = total.value;
    return source_.record(key, total);
  }

  void read_clip() {
    std::string_view const key =
        source_.name_in_use({"gradient_clipping", "optimizer.params.max_grad_norm"});
    bool const by_default = source_.options.clip_by_default;
    Found limit = source_.find(key, by_default ? 1.0 : 0.0, &Values::max_norm);
    if (limit.origin == Origin::implied && !by_default) {
      source_.warn(
          "with no gradient_clipping, keel does not clip, but DeepSpeed clips at 1.0 since its PR "
          "8068; ",
          "give that key, or the option clip_by_default");
    }
    if (limit.origin == Origin::file && limit.value < 0) {
      source_.warn(key, " is ", limit.value, ", which as in DeepSpeed means no clipping");
      limit.value = 0;
    }
    check_setting(key, limit.value, limit.value >= 0, "at least 0, where 0 means no clipping");
    if (source_.record("gradient_clipping", limit) > 0) {
      source_.config.clip = ClipNorm{.max_norm = limit.value};
    }
  }

  Source& source_;
  std::string_view optimizer_;
  std::string_view scheduler_;
  double lr_ = 0;
  double files_peak_ = 0;
};

}  // namespace keel::detail::deepspeed

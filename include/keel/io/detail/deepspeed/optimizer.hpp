#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>

#include <keel/io/detail/deepspeed/rates.hpp>
#include <keel/io/detail/deepspeed/source.hpp>

// The optimizer, the scheduler and clipping.
namespace keel::detail::deepspeed {

class Optimization {
 public:
  /// Reads the two types alone: one that keel lacks is a better error than its parameters.
  explicit Optimization(Source& source)
      : source_(source),
        optimizer_(read_type("optimizer", {"Adam", "AdamW", "SGD", "Lion", "Lamb", "Muon"})),
        scheduler_(read_type("scheduler", {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"})),
        rates_(source, scheduler_) {}

  /// The optimizer's; empty if the file has none.
  [[nodiscard]] std::string_view type() const { return optimizer_; }

  void read() {
    DeepSpeedOptions const& options = source_.options;
    source_.config.steps = options.overrides.total_steps ? options.overrides.total_steps
                                                         : options.defaults.total_steps;
    source_.config.rule = read_rule();
    std::visit([](auto const& rule) { rule.validate(); }, source_.config.rule);
    source_.config.schedule = scheduler_.empty() ? AnySchedule(programs_warmup()) : read_schedule();
    warn_of_sharding(read_clip());
  }

 private:
  using Values = DeepSpeedValues;
  using Rule = decltype(AnyDeepSpeedConfig::rule);
  using Decay = DeepSpeedSchedule::Decay;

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

  void list_unused(std::string_view name, Field<double> field) {
    if (source_.options.overrides.*field)
      source_.config.ignored.push_back(
          concat("the program's ", name, ": ", optimizer_, " has no such setting"));
  }

  double read_decay(double implied) {
    return read_parameter(source_, "weight_decay", implied, check_coefficient,
                          &Values::weight_decay);
  }

  double read_eps(double implied) {
    return read_parameter(source_, "eps", implied, check_coefficient, &Values::eps);
  }

  std::pair<double, double> read_betas(double implied_second) {
    JsonNode const* const betas = source_.read("optimizer.params.betas");
    if (betas != nullptr && betas->members.size() != 2 && betas->word() != "auto") {
      refuse("optimizer.params.betas must be a list of 2 numbers, but is ", betas->shown());
    }
    return {read_parameter(source_, "betas[0]", 0.9, check_beta, &Values::beta1),
            read_parameter(source_, "betas[1]", implied_second, check_beta, &Values::beta2)};
  }

  Rule read_rule() {
    bool const l2 =
        optimizer_ == "Adam" && source_.written<bool>("optimizer.params.adam_w_mode") == false;
    bool const adamw = optimizer_.empty() || (optimizer_.starts_with("Adam") && !l2);
    source_.record_word("optimizer.type", adamw ? "AdamW" : optimizer_,
                        optimizer_.empty() ? Origin::implied : Origin::file);
    if (optimizer_ == "Lamb") return read_lamb();
    if (optimizer_ == "Muon") return read_muon();
    double const lr = rates_.read_peak();
    // DeepSpeed's own optimizers have no decay unless it is asked for; PyTorch's AdamW has.
    bool const torch = adamw && source_.written<bool>("optimizer.params.torch_adam") == true;
    double const decay = read_decay(torch || optimizer_.empty() ? AdamW{}.weight_decay : 0);
    if (optimizer_ == "SGD") {
      list_unused("beta1", &Values::beta1);
      list_unused("beta2", &Values::beta2);
      list_unused("eps", &Values::eps);
      return Sgd{lr, source_.real("optimizer.params.momentum", 0, check_beta), decay,
                 source_.flag("optimizer.params.nesterov", false)};
    }
    auto const [beta1, beta2] = read_betas(0.999);
    if (optimizer_ == "Lion") {
      list_unused("eps", &Values::eps);
      return Lion{lr, beta1, beta2, decay};
    }
    double const eps = read_eps(1e-8);
    if (l2) return Adam{lr, beta1, beta2, eps, decay};
    if (optimizer_.empty())
      source_.warn("the file names no optimizer, so it is AdamW with lr ", lr);
    if (optimizer_ == "Adam" && decay > 0 && !source_.has("optimizer.params.adam_w_mode")) {
      source_.warn("optimizer.type Adam means AdamW, as in DeepSpeed; for L2 decay, set ",
                   "optimizer.params.adam_w_mode to false");
    }
    return AdamW{lr, beta1, beta2, eps, decay};
  }

  Lamb read_lamb() {
    Lamb lamb{.lr = rates_.read_peak(), .weight_decay = read_decay(0), .always_adapt = true};
    std::tie(lamb.beta1, lamb.beta2) = read_betas(0.999);
    lamb.eps = read_eps(1e-8);
    lamb.eps_inside_sqrt = source_.flag("optimizer.params.eps_inside_sqrt", false);
    bool const corrects = source_.flag("optimizer.params.bias_correction", true);
    lamb.bias_correction = corrects ? BiasCorrection::rate : BiasCorrection::none;
    lamb.min_trust = source_.real("optimizer.params.min_coeff", 0.01, check_coefficient);
    lamb.max_trust = source_.real("optimizer.params.max_coeff", 10, check_max_trust);
    check_setting("optimizer.params.min_coeff", lamb.min_trust, lamb.min_trust <= lamb.max_trust,
                  concat("at most max_coeff, ", lamb.max_trust));
    return lamb;
  }

  Rule read_muon() {
    auto const [muon_lr, adam_lr] = rates_.read_halves();
    double const decay = read_decay(0);
    Muon const muon{muon_lr, source_.real("optimizer.params.momentum", 0.95, check_beta), decay};
    auto const [beta1, beta2] = read_betas(0.95);
    double const eps = read_eps(1e-10);
    constexpr char const* method = "optimizer.params.ns_method";
    if (!source_.choice(method, {"gram", "standard"}).empty())
      source_.config.ignored.push_back(concat(method, ": the methods differ only in rounding"));
    if (source_.written<bool>("optimizer.params.nesterov") == false)
      source_.warn("optimizer.params.nesterov is false, but as in DeepSpeed, Muon always has it");
    // With no decay the two are the same, and more programs are built for AdamW.
    if (source_.flag("optimizer.params.adam_w_mode", true) || decay == 0)
      return MuonWith<AdamW>{muon, {adam_lr, beta1, beta2, eps, decay}};
    return MuonWith<Adam>{muon, {adam_lr, beta1, beta2, eps, decay}};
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
      schedule.floor = schedule.start = rates_.read_lowest_ratio();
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

  /// Returns whether there is one.
  bool read_clip() {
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
    if (source_.record("gradient_clipping", limit) == 0) return false;
    source_.config.clip = ClipNorm{.max_norm = limit.value};
    return true;
  }

  /// In keel a stage changes no result. In DeepSpeed it does, for these two.
  void warn_of_sharding(bool clips) {
    Sharding const& sharding = source_.config.sharding;
    if (optimizer_ == "Lamb" && sharding.stage > 0) {
      source_.warn("keel takes LAMB's trust ratio over each whole tensor, as DeepSpeed does at ",
                   "stage 0; under ZeRO, DeepSpeed takes it over a rank's flat partition");
    }
    if (optimizer_ == "Muon" && sharding.stage > 0 && clips) {
      source_.warn(
          "keel clips the gradient before Muon, as DeepSpeed does at stage 0; under ZeRO, ",
          "DeepSpeed clips the orthogonalised update, so a rate tuned there may be too high");
    }
    // No error, since the CPU back end runs it.
    if (optimizer_ == "Muon" && sharding.offload) {
      source_.warn(
          "on CUDA the engine refuses Muon with an offloaded optimizer; set ",
          "zero_optimization.offload_optimizer.device to none, and raise the stage instead");
    }
  }

  Source& source_;
  std::string_view optimizer_;
  std::string_view scheduler_;
  Rates rates_;
};

}  // namespace keel::detail::deepspeed

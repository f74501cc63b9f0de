// How configs that name LAMB or Muon are read. formula_test.cpp runs them.

#include <array>
#include <string>
#include <type_traits>
#include <variant>

#include "io/deepspeed/support.hpp"

namespace test {
namespace {

using MuonAndAdamW = keel::MuonWith<keel::AdamW>;

std::string rule_of(keel::AnyDeepSpeedConfig const& config) {
  return std::visit([](auto const& rule) { return rule.describe(); }, config.rule);
}

keel::AnyDeepSpeedConfig muon_config(std::string_view params, std::string_view scheduler = {},
                                     std::string_view its_params = {},
                                     keel::DeepSpeedOptions const& options = {}) {
  std::string members = optimizer_key("Muon", params) + R"(, "gradient_clipping": 0)";
  if (!scheduler.empty()) {
    members += concat(R"(, "scheduler": {"type": ")", scheduler,
                      R"(", "params": {"total_num_steps": 2000, )", its_params, "}}");
  }
  return with_any(members, options);
}

void check_peaks(keel::AnyDeepSpeedConfig const& config, double muon, double others) {
  CHECK(std::get<MuonAndAdamW>(config.rule).muon.lr == muon);
  CHECK(std::get<MuonAndAdamW>(config.rule).others.lr == others);
}

}  // namespace

TEST_CASE("a program with four rules keeps its types, and is refused LAMB and Muon") {
  static_assert(std::is_same_v<decltype(keel::DeepSpeedConfig::rule),
                               std::variant<keel::AdamW, keel::Adam, keel::Sgd, keel::Lion>>);
  static_assert(!std::is_convertible_v<keel::AnyDeepSpeedConfig, keel::DeepSpeedConfig>);
  auto const [precision, rule, scale, clip, schedule, sharding, batch, steps, settings, ignored,
              warnings] = with(optimizer_key("Lion"));
  CHECK(std::holds_alternative<keel::Lion>(rule));
  check_bad(optimizer_key("lamb"), {"the DeepSpeed config: ", "\"Lamb\"", "read_any_deepspeed"});
  check_bad(optimizer_key("Muon"), {"\"Muon\"", "not built for"});
}

TEST_CASE("LAMB and Muon have DeepSpeed's defaults") {
  CHECK(
      rule_of(with_any(optimizer_key("LAMB"))) ==
      keel::Lamb{1e-3, 0.9, 0.999, 1e-8, 0, keel::BiasCorrection::rate, true, 0.01, 10}.describe());
  CHECK(rule_of(muon_config("")) ==
        MuonAndAdamW{{.lr = 0.02, .weight_decay = 0}, {3e-4, 0.9, 0.95, 1e-10, 0}}.describe());
  CHECK(rule_of(muon_config(R"("adam_w_mode": false, "weight_decay": 0.5)")) ==
        keel::MuonWith<keel::Adam>{{.lr = 0.02, .weight_decay = 0.5}, {3e-4, 0.9, 0.95, 1e-10, 0.5}}
            .describe());
  CHECK(rule_of(muon_config(R"("adam_w_mode": false)")) == rule_of(muon_config("")));
}

TEST_CASE("each of Muon's rates is the scheduler's, or its own, or lr") {
  check_peaks(muon_config(R"("lr": 1)"), 1, 1);
  check_peaks(muon_config(R"("lr": 1, "muon_lr": 2)"), 2, 1);
  check_peaks(muon_config(R"("adam_lr": 3)"), 0.02, 3);
  constexpr char const* all = R"("lr": 1, "muon_lr": 2, "adam_lr": 4)";
  check_peaks(muon_config(all), 2, 4);
  check_mentions(one_text(muon_config(all).ignored), {"optimizer.params.lr:"});
  check_peaks(muon_config(all, "WarmupCosineLR"), 2, 4);
  check_peaks(muon_config(all, "WarmupLR"), 2, 4);
  check_peaks(muon_config(all, "WarmupDecayLR"), 1e-3, 1e-3);

  auto const one_peak = muon_config(all, "WarmupLR", R"("warmup_max_lr": 5)");
  check_peaks(one_peak, 5, 5);
  check_mentions(one_text(one_peak.warnings), {"muon_lr has no effect", "adam_lr has no effect"});
  auto const two_peaks =
      muon_config(all, "WarmupDecayLR", R"("warmup_max_lr": [2, 8], "warmup_min_lr": [0.5, 2])");
  check_peaks(two_peaks, 2, 8);
  CHECK(two_peaks.schedule.rate_factor(0) == 0.25);
  CHECK(two_peaks.warnings.size() == 1);

  check_refused([&] { return muon_config(all, "WarmupLR", R"("warmup_min_lr": 1)"); },
                {"warmup_min_lr is 0.5 of Muon's", "0.25 of Adam's"});
  check_refused([&] { return muon_config(all, "WarmupLR", R"("warmup_max_lr": [1, 2, 3])"); },
                {"warmup_max_lr must be one rate"});
  check_refused([&] { return muon_config(all, "WarmupLR", R"("warmup_max_lr": [1, -2])"); },
                {"warmup_max_lr[1]", "-2"});
}

TEST_CASE("the program's rate stands for a Muon config's lr") {
  keel::DeepSpeedOptions const flag{.overrides = {.lr = 7}};
  check_peaks(muon_config("", {}, {}, flag), 7, 7);
  check_peaks(muon_config(R"("lr": 1, "adam_lr": 3)", {}, {}, flag), 7, 3);
  check_mentions(one_text(muon_config(R"("muon_lr": 1, "adam_lr": 3)", {}, {}, flag).ignored),
                 {"the program's lr"});
  auto const moved = muon_config("", "WarmupLR", R"("warmup_max_lr": 4, "warmup_min_lr": 1)", flag);
  check_peaks(moved, 7, 7);
  CHECK(moved.schedule.rate_factor(0) == 0.25);

  constexpr char const* open = R"("lr": "auto", "muon_lr": 2)";
  check_peaks(muon_config(open, {}, {}, {.defaults = {.lr = 7}}), 2, 7);
  check_refused([&] { return muon_config(open); }, {"optimizer.params.lr"});
}

TEST_CASE("LAMB's and Muon's keys are checked, and are no other optimizer's") {
  auto const bad = [](std::string_view type, std::string_view params, std::string_view part) {
    check_refused([&] { return with_any(optimizer_key(type, params)); }, {part});
  };
  bad("Lamb", R"("max_coeff": 0.001)", "min_coeff must be at most max_coeff, 0.001");
  bad("Lamb", R"("max_coeff": 0, "min_coeff": 0)", "optimizer.params.max_coeff must be above 0");
  bad("Lamb", R"("max_coef": 1)", "'optimizer.params.max_coeff'?");
  bad("Lamb", R"("amsgrad": true)", "amsgrad");
  bad("Lamb", R"("muon_lr": 1)", "needs optimizer.type Muon");
  bad("Adam", R"("max_coeff": 1)", "needs optimizer.type Lamb");
  bad("Muon", R"("muon_lr": -1)", "optimizer.params.muon_lr");
  bad("Muon", R"("ns_method": "svd")", "svd");
  bad("Muon", R"("per_head_muon": true)", "per_head_muon");

  auto const unread = muon_config(R"("ns_steps": 6, "nesterov": false, "ns_method": "standard")");
  CHECK(rule_of(unread) == rule_of(muon_config("")));
  check_mentions(one_text(unread.warnings), {"ns_steps", "nesterov"});
  check_mentions(one_text(unread.ignored), {"ns_method"});
  CHECK(muon_config(R"("ns_steps": 5, "nesterov": true)").warnings.empty());
}

TEST_CASE("where ZeRO changes DeepSpeed's LAMB or Muon, or stops keel's, there is a warning") {
  auto const warnings = [](std::string_view type, int clip, std::string_view zero) {
    return one_text(with_any(concat(optimizer_key(type), R"(, "gradient_clipping": )", clip,
                                    R"(, "zero_optimization": )", zero))
                        .warnings);
  };
  check_mentions(warnings("Lamb", 1, "1"), {"flat partition"});
  check_mentions(warnings("Muon", 1, "2"), {"clips the orthogonalised update"});
  check_mentions(warnings("Muon", 0, R"({"cpu_offload": true})"), {"CUDA", "refuses Muon"});
  CHECK((warnings("Lamb", 1, "0") + warnings("Muon", 1, "0") + warnings("Muon", 0, "2")).empty());
}

TEST_CASE("Muon gets the tensors that DeepSpeed gives it, and the list is otherwise the same") {
  std::array<float, 8> memory{};
  keel::Parameters<float> params;
  params.declare("Word_Embeddings", {4, 4});
  params.declare("lm_head.weight", {4, 4});
  params.declare("bias", 4);
  params.declare("frozen", {4, 4}, {.frozen = true});
  params.declare("own", {4, 4}, {.group = "own"});
  MuonAndAdamW const rule{};
  check_refused([&] { return rule.groups(rule.assign(params)); }, {"none of the 5 tensors"});

  params.declare("conv", {2, 2, 3, 3}, {.fp8 = keel::Fp8Copy::per_tensor});
  params.declare("experts", {2, 4, 4});
  for (char const* name : {"wte", "an lm_head"})
    params.add(name, memory.data(), memory.data() + 4, {2, 2});
  auto const gradient = params.declare_scale<keel::e5m2>("gradient");
  auto const input = params.declare_scale<keel::e4m3>("input");

  keel::Parameters<float> const assigned = rule.assign(params);
  std::string groups;
  for (keel::detail::Tensor const& tensor : tensors_of(assigned).all())
    groups += tensor.options.group + ",";
  CHECK(groups == ",,,,own,muon,muon stacks,muon,");
  CHECK(tensors_of(assigned).names() == tensors_of(params).names());
  CHECK(tensors_of(assigned).number_of(gradient) == 1);
  CHECK(tensors_of(assigned).number_of(input) == 2);
  CHECK(rule.groups(assigned).size() == 2);
}

}  // namespace test

#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "support/model.hpp"

namespace test {

template <keel::Element T>
std::vector<T> elements_of(Reference const& list) {
  std::vector<T> values;
  for (double const x : list.numbers()) values.push_back(static_cast<float>(x));
  return values;
}

/// `relative` is of the largest expected value, because a moment's terms can cancel.
void check_all_near(std::vector<float> const& actual, Reference const& list, double relative,
                    double absolute) {
  std::vector<double> const expected = list.numbers();
  REQUIRE(actual.size() == expected.size());
  double largest = 0;
  for (double const x : expected) largest = std::max(largest, std::abs(x));
  for (std::size_t i = 0; i < actual.size(); ++i) {
    check_near(actual[i], expected[i], 0, relative * largest + absolute);
  }
}

keel::DynamicScale scale_of(Reference const& scaler) {
  if (scaler.is_null()) return {.initial = 1, .cap = 1};
  return {.initial = scaler["init_scale"].number(),
          .window = scaler["growth_interval"].integer(),
          .floor = 0x1p-126,
          .growth = scaler["growth_factor"].number(),
          .backoff = scaler["backoff_factor"].number()};
}

/// Weights are fp32, as in the peer's run, and gradients are `G`.
template <keel::UpdateRule Rule, keel::Element G>
void follow_case(Reference const& c) {
  std::deque<Tensor<float, G>> tensors;
  for (Reference const& init : c["init"].items()) tensors.emplace_back(elements_of<float>(init));

  keel::Parameters<G> params;
  std::vector<keel::Group<Rule>> groups;
  for (Reference const& g : c["groups"].items()) {
    groups.push_back({"group " + std::to_string(groups.size()),
                      {g["lr"].number(), g["betas"].at(0).number(), g["betas"].at(1).number(),
                       g["eps"].number(), g["weight_decay"].number()}});
    for (Reference const& member : g["tensors"].items()) {
      auto const t = static_cast<std::size_t>(member.integer());
      tensors[t].add_to(params, std::to_string(t), {.group = groups.back().name});
    }
  }
  auto const clip = c["max_norm"].is_null() ? no_limit : keel::ClipNorm{c["max_norm"].number()};
  Full<G, Rule> opt{backend(), params,  Rule{.lr = 1}, groups, scale_of(c["scaler"]),
                    clip,      no_decay};

  Reference const expected = c["float64"];
  std::string const skipped = c["skipped"].text();
  for (std::size_t step = 0; step < skipped.size(); ++step) {
    INFO("step " << step);
    REQUIRE(opt.loss_scale() == c["loss_scale"].at(step).number());
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      tensors[t].grads.set(elements_of<G>(c["grads"].at(step).at(t)));
    }
    opt.set_lr(c["lr_factor"].at(step).number());
    keel::StepReport const report = opt.step();
    REQUIRE(report.applied() == (skipped[step] == '0'));
    REQUIRE(report.updates == c["step_count"].at(step).integer());
    if (report.applied())
      check_near(report.grad_norm, expected["grad_norm"].at(step).number(), 5e-6);
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      // As near as PyTorch's own fp32 comes.
      check_all_near(tensors[t].weights.get(), expected["params"].at(step).at(t), 0, 2e-6);
    }
  }
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    check_all_near(opt.slot(std::to_string(t), 0), expected["exp_avg"].at(t), 2e-6, 0);
    check_all_near(opt.slot(std::to_string(t), 1), expected["exp_avg_sq"].at(t), 2e-6, 0);
  }
}

TEST_CASE("AdamW and Adam follow PyTorch in float64", "[reference]") {
  auto const cases = Reference::load("adamw.json")["cases"].items();
  REQUIRE_FALSE(cases.empty());
  for (Reference const& c : cases) {
    INFO(c["name"].text());
    std::string const type = c["grad_dtype"].text();
    if (c["optimizer"].text() == "Adam") {
      follow_case<keel::Adam, float>(c);
    } else if (type == "float16") {
      follow_case<keel::AdamW, half>(c);
    } else if (type == "bfloat16") {
      follow_case<keel::AdamW, bfloat16>(c);
    } else {
      follow_case<keel::AdamW, float>(c);
    }
  }
}

TEST_CASE("clipping follows PyTorch in float64", "[reference]") {
  auto const cases = Reference::load("adamw.json")["clip_cases"].items();
  REQUIRE_FALSE(cases.empty());
  for (Reference const& c : cases) {
    INFO(c["name"].text());
    auto const grads = elements_of<float>(c["grad"]);
    Single<float> const model(std::vector<float>(grads.size()));
    model.grads.set(grads);
    keel::ClipNorm const clip{c["max_norm"].number()};
    // With no averaging, the first moment is the clipped gradient.
    auto const build = [&] {
      return Full<float, keel::AdamW>{backend(),  model.params, keel::AdamW{.beta1 = 0},
                                      unit_scale, clip,         no_decay};
    };
    if (clip.max_norm == 0) {  // A deliberate difference: the peer zeroes the gradients.
      check_refused(build, {"ClipNorm.max_norm", "is 0"});
      continue;
    }
    auto opt = build();
    keel::StepReport const report = opt.step();
    double const norm = c["float64"]["grad_norm"].number();
    if (std::isfinite(norm)) {
      check_near(report.grad_norm, norm, 5e-6);
      check_all_near(opt.slot("w", 0), c["float64"]["clipped"], 5e-7, 0);
    } else {  // A deliberate difference: the peer passes NaN on.
      CHECK(keel::overflowed(report.cause));
      CHECK(model.weights.get() == std::vector<float>(grads.size()));
    }
  }
}

}  // namespace test

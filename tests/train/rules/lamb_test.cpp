#include <algorithm>

#include "support/recipe.hpp"

namespace test {

TEST_CASE("Lamb follows timm", "[reference]") {
  for (Reference const& c : Reference::load("lamb.json")["cases"].items()) {
    INFO(c["name"].text());
    Reference const config = c["config"];
    Shaped<float> model;
    for (std::size_t t = 0; t < 3; ++t) {
      std::vector<float> const first = floats_of(c["init"].at(t));
      model.add(first, first.size(), {.decay = t != 1});
    }
    keel::Lamb rule{.lr = config["lr"].number(),
                    .beta1 = config["betas"].at(0).number(),
                    .beta2 = config["betas"].at(1).number(),
                    .eps = config["eps"].number(),
                    .weight_decay = c["groups"].at(0)["weight_decay"].number(),
                    .always_adapt = config["always_adapt"].flag()};
    if (!config["bias_correction"].flag()) rule.bias_correction = keel::BiasCorrection::none;
    if (config["trust_clip"].flag()) rule.max_trust = 1;
    Reference const limit = config["max_grad_norm"];
    Recipe opt{backend(), model.params, rule, unit_scale,
               limit.is_null() ? no_limit : keel::ClipNorm{limit.number()}};

    Reference const expected = c["float64"];
    auto const check_all = [](std::vector<float> const& actual, Reference const& wanted) {
      for (std::size_t i = 0; double const value : wanted.numbers())
        check_near(actual.at(i++), value, 0, 1e-6);
    };
    for (std::size_t step = 0; Reference const& grads : c["grads"].items()) {
      for (std::size_t t = 0; t < 3; ++t) model.tensors[t].grads.set(floats_of(grads.at(t)));
      opt.step();
      for (std::size_t t = 0; t < 3; ++t)
        check_all(model.tensors[t].weights.get(), expected["params"].at(step).at(t));
      ++step;
    }
    for (std::size_t t = 0; t < 3; ++t) {
      check_all(opt.slot(std::to_string(t), 0), expected["exp_avg"].at(t));
      check_all(opt.slot(std::to_string(t), 1), expected["exp_avg_sq"].at(t));
    }
  }
}

TEST_CASE("a Lamb step is as long as the rate times the weights, with one result on every path") {
  std::vector<std::vector<float>> results;
  for (Backend const& path : paths()) {
    INFO(describe(path));
    Shaped<bfloat16> model;
    for (std::size_t const size : {0U, 1U, 127U, 129U, 4097U, 70001U}) {
      model.add(random_values<bfloat16>(size, 1), size, {}, size % 2)
          .grads.set(random_values<bfloat16>(size, 2, 64));
    }
    model.add(random_values<bfloat16>(9000, 3), 9000).grads.set(random_values<bfloat16>(9000, 4));
    Recipe opt{path, model.params, keel::Lamb{.lr = 0.01}, keel::DynamicScale{.initial = 64}};
    CHECK(opt.cross_check().empty());
    std::vector<float>& all = results.emplace_back();
    for (std::size_t t = 0; t < model.tensors.size(); ++t) {
      std::vector<float> const now = opt.master(std::to_string(t));
      std::vector<bfloat16> const first = random_values<bfloat16>(now.size(), t < 6 ? 1 : 3);
      std::vector<float> const before(first.begin(), first.end());
      check_near(distance(now, before), 0.01 * distance(before, std::vector<float>(now.size())),
                 1e-5);
      all.insert(all.end(), now.begin(), now.end());
    }
    CHECK(same_bits(all, results[0]));
  }
}

TEST_CASE("a Lamb step has the same bits on both back ends") {
  Shaped<bfloat16> model;
  model.add(random_values<bfloat16>(9001, 1), 9001).grads.set(random_values<bfloat16>(9001, 2));
  Recipe opt{backend(), model.params, unit_scale};
  for (int step = 0; step < 3; ++step) opt.step();
  std::uint64_t hash = 0;
  for (float const value : opt.master("0"))
    hash = keel::detail::mix(hash, std::bit_cast<std::uint32_t>(value));
  CHECK(hash == 0xe5e5be057a7db1d6U);  // The CPU's.
}

TEST_CASE("Lamb's trust ratio keeps its limits, and DeepSpeed's correction is in the rate") {
  // Each direction is 0.1 / sqrt(0.001 + 0.003), and the ratios before the limits are far from 1.
  Shaped<float> model;
  for (float const weight : {100.0F, 0.001F, 0.0F}) model.add({weight}, 1).grads.fill(1);
  Recipe opt{backend(), model.params, unit_scale, no_limit,
             keel::Lamb{.lr = 0.01,
                        .eps = 0.003,
                        .weight_decay = 0,
                        .bias_correction = keel::BiasCorrection::rate,
                        .always_adapt = true,
                        .min_trust = 0.01,
                        .max_trust = 0.3,
                        .eps_inside_sqrt = true}};
  opt.step();
  double const step = 0.01 * std::sqrt(0.001) / 0.1 * (0.1 / std::sqrt(0.004));
  check_near(opt.master("0")[0], 100 - 0.3 * step, 1e-7);
  check_near(opt.master("1")[0], 0.001 - 0.01 * step, 1e-6);
  check_near(opt.master("2")[0], -step, 1e-6);
}

TEST_CASE("under Lamb one bad weight is named, and all of its tensor stays as it was") {
  Shaped<float> model;
  model.add(random_values<float>(5000, 1), 5000).grads.fill(1);
  Recipe opt{backend(), model.params, unit_scale};
  model.tensors[0].weights.poke(4500, infinity());
  std::vector<float> const before = model.tensors[0].weights.get();
  CHECK(error_of([&] { return opt.step(); }).report().tensor == "0");
  CHECK(same_bits(model.tensors[0].weights.get(), before));
  CHECK(opt.slot("0", 0) == std::vector<float>(5000));
}

TEST_CASE("Lamb refuses bad settings by name") {
  check_refused([] { keel::Lamb{.min_trust = 2, .max_trust = 1}.validate(); },
                {"Lamb.min_trust", "max_trust, 1", "is 2"});
  check_refused([] { keel::Lamb{.max_trust = -1}.validate(); }, {"Lamb.max_trust", "-1"});
  check_refused([] { keel::Lamb{.max_trust = 0}.validate(); }, {"Lamb.max_trust", "no limit"});
  check_refused([] { keel::Lamb{.beta2 = 1}.validate(); }, {"Lamb.beta2"});
}

}  // namespace test

#include <cmath>

#include "support/model.hpp"

namespace test {
namespace {

/// "a" has the optimizer's AdamW, "b" Lion and "c" SGD, and all three start alike.
struct ThreeRules {
  static constexpr std::size_t size = 5000;
  static constexpr keel::AdamW adam{.lr = 0.01};
  static constexpr keel::Lion lion{.lr = 0.02};
  static constexpr keel::Sgd sgd{.lr = 0.04};

  std::vector<half> first = random_values<half>(size, 1);
  Tensor<half> a{first};
  Tensor<half> b{first};
  Tensor<half> c{first};
  keel::Parameters<half> params = list();
  keel::Optimizer<Backend, half, keel::AdamW, keel::Group<keel::Lion>, keel::Group<keel::Sgd>> opt{
      backend(), params, keel::Group{"b", lion}, adam, keel::Group{"c", sgd}};

  [[nodiscard]] keel::Parameters<half> list() const {
    keel::Parameters<half> all;
    b.add_to(all, "b", {.group = "b"});
    a.add_to(all, "a");
    c.add_to(all, "c", {.group = "c"});
    return all;
  }

  void set_gradients(unsigned seed) const {
    for (Tensor<half> const* tensor : {&a, &b, &c})
      tensor->grads.set(random_values<half>(size, seed));
  }

  /// The master after steps with the gradients of these seeds, in an optimizer of one rule.
  template <keel::UpdateRule Rule>
  [[nodiscard]] std::vector<float> alone(Rule const& rule,
                                         std::vector<unsigned> const& seeds) const {
    Single<half> const model(first);
    Plain<half, Rule> plain{backend(), model.params, rule};
    for (unsigned const seed : seeds) {
      model.grads.set(random_values<half>(size, seed));
      plain.step();
    }
    return plain.master("w");
  }
};

}  // namespace

TEST_CASE("each group's rule gives the bits that it gives alone, under one verdict") {
  ThreeRules run;
  for (unsigned const seed : {2U, 3U, 4U, 5U}) {
    run.set_gradients(seed);
    run.opt.set_has_gradient("b", seed != 4);
    if (seed == 3) run.c.grads.poke(9, not_a_number());
    CHECK(run.opt.cross_check().empty());
    CHECK(run.opt.report().tensor == (seed == 3 ? "c" : ""));
  }
  CHECK(same_bits(run.opt.master("a"), run.alone(ThreeRules::adam, {2, 4, 5})));
  CHECK(same_bits(run.opt.master("b"), run.alone(ThreeRules::lion, {2, 5})));
  CHECK(same_bits(run.opt.master("c"), run.alone(ThreeRules::sgd, {2, 4, 5})));
}

TEST_CASE("the most delicate rule sets the limit on every group's gradients") {
  Tensor<float> const a({1}), b({1}), c({1});
  keel::Parameters<half> params;
  a.add_to(params, "a");
  b.add_to(params, "b", {.group = "b"});
  c.add_to(params, "c", {.group = "c"});
  decltype(ThreeRules::opt) opt{backend(), params, keel::Group{"b", ThreeRules::lion},
                                keel::Group{"c", ThreeRules::sgd}};
  a.grads.fill(1e30F);
  CHECK(opt.step().cause == keel::Cause::gradient_too_large);
}

TEST_CASE("a tensor holds only its own rule's slots") {
  ThreeRules const run;
  std::string fields;
  run.opt.visit_state([&](keel::StateArray const& array) {
    if (!array.tensor.empty()) fields.append(array.tensor).append(".").append(array.field) += ' ';
  });
  CHECK(fields == "b.master b.slot0 a.master a.slot0 a.slot1 c.master ");
  CHECK(run.opt.state_bytes() == keel::state_bytes(run.params, keel::Group{"b", ThreeRules::lion},
                                                   keel::Group{"c", ThreeRules::sgd}));
  CHECK(run.opt.state_bytes() / (4 * ThreeRules::size) == 6);
  check_refused([&] { return run.opt.slot("b", 1); }, {"'b' has 1 slot(s)"});
}

TEST_CASE("set_group and set_lr reach a group of any rule, but cannot change its rule") {
  ThreeRules run;
  run.opt.set_group("b", keel::Lion{.lr = 0.08});
  run.opt.set_lr(0.005);
  check_refused([&] { run.opt.set_group("b", keel::Sgd{.momentum = 0.9}); },
                {"'b' has the rule Lion", "change to Sgd"});
  check_refused([&] { run.opt.set_group("c", keel::Sgd{.lr = -1}); }, {"Sgd.lr", "group 'c'"});
  run.set_gradients(2);
  run.opt.step();
  CHECK(same_bits(run.opt.master("b"), run.alone(keel::Lion{.lr = 0.04}, {2})));
  CHECK(same_bits(run.opt.master("c"), run.alone(keel::Sgd{.lr = 0.02}, {2})));
}

TEST_CASE("norms are those of the masters and of their change, and a skip changes nothing") {
  ThreeRules run;
  check_refused([&] { return run.opt.norms(); }, {"track_norms"});
  run.opt.track_norms();
  run.set_gradients(2);
  run.opt.step();
  std::vector<keel::TensorNorms> const norms = run.opt.norms();
  REQUIRE(norms.size() == 3);
  for (keel::TensorNorms const& tensor : norms) {
    double weight = 0;
    double update = 0;
    for (std::size_t i = 0; double const value : run.opt.master(tensor.name)) {
      weight += value * value;
      update += std::pow(value - float{run.first[i++]}, 2);
    }
    check_near(tensor.weight, std::sqrt(weight), 5e-6);
    check_near(tensor.update, std::sqrt(update), 5e-6);
  }
  CHECK(same_bits(run.opt.master("a"), run.alone(ThreeRules::adam, {2})));

  run.a.grads.poke(0, not_a_number());
  run.opt.step();
  CHECK(run.opt.norms()[0].update == 0);
  CHECK(run.opt.norms()[0].weight == norms[0].weight);
  run.b.weights.fill(0);
  run.opt.refresh_master("b");
  CHECK(run.opt.norms()[0].weight == 0);
  run.opt.track_norms(false);
  CHECK(run.opt.step().skips == 2);
}

}  // namespace test

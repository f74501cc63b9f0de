#include <stdexcept>

#include "support/recipe.hpp"

namespace test {

TEST_CASE("WeightAverage follows PyTorch's AveragedModel", "[reference]") {
  for (Reference const& c : Reference::load("wsd_ema.json")["ema"].items()) {
    INFO(c["name"].text());
    std::vector<float> const first = floats_of(c["params"].at(0));
    Shaped<float> model;
    Tensor<float> const& tensor = model.add(first, first.size());
    Recipe opt{backend(), model.params, keel::Lamb{.lr = 0},
               keel::WeightAverage{c["decay"].number()}};
    for (std::size_t step = 0; Reference const& weights : c["params"].items()) {
      tensor.weights.set(floats_of(weights));
      if (step > 0) opt.step();
      std::vector<float> const average = opt.average("0");
      for (std::size_t i = 0; double const wanted : c["float64"]["average"].at(step).numbers())
        check_near(average.at(i++), wanted, 0, 1e-6);
      ++step;
    }
  }
}

TEST_CASE("the average is of the masters, ignores skipped steps, and moves without a gradient") {
  Shaped<bfloat16> model;
  Tensor<bfloat16> const& tensor = model.add(random_values<bfloat16>(1001, 1), 1001);
  model.add({1.0F}, 1);
  Recipe opt{backend(), model.params, keel::Lamb{.lr = 0.1}, keel::WeightAverage{0.75}, unit_scale};
  tensor.weights.set(random_values<bfloat16>(1001, 2));
  opt.refresh_masters();
  std::vector<float> const first = tensor.weights.floats();
  CHECK(same_bits(opt.average("0"), first));

  std::vector<double> wanted(first.begin(), first.end());
  for (unsigned step = 0; step < 5; ++step) {
    tensor.grads.set(random_values<bfloat16>(1001, 3 + step));
    if (step == 1) tensor.grads.poke(7, not_a_number());
    opt.set_has_gradient("0", step != 3);
    opt.step();
    opt.refresh_masters();
    for (std::size_t i = 0; double const weight : opt.master("0")) {
      if (step != 1) wanted[i] += (weight - wanted[i]) / 4;
      ++i;
    }
    CHECK(distance(opt.average("0"), wanted) < 1e-7 * std::sqrt(1001.0));
  }
  check_refused([] { keel::WeightAverage{1.5}.validate(); }, {"WeightAverage.decay", "1.5"});
}

TEST_CASE("with_average lends the average, and gives all back even after an exception") {
  Shaped<bfloat16> model;
  Tensor<bfloat16> const& tensor = model.add(random_values<bfloat16>(70001, 1), 70001);
  tensor.grads.set(random_values<bfloat16>(70001, 2));
  Recipe opt{backend(), model.params, keel::Lamb{.lr = 0.1}, keel::WeightAverage{0.5}, unit_scale};
  opt.step();
  std::vector<bfloat16> const weights = tensor.weights.get();
  std::vector<char> const state = tensor_state(opt);
  std::vector<float> const average = opt.average("0");

  auto const seen = keel::with_average(opt, [&] {
    check_refused([&] { opt.step(); }, {"step", "inside with_average"});
    check_refused([&] { opt.refresh_masters(); }, {"inside with_average"});
    check_refused([&] { keel::with_average(opt, [] {}); }, {"inside with_average"});
    return tensor.weights.get();
  });
  CHECK(same_bits(seen, std::vector<bfloat16>(average.begin(), average.end())));
  CHECK(!same_bits(seen, weights));
  check_refused<std::runtime_error>(
      [&] { keel::with_average(opt, [] { throw std::runtime_error("mine"); }); }, {"mine"});
  CHECK(same_bits(tensor.weights.get(), weights));
  CHECK((tensor_state(opt) == state));
  CHECK(opt.step().applied());
}

}  // namespace test

#include "support/recipe.hpp"

namespace test {

TEST_CASE("Lamb, Muon and the average compose with 8-bit state and fp8 copies") {
  using Narrow = keel::Optimizer<Backend, bfloat16, keel::Lamb, keel::Group<keel::Muon>,
                                 keel::WeightAverage, keel::StochasticInt8State, keel::Fp8>;
  struct Run {
    Shaped<bfloat16> model;

    explicit Run(bool copies) {
      using enum keel::Fp8Copy;
      model.add(random_values<bfloat16>(4480, 1), {70, 64},
                {.group = "m", .fp8 = copies ? per_tensor : none});
      model.add(random_values<bfloat16>(4480, 2), {70, 64}, {.fp8 = copies ? mxfp8 : none});
      model.add(random_values<bfloat16>(301, 3), 301);
    }
    void set_gradients(unsigned seed) const {
      for (Tensor<bfloat16> const& tensor : model.tensors)
        tensor.grads.set(random_values<bfloat16>(tensor.grads.span().size(), seed));
    }
  };
  keel::Lamb const lamb{.lr = 0.1};
  keel::Group const muon{"m", keel::Muon{.lr = 0.5, .precision = keel::DType::f32}};
  keel::WeightAverage const average{0.5};
  Run const wide_run(false);
  Run const plain_run(true);
  Run const lending_run(true);
  Recipe wide{backend(), wide_run.model.params, lamb, muon, average, unit_scale, no_limit};
  Narrow plain{backend(), plain_run.model.params, lamb, muon, average};
  Narrow lending{backend(), lending_run.model.params, lamb, muon, average};
  std::vector<std::vector<float>> const first{wide.master("0"), wide.master("1"), wide.master("2")};

  auto const codes = [&] {
    return keel::detail::fetch(
        device(), reinterpret_cast<std::uint8_t const*>(lending.fp8_weights("0").codes), 4480);
  };
  for (unsigned seed = 4; seed < 7; ++seed) {
    for (Run const* run : {&wide_run, &plain_run, &lending_run}) run->set_gradients(seed);
    wide.step();
    CHECK(plain.cross_check().empty());
    lending.step();
    CHECK((keel::with_average(lending, codes) != codes()));
    CHECK((tensor_state(lending) == tensor_state(plain)));
  }
  // Three bits of a moment leave each element of a step within about a tenth.
  for (std::size_t t = 0; t < first.size(); ++t) {
    std::string const name = std::to_string(t);
    CHECK(distance(plain.master(name), wide.master(name)) <
          0.1 * distance(wide.master(name), first[t]));
    CHECK(distance(plain.average(name), wide.average(name)) <
          0.1 * distance(wide.average(name), first[t]));
  }
}

}  // namespace test

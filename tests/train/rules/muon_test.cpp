#include <algorithm>
#include <numbers>
#include <numeric>

#include "support/recipe.hpp"

namespace test {
namespace {

constexpr keel::Muon exact_muon{.lr = 0.02, .precision = keel::DType::f32};

/// One matrix's weights after a step with each gradient.
std::vector<float> muon_steps(keel::Muon const& rule, keel::Shape const& shape,
                              std::vector<std::vector<float>> const& grads,
                              Backend const& on = backend()) {
  Shaped<float> model;
  model.add(std::vector<float>(grads[0].size()), shape, {.group = "m"});
  Recipe opt{on, model.params, keel::Group{"m", rule}, unit_scale, no_limit};
  for (std::vector<float> const& gradient : grads) {
    model.tensors[0].grads.set(gradient);
    opt.step();
  }
  return opt.master("0");
}

std::vector<float> transpose(std::vector<float> const& x, std::size_t rows) {
  std::vector<float> turned(x.size());
  for (std::size_t i = 0, columns = x.size() / rows; i < x.size(); ++i)
    turned[i % columns * rows + i / columns] = x[i];
  return turned;
}

double norm(std::vector<float> const& x) { return distance(x, std::vector<float>(x.size())); }

/// A matrix with these singular values, whose vectors are cosines of their own frequencies.
std::vector<float> with_singular_values(std::vector<double> const& values, int rows, int columns) {
  auto const wave = [](std::size_t frequency, int at, int length) {
    double const angle = (static_cast<double>(frequency) + 0.5) * (at + 0.5) / length;
    return std::sqrt(2.0 / length) * std::cos(std::numbers::pi * angle);
  };
  std::vector<float> x;
  for (int i = 0; i < rows * columns; ++i) {
    double sum = 0;
    for (std::size_t k = 0; k < values.size(); ++k)
      sum += values[k] * wave(k, i / columns, rows) * wave(k, i % columns, columns);
    x.push_back(static_cast<float>(sum));
  }
  return x;
}

}  // namespace

TEST_CASE("Muon maps each singular value by its polynomial, whatever the shape and the rank") {
  constexpr int side = 24;
  // From a flat spectrum to one that is of rank one in fp32.
  for (double const fall : {0.99, 0.5, 1e-9}) {
    std::vector<double> first(side);
    for (int k = 0; double& value : first) value = std::pow(fall, k++);
    double const length =
        std::sqrt(std::inner_product(first.begin(), first.end(), first.begin(), 0.0));
    for (auto const& [rows, columns] : {std::pair{side, 47}, {side, 48}, {97, side}}) {
      std::vector<float> const gradient = with_singular_values(first, rows, columns);
      std::vector<double> values = first;
      for (double& value : values) value /= length;
      keel::Muon rule = exact_muon;
      for (rule.iterations = 0; rule.iterations <= 6; ++rule.iterations) {
        CAPTURE(fall, rows, columns, rule.iterations);
        std::vector<double> step = values;
        for (double& value : step)
          value *= -rule.lr * std::sqrt(std::max(1.0, 1.0 * rows / columns));
        std::vector<float> const wanted = with_singular_values(step, rows, columns);
        CHECK(distance(muon_steps(rule, {rows, columns}, {gradient}), wanted) <
              3e-4 * norm(wanted));
        auto const [a, b, c] = rule.polynomial;
        for (double& s : values) s *= a + (b + c * s * s) * s * s;
      }
    }
  }
}

TEST_CASE("Muon follows PyTorch", "[reference]") {
  for (Reference const& c : Reference::load("muon.json")["cases"].items()) {
    for (keel::DType const precision : {keel::DType::f32, keel::DType::bf16}) {
      // In bf16 the iteration makes that case's rounding as large as its update.
      if (precision == keel::DType::bf16 && c["name"].text() == "rank_one") continue;
      INFO(c["name"].text() << " in " << name_of(precision));
      Reference const config = c["config"];
      std::vector<double> const terms = config["ns_coefficients"].numbers();
      keel::Muon const rule{.lr = config["lr"].number(),
                            .momentum = config["momentum"].number(),
                            .weight_decay = config["weight_decay"].number(),
                            .nesterov = config["nesterov"].flag(),
                            .scale = config["adjust_lr_fn"].text() == "original"
                                         ? keel::MuonScale::original
                                         : keel::MuonScale::match_rms_adamw,
                            .iterations = static_cast<int>(config["ns_steps"].integer()),
                            .polynomial = {terms[0], terms[1], terms[2]},
                            .eps = config["eps"].number(),
                            .precision = precision};
      std::vector<float> const first = floats_of(c["init"]);
      Shaped<float> model;
      model.add(first, {c["shape"].at(0).integer(), c["shape"].at(1).integer()}, {.group = "m"});
      Recipe opt{backend(), model.params, keel::Group{"m", rule}, unit_scale, no_limit};
      for (std::size_t step = 0; Reference const& gradient : c["grads"].items()) {
        model.tensors[0].grads.set(floats_of(gradient));
        opt.step();
        std::vector<double> const wanted = c["float64"]["params"].at(step++).numbers();
        CHECK(distance(opt.master("0"), wanted) <=
              (precision == keel::DType::f32 ? 1e-3 : 0.1) * distance(wanted, first));
      }
    }
  }
}

TEST_CASE("Muon takes a convolution, a transposed matrix and fused matrices") {
  constexpr std::size_t outputs = 60;
  constexpr std::size_t inputs = 18;
  std::vector<std::vector<float>> const grads{random_values<float>(outputs * inputs, 1),
                                              random_values<float>(outputs * inputs, 2)};
  std::vector<std::vector<float>> const turned{transpose(grads[0], outputs),
                                               transpose(grads[1], outputs)};
  std::vector<float> const plain = muon_steps(exact_muon, {outputs, inputs}, grads);
  CHECK(same_bits(muon_steps(exact_muon, {outputs, 2, 3, 3}, grads), plain));

  keel::Muon rule = exact_muon;
  rule.transposed = true;
  CHECK(distance(muon_steps(rule, {inputs, outputs}, turned), transpose(plain, outputs)) <
        1e-4 * norm(plain));

  std::vector<float> apart;
  for (std::size_t const rows : {40U, 10U, 10U}) {
    std::vector<std::vector<float>> part;
    part.reserve(grads.size());
    for (std::vector<float> const& all : grads)
      part.emplace_back(all.data() + apart.size(), all.data() + apart.size() + rows * inputs);
    std::ranges::copy(muon_steps(exact_muon, {rows, inputs}, part), std::back_inserter(apart));
  }
  CHECK(distance(apart, plain) > 0.1 * norm(plain));
  rule.split = {4, 1, 1};
  CHECK(distance(muon_steps(rule, {inputs, outputs}, turned), transpose(apart, outputs)) <
        1e-4 * norm(apart));
  rule.transposed = false;
  CHECK(same_bits(muon_steps(rule, {outputs, inputs}, grads), apart));
}

TEST_CASE("Muon's scales differ only in the length of the step") {
  std::vector<std::vector<float>> const grads{random_values<float>(400, 1)};
  keel::Muon rule = exact_muon;
  double const original = norm(muon_steps(rule, {10, 40}, grads));
  rule.scale = keel::MuonScale::spectral;
  check_near(norm(muon_steps(rule, {10, 40}, grads)), original / 2, 1e-6);
  rule.scale = keel::MuonScale::match_rms_adamw;
  check_near(norm(muon_steps(rule, {10, 40}, grads)), original * 0.2 * std::sqrt(40.0), 1e-6);
}

TEST_CASE("Muon's step does not depend on the size of the gradient, or on the path") {
  std::vector<float> const gradient = random_values<float>(5200, 1);
  std::vector<float> const usual = muon_steps(exact_muon, {130, 40}, {gradient});
  for (Backend const& path : paths())
    CHECK(same_bits(muon_steps(exact_muon, {130, 40}, {gradient}, path), usual));
  CHECK(distance(muon_steps(exact_muon, {130, 40}, {random_values<float>(5200, 1, 0x1p62)}),
                 usual) < 1e-5 * norm(usual));
}

TEST_CASE("Muon is inside the step: it shares the norm, the scale and the clip, and skips a NaN") {
  Shaped<bfloat16> model;
  Tensor<bfloat16> const& matrix = model.add(random_values<bfloat16>(9, 1), {3, 3}, {.group = "m"});
  Tensor<bfloat16> const& vector = model.add(random_values<bfloat16>(16, 2), 16);
  Recipe opt{backend(),
             model.params,
             keel::Group{"m", exact_muon},
             keel::DynamicScale{.initial = 8, .hysteresis = 2},
             keel::ClipNorm{2.5},
             keel::Options{.zero_grads = true}};
  auto const step = [&](float last) {
    matrix.grads.fill(8);
    vector.grads.fill(8);
    matrix.grads.poke(8, last);
    return opt.step();
  };
  CHECK(step(8).grad_norm == 5);
  check_near(opt.slot("0", 0)[0], 0.05 * 0.5, 1e-6);

  std::vector<char> const before = tensor_state(opt);
  CHECK(step(not_a_number()).tensor == "0");
  CHECK(tensor_state(opt) == before);
  CHECK(matrix.grads.floats() == std::vector<float>(9));

  std::vector<float> const held = opt.master("0");
  opt.set_has_gradient("0", false);
  CHECK(step(8).grad_norm == 4);
  CHECK(same_bits(opt.master("0"), held));
  opt.set_has_gradient("0", true);
  CHECK(step(8).applied());
  CHECK(!same_bits(opt.master("0"), held));
}

TEST_CASE("a matrix whose iteration overflows keeps its weights and momentum, and is named") {
  Shaped<bfloat16> model;
  for (char const* const group : {"sound", "m"}) {
    model.add(random_values<bfloat16>(6000, 1), {100, 60}, {.group = group})
        .grads.set(random_values<bfloat16>(6000, 2));
  }
  keel::Muon rule = exact_muon;
  rule.split = {1, 1};
  Recipe opt{backend(), model.params, keel::Group{"sound", rule}, keel::Group{"m", rule},
             unit_scale};
  // Only the upper half has a gradient, so the lower half's result is a finite 0.
  std::vector<bfloat16> upper = random_values<bfloat16>(6000, 2);
  std::fill(upper.begin() + 3000, upper.end(), 0.0F);
  model.tensors[1].grads.set(upper);
  opt.step();
  std::vector<float> const weights = opt.master("1");
  std::vector<float> const momentum = opt.slot("1", 0);
  std::vector<float> const others = opt.master("0");

  rule.polynomial[0] = 1e30;
  opt.set_group("m", rule);
  keel::StepReport const report = error_of([&] { return opt.step(); }).report();
  CHECK(report.cause == keel::Cause::non_finite_update);
  CHECK(report.tensor == "1");
  CHECK(same_bits(opt.master("1"), weights));
  CHECK(same_bits(opt.slot("1", 0), momentum));
  CHECK(!same_bits(opt.master("0"), others));

  opt.clear_error();
  opt.set_group("m", exact_muon);
  CHECK(opt.step().applied());
}

TEST_CASE("Muon refuses what is no matrix, and bad settings, by name") {
  Shaped<float> model;
  model.add(std::vector<float>(8), {4, 2}, {.group = "m"});
  Recipe opt{backend(), model.params, keel::Group{"m", exact_muon}};
  CHECK(opt.state_bytes() == keel::state_bytes(model.params, keel::Lamb{},
                                               keel::Group{"m", exact_muon}, keel::WeightAverage{},
                                               keel::DynamicScale{}, keel::ClipNorm{}));
  check_refused([&] { opt.set_group("m", keel::Muon{.split = {1, 1, 1}}); },
                {"Muon.split is {1, 1, 1}", "4 outputs", "'0'"});
  check_refused([&] { opt.set_group("m", keel::Muon{.precision = keel::DType::f16}); },
                {"Muon.precision", "fp16"});
  check_refused([&] { opt.set_group("m", keel::Muon{.iterations = -1}); }, {"Muon.iterations"});
  check_refused([&] { opt.set_group("m", keel::Muon{.split = {2}}); }, {"{2}", "{1, 1, 1}"});
  model.add(std::vector<float>(8), 8, {.group = "m"});
  check_refused([&] { Recipe{backend(), model.params, keel::Group{"m", exact_muon}}; },
                {"two dimensions", "{8}", "'1'"});
}

}  // namespace test

#include <algorithm>
#include <cmath>

#include "support/array.hpp"
#include "support/plain_rules.hpp"

namespace test {

/// A tensor and its state, at alignments that differ from each other unless `offset` is 0.
template <keel::Element W, keel::Element G>
struct UpdateArrays {
  Array<W> weights;
  Array<G> grads;
  Array<float> master;
  Array<float> first;
  Array<float> second;

  UpdateArrays(std::vector<float> const& start, std::size_t offset)
      : weights({start.begin(), start.end()}, offset),
        grads(std::vector<G>(start.size()), offset * 3 % 8),
        master(start, offset / 2),
        first(std::vector<float>(start.size()), offset % 3),
        second(std::vector<float>(start.size())) {}

  [[nodiscard]] keel::UpdateTensor<W, G> view(std::int64_t from, std::int64_t count) const {
    return {weights.data() + from,
            grads.data() + from,
            count,
            std::same_as<W, float> ? nullptr : master.data() + from,
            {first.data() + from, second.data() + from}};
  }
  [[nodiscard]] keel::UpdateTensor<W, G> view() const { return view(0, weights.size()); }

  [[nodiscard]] std::vector<float> precise() const {
    return std::same_as<W, float> ? weights.floats() : master.get();
  }
};

template <keel::Element W, keel::Element G, keel::UpdateRule Rule>
void check_rule(Rule const& rule, std::vector<std::size_t> const& sizes) {
  constexpr int steps = 3;
  constexpr double multiplier = 1.0 / 96;
  unsigned seed = 0;
  for (std::size_t const count : sizes) {
    auto const start = random_values<float>(count, ++seed);
    std::vector<PlainElement> expected(count);
    for (std::size_t i = 0; i < count; ++i) expected[i].weight = start[i];
    std::vector<std::vector<G>> grads;
    for (int step = 1; step <= steps; ++step) {
      grads.push_back(random_values<G>(count, seed * 10 + static_cast<unsigned>(step), 50));
      for (std::size_t i = 0; i < count; ++i) {
        if (i % 11 == 5) grads.back()[i] = 0.0F;
        plain_step(rule, step, float{grads.back()[i]} * multiplier, expected[i]);
      }
    }

    std::vector<std::vector<float>> results;
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", count " << count);
      UpdateArrays<W, G> const arrays(start, results.size() % 2 * (seed % 8));
      for (int step = 1; auto const& values : grads) {
        arrays.grads.set(values);
        keel::update_async(path, rule, arrays.view(), {step, multiplier, step == steps});
        if (step++ < steps) REQUIRE(same_bits(arrays.grads.get(), values));
      }
      results.push_back(arrays.precise());
      auto const& result = results.back();
      REQUIRE(std::ranges::equal(result, expected, [](float actual, PlainElement const& e) {
        return std::abs(actual - e.weight) < 1e-6;
      }));
      REQUIRE(same_bits(result, results.front()));
      REQUIRE(same_bits(arrays.weights.get(), std::vector<W>(result.begin(), result.end())));
      REQUIRE(same_bits(arrays.grads.get(), std::vector<G>(count, 0.0F)));
    }
  }
}

TEST_CASE("AdamW matches float64 with the same bits on every path") {
  keel::AdamW const rule{.lr = 0.01, .beta2 = 0.95, .weight_decay = 0.1};
  check_rule<half, half>(rule, awkward_sizes());
  check_rule<bfloat16, bfloat16>(rule, {17, 777, 4099});
  check_rule<bfloat16, float>(rule, {17, 777, 4099});
  check_rule<float, half>(rule, {17, 777, 4099});
}

TEST_CASE("Adam matches float64 with the same bits on every path") {
  check_rule<float, float>(keel::Adam{.lr = 0.01, .eps = 1e-3, .weight_decay = 0.1},
                           {17, 777, 4099});
}

TEST_CASE("Sgd matches float64 with the same bits on every path") {
  for (keel::Sgd const rule :
       {keel::Sgd{.lr = 0.1}, keel::Sgd{0.1, 0.9, 0.01, false}, keel::Sgd{0.1, 0.9, 0.01, true}}) {
    check_rule<half, half>(rule, {17, 777, 4099});
  }
}

TEST_CASE("Lion matches float64 with the same bits on every path") {
  check_rule<bfloat16, bfloat16>(keel::Lion{.lr = 0.01, .weight_decay = 0.1}, {17, 777, 4099});
}

TEST_CASE("an update saturates 16-bit weights and stores nothing non-finite") {
  for (Backend const& path : paths()) {
    INFO(describe(path));
    std::vector<float> start(70000, 1);
    start[3] = 65000;
    start[69999] = -65000;
    UpdateArrays<half, half> const arrays(start, 0);
    arrays.grads.fill(1);
    arrays.grads.poke(3, -1000);
    arrays.grads.poke(69999, 1000);
    arrays.grads.poke(300, not_a_number());
    arrays.grads.poke(60000, infinity());
    keel::UpdateResult const result = keel::update(path, keel::Sgd{1, 0.5}, arrays.view());
    CHECK(result.saturated == 2);
    CHECK(result.rejected == 2);
    CHECK(result.first_rejected == 300);

    std::vector<float> expected(start.size(), 0);
    expected[300] = expected[60000] = 1;
    expected[3] = 65504;
    expected[69999] = -65504;
    CHECK(same_bits(arrays.weights.floats(), expected));
    CHECK(arrays.master.get()[3] == 66000);
    CHECK(arrays.first.get()[300] == 0);
  }
}

TEST_CASE("updating thousands of tensors equals updating one flat buffer") {
  auto const start = random_values<float>(100000, 1);
  UpdateArrays<half, half> const flat(start, 0);
  UpdateArrays<half, half> const cut(start, 0);
  auto grads = random_values<half>(start.size(), 2);
  grads[54321] = not_a_number();
  flat.grads.set(grads);
  cut.grads.set(grads);
  std::vector<keel::UpdateTensor<half>> tensors;
  for (std::int64_t at = 0; at < flat.grads.size(); at += tensors.back().count) {
    std::int64_t const size = tensors.size() % 300 == 0 ? 5000 : std::ssize(tensors) % 53;
    tensors.push_back(cut.view(at, std::min(size, flat.grads.size() - at)));
  }
  REQUIRE(tensors.size() > 2000);
  CHECK(keel::update(backend(), keel::AdamW{}, flat.view()).first_rejected == 54321);
  CHECK(keel::update(backend(), keel::AdamW{}, tensors).first_rejected == 54321);
  CHECK(same_bits(cut.master.get(), flat.master.get()));
  CHECK(same_bits(cut.second.get(), flat.second.get()));
}

TEST_CASE("update refuses bad arguments by name") {
  UpdateArrays<half, half> const arrays(std::vector<float>(8), 0);
  auto tensor = arrays.view();
  auto const run = [&](keel::AdamW rule = {}, keel::UpdateOptions options = {}) {
    return keel::update(backend(), rule, tensor, options);
  };
  check_refused([&] { run({.beta1 = 1.5}); }, {"AdamW.beta1", "1.5"});
  check_refused([&] { run({}, {.step = 0}); }, {"step", "is 0"});
  check_refused([&] { run({}, {.grad_multiplier = not_a_number()}); }, {"grad_multiplier", "nan"});
  tensor.slots[1] = tensor.slots[0];
  check_refused(run, {"slots[1]", "overlaps", "slots[0]"});
  tensor.master = nullptr;
  check_refused(run, {"master", "null"});
}

}  // namespace test
